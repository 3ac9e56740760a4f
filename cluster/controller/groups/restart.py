"""Starts a group's engines again in the processes that it has."""

import asyncio
import pickle
from collections.abc import Collection, Set

from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.health_check import wait_excluding_stalls
from crossfeed.cluster.controller.groups.link_probe import check_pairing
from crossfeed.cluster.controller.groups.startup import GroupStartup
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.cluster.ray_utils import in_thread
from crossfeed.workers.worker import WorkerSettings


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
            updates = group.collective_rpc("update_weights", pickle.dumps(settings))
            await self._watched(updates, lambda: record.detail)
            await self.check_files()  # a trainer may have written the next ones meanwhile
            await self._listen()
            check_pairing(group, self.others)

    async def replace_ranks(self, lost: Set[int], failing_nodes: Collection[str], backoff: float) -> None:
        """Gives the lost ranks new processes, and forms the group again. Raises GroupFailure or SetupError."""
        group, ranks = self.group, self.group.record.ranks
        lost = await self._abort(lost)
        await self._check_nodes({ranks[rank].node for rank in lost}, failing_nodes)
        leaving = {rank: group.rpc(rank, "leave_group") for rank in range(len(ranks)) if rank not in lost}
        await asyncio.sleep(backoff)
        settings = await self._settings()
        await in_thread(lambda: group.unless_destroyed(lambda: group.recreate_ranks(lost, settings)))
        calls = [leaving.get(rank) or group.rpc(rank, "device_info") for rank in range(len(ranks))]
        try:
            async with asyncio.timeout(limit := self.deployment.placement.timeout):
                results = await group.gather(calls)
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

    async def _abort(self, lost: Set[int]) -> Set[int]:
        """Stops the other ranks' engines, and kills the lost ones. Returns those, with any that do not respond."""
        group, timeout = self.group, self.deployment.failures.timeout
        others = set(range(len(group.actors))) - lost
        aborts = {rank: group.rpc(rank, "abort", threads="probes") for rank in others}
        await wait_excluding_stalls(asyncio.gather(*aborts.values(), return_exceptions=True), timeout)
        lost = lost | {rank for rank, call in aborts.items() if not call.done() or call.exception()}
        if others <= lost:
            raise NeedsNewGroup(f"{group.name} has lost every rank")
        await in_thread(lambda: group.kill_ranks(lost))
        return lost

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
