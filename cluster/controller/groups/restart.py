"""Starts a group's engines again in the processes that it has."""

import asyncio
import logging
import pickle
from collections.abc import Collection, Set
from functools import partial

from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.health_check import wait_excluding_stalls
from crossfeed.cluster.controller.groups.link_probe import check_pairing
from crossfeed.cluster.controller.groups.startup import GroupStartup
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.cluster.ray_utils import describe_actor_error, in_thread
from crossfeed.workers.worker import WorkerSettings

log = logging.getLogger(__name__)

_ABORT_TIMEOUT_FACTOR = 5  # times failures.timeout: NCCL waits for its kernels, and frees its buffers


class NeedsNewGroup(GroupFailure):
    """The lost ranks cannot be replaced where they were. It is no further failure."""


class GroupRestart(GroupStartup):
    """New engines have empty caches and new addresses, so no router or peer can mistake them for the old ones."""

    async def update_weights(self) -> None:
        """Loads the weights of the record's release in place. Raises GroupFailure or SetupError."""
        group, record = self.group, self.group.record
        async with self._timed():
            settings = await self._settings()
            # No engine may stop while another can still wake it for a collective.
            seconds = self.deployment.failures.step_timeout
            for call in (("quiesce", seconds), ("stop_engine",)):
                await self._watched(group.collective_rpc(*call, threads="probes"), lambda: record.detail)
            async with self._reading_storage():
                updates = group.collective_rpc("update_weights", pickle.dumps(settings))
                await self._watched(updates, lambda: record.detail)
            await self._listen()
            check_pairing(group, self.others)

    async def replace_ranks(self, lost: Set[int], failing_nodes: Collection[str], backoff: float) -> None:
        """Gives the lost ranks new processes, and forms the group again. Raises GroupFailure or SetupError."""
        group, ranks = self.group, self.group.record.ranks
        lost = await self._leave_group(lost, failing_nodes)
        await asyncio.sleep(backoff)
        settings = await self._settings()
        await in_thread(lambda: group.unless_destroyed(lambda: group.recreate_ranks(lost, settings)))
        try:
            async with asyncio.timeout(limit := self.deployment.placement.timeout):
                results = await group.collective_rpc("device_info")
        except TimeoutError:
            raise GroupFailure(
                f"{group.name} was still {group.record.detail} after placement.timeout ({limit:g} s)"
            ) from None
        for rank in lost:
            ranks[rank].info = results[rank]
        async with self._timed():
            await self._load([1] * len(ranks), lost)
            await self._listen()
            self.links.forget(group.name)
            await self._check_transfer()

    async def _leave_group(self, lost: Set[int], failing_nodes: Collection[str]) -> Set[int]:
        """Kills the lost ranks, and has the others leave the group. Returns the lost, with any that could not leave."""
        group, timeout = self.group, self.deployment.failures.timeout
        killed: Set[int] = set()
        # An aborted rank's kernels pass wrong data on, so all outputs end first. And NCCL's abort may wait for a
        # frozen peer's connections to close, so that is killed first.
        for method, threads, seconds in (
            ("stop_engine", "probes", timeout),
            ("abort", "probes", timeout * _ABORT_TIMEOUT_FACTOR),
            ("leave_group", None, timeout * _ABORT_TIMEOUT_FACTOR),
        ):
            others = set(range(len(group.actors))) - lost
            lost = lost | await self._ranks_that_fail(others, method, threads, seconds)
            if others <= lost:
                raise NeedsNewGroup(f"{group.name} has lost every rank")
            if newly_lost := lost - killed:
                await in_thread(partial(group.kill_ranks, newly_lost))
                await self._check_nodes({group.record.ranks[rank].node for rank in newly_lost}, failing_nodes)
            killed = lost
        return lost

    async def _ranks_that_fail(
        self, ranks: Set[int], method: str, threads: str | None, seconds: float
    ) -> Set[int]:
        """Calls the ranks, and returns those that raise, die or take too long."""
        calls = {rank: self.group.rpc(rank, method, threads=threads) for rank in ranks}
        await wait_excluding_stalls(asyncio.gather(*calls.values(), return_exceptions=True), seconds)
        failed = set()
        for rank, call in calls.items():
            if not call.done():
                cause = f"took more than {seconds:g} s"
            elif error := call.exception():
                cause = f"failed: {describe_actor_error(error)}"
            else:
                continue
            log.warning("%s is replaced too, since its %s %s", self.group.describe_rank(rank), method, cause)
            failed.add(rank)
        return failed

    async def _check_nodes(self, nodes: Set[str], failing_nodes: Collection[str]) -> None:
        """A new rank gets its predecessor's node. Ray takes long to notice that one is cut off, so this asks it."""
        group, raylets = self.group, await in_thread(placement.raylet_addresses)
        for node in nodes:
            try:
                async with asyncio.timeout(self.deployment.failures.timeout):
                    _, connection = await asyncio.open_connection(*raylets[node])
                connection.close()
            except (KeyError, OSError):
                raise NeedsNewGroup(f"node {node[:8]} of {group.name} is lost too") from None
            if node in failing_nodes and await in_thread(lambda: placement.has_room(group.resources, nodes)):
                raise NeedsNewGroup(f"node {node[:8]} of {group.name} keeps failing, and others have room")

    async def _settings(self) -> WorkerSettings:
        record = self.group.record
        return await in_thread(lambda: self.spec.worker_settings(record.built_for, record.release.kind))
