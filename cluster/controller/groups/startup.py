"""Group startup: placement, actors, weight loading, KV cache sizing and a test transfer."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from ray.util.placement_group import PlacementGroup

from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.groups.health_check import wait_excluding_stalls
from crossfeed.cluster.controller.groups.link_probe import LinkProber, check_pairing
from crossfeed.cluster.controller.groups.weight_pull import pull_weights
from crossfeed.cluster.controller.state.failures import GroupFailure, RankFailure, Symptom
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engine_spec import EngineSpec, Sharing
from crossfeed.cluster.planning.memory_budget import check_cpu_offload_fits
from crossfeed.cluster.planning.rank_placement import RankResources, number_ranks
from crossfeed.cluster.ray_utils import in_thread
from crossfeed.core.protocol.roles import Role
from crossfeed.workers.worker import EngineInfo, RankConfig, StartProgress

log = logging.getLogger(__name__)

T = TypeVar("T")

PLACEMENT_GRACE_SECONDS = 5.0  # a group that is not placed by then is waiting for nodes
_PLACEMENT_SECONDS = 0.5  # for Ray to place a group that fits
_PROGRESS_SECONDS = 1.0
_LOADING_TIMEOUT_FACTOR = 30  # times failures.timeout: a compiler may hold the GIL for long


class StartupBarrier:
    """Synchronises groups that start together, so that ranks on one device split its memory before any takes it."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self._expected = set(groups)
        self._weight_bytes: dict[Group, int] = {}  # per rank, once the group's devices are known
        self._free_when_loaded: dict[Group, list[int]] = {}
        self._changed = asyncio.Event()

    def leave(self, group: Group) -> None:
        """Stops the other groups from waiting for `group`."""
        self._expected.discard(group)
        self._changed.set()

    async def share_devices(self, group: Group, weight_bytes: int) -> list[Sharing]:
        """Waits for every group's devices, and returns the ranks that start on each of this group's."""
        self._expected.add(group)
        self._weight_bytes[group] = weight_bytes
        await self._until(lambda: self._expected <= self._weight_bytes.keys())
        return [self._sharing(rank.info.device, group.record.release.kind) for rank in group.record.ranks]

    def count_on_host(self, host: str) -> int:
        """Counts the ranks that are starting on the host."""
        return sum(rank.info.host == host for group in self._weight_bytes for rank in group.record.ranks)

    async def free_when_loaded(self, group: Group, free_now: list[int]) -> list[int]:
        """Returns the free memory of each rank's device, once all ranks on that device have loaded."""
        self._free_when_loaded[group] = free_now
        devices = [rank.info.device for rank in group.record.ranks]
        neighbours = {other for device in devices for other, _ in self._ranks_on(device)}
        await self._until(lambda: neighbours & self._expected <= self._free_when_loaded.keys())
        loaded = self._free_when_loaded
        return [
            min(loaded[other][rank] for other, rank in self._ranks_on(device) if other in loaded)
            for device in devices
        ]

    def _sharing(self, device: str, kind: str) -> Sharing:
        ranks = self._ranks_on(device)
        free_bytes = min(group.record.ranks[rank].info.free_bytes for group, rank in ranks)
        weight_bytes = tuple(self._weight_bytes[group] for group, _ in ranks)
        return Sharing(
            device, kind, free_bytes, weight_bytes, tuple(group.record.built_for for group, _ in ranks)
        )

    def _ranks_on(self, device: str) -> list[tuple[Group, int]]:
        return [
            (group, index)
            for group in self._weight_bytes
            for index, rank in enumerate(group.record.ranks)
            if rank.info.device == device
        ]

    async def _until(self, condition: Callable[[], bool]) -> None:
        self._changed.set()
        while not condition():
            self._changed.clear()
            await self._changed.wait()


@dataclass
class GroupStartup:
    group: Group
    spec: EngineSpec
    deployment: Deployment  # the newest, for its timeouts
    barrier: StartupBarrier
    links: LinkProber
    others: Collection[Group]  # a live view of all groups
    nodes_to_avoid: Collection[str]
    changed: asyncio.Event  # set on progress
    check_files: Callable[[], Awaitable[None]]  # raises GroupFailure unless storage has the release's bytes
    _weight_bytes: int = field(default=0, init=False)  # of the largest rank
    _progress: dict[int, StartProgress] = field(default_factory=dict, init=False)  # each rank's furthest

    async def run(self) -> None:
        """Starts the group. Raises GroupFailure or SetupError."""
        placements = await self._place()
        async with self._timed():
            sharings = await self._create_ranks(placements)
            await self._load([len(sharing.weight_bytes) for sharing in sharings], range(len(sharings)))
            await self._size_pool(sharings)
            await self._listen()
            await self._check_transfer()

    async def _check_transfer(self) -> None:
        self._report("checking a transfer")
        check_pairing(self.group, self.others)
        await self.links.admit(self.group, self.others)

    @asynccontextmanager
    async def _timed(self) -> AsyncIterator[None]:
        limit = self.deployment.failures.start_timeout
        try:
            async with asyncio.timeout(limit) as self._timeout:
                yield
        except TimeoutError:
            raise GroupFailure(
                f"{self.group.name} was still {self.group.record.detail} "
                f"after failures.start_timeout ({limit:g} s) without progress"
            ) from None

    async def _place(self) -> list[placement.RankPlacement]:
        """Reserves whole nodes. If those do not come soon, it takes the largest equal parts of nodes that are free."""
        group, need, limit = self.group, self.group.resources, self.deployment.placement.timeout
        resource, excluded = need.resource, group.excluded_nodes
        need = need.filling_nodes(await in_thread(lambda: placement.node_sizes(resource)))

        async def reserve(need: RankResources, avoided: Collection[str]) -> PlacementGroup:
            claim = partial(placement.reserve, group.pg_name, need, avoided, excluded)
            return await in_thread(lambda: group.unless_destroyed(claim))

        avoided = self.nodes_to_avoid
        pg = await reserve(need, avoided)
        group.placing_since = began = time.monotonic()
        while (placements := await in_thread(partial(placement.rank_placements, pg, need))) is None:
            waited = time.monotonic() - began
            if waited > min(limit, PLACEMENT_GRACE_SECONDS):
                fitting = need.in_largest_bundles(
                    await in_thread(lambda: placement.free_devices(resource, excluded))
                )
                if waited > limit / 2:  # Ray's autoscaler may have only smaller nodes to add
                    fitting = fitting or need._replace(tp_groups=1)
                # Another group may have taken the room on the nodes that are not avoided.
                if avoided or (fitting and fitting.bundles > need.bundles):
                    if placements := await in_thread(partial(placement.rank_placements, pg, need)):
                        break  # what is free no longer includes its own devices
                    need, avoided = fitting or need, ()
                    pg = await reserve(need, avoided)
                    await asyncio.sleep(_PLACEMENT_SECONDS)
                    continue
                self.barrier.leave(group)
                shortage = await in_thread(partial(placement.explain_shortage, need, excluded))
                if waited > limit:
                    raise GroupFailure(
                        f"Ray could not place {group.name} within placement.timeout ({limit:g} s): {shortage}"
                    )
                self._report(f"waiting for nodes: {shortage}")
            await asyncio.sleep(min(1, 0.05 + waited / 4))
        group.placing_since = None
        return placements

    async def _create_ranks(self, placements: list[placement.RankPlacement]) -> list[Sharing]:
        group, record = self.group, self.group.record
        self._report("starting its processes")
        settings = await in_thread(lambda: self.spec.worker_settings(record.built_for, record.release.kind))
        weight_bytes = await in_thread(lambda: self.spec.rank_weight_bytes(record.built_for))
        await in_thread(lambda: group.unless_destroyed(lambda: group.create_actors(placements, settings)))
        for rank, info in zip(record.ranks, await group.collective_rpc("device_info"), strict=True):
            rank.info = info
        devices = [(rank.node, rank.info.bus_id) for rank in record.ranks]
        group.renumber(number_ranks(record.layout, devices, self.spec.has_experts))
        self._weight_bytes = weight_bytes
        sharings = await self._untimed(self.barrier.share_devices(group, weight_bytes))
        for sharing in set(sharings):
            self.spec.check_fit(sharing)
            if sharing.kind == "cuda" and record.release.devices_per_rank == 1 and len(sharing.roles) > 1:
                log.warning(
                    "%s: Ray gave %d ranks the same %s", group.name, len(sharing.roles), sharing.device
                )
        host_memory = record.release.deployment.cache.host_memory
        free_by_host = {rank.info.host: rank.info.free_host_bytes for rank in record.ranks}
        for host, free_bytes in free_by_host.items():
            check_cpu_offload_fits(host_memory, host, self.barrier.count_on_host(host), free_bytes)
        return sharings

    async def _load(self, sharers: Sequence[int], new_ranks: Iterable[int]) -> None:
        """Forms the process groups. `new_ranks` have no weights yet. `sharers` is by rank, as in `RankConfig`."""
        group, infos = self.group, [rank.info for rank in self.group.record.ranks]
        release, rendezvous = group.record.release, None
        if len(infos) > 1:
            (rendezvous,) = await group.gather([group.rpc(0, "open_rendezvous")])
        live = [other for other in self.others if other.serves or other.record.engine_info is None]
        on_host = Counter(rank.info.host for other in live for rank in other.record.ranks)

        def rank_config(rank: int) -> RankConfig:
            threads = torch_threads(release, infos[rank].cores // on_host[infos[rank].host])
            group.record.ranks[rank].threads = threads
            return RankConfig(rank, group.record.layout, infos, rendezvous, threads, sharers[rank])

        configs = [rank_config(rank) for rank in range(len(infos))]
        has_pulled = await self._pull_weights([configs[rank] for rank in new_ranks])
        async with nullcontext() if has_pulled else self._reading_storage():
            calls = [group.rpc(config.rank, "load", config) for config in configs]
            await self._watched(group.gather(calls), self._loading_detail)

    @asynccontextmanager
    async def _reading_storage(self) -> AsyncIterator[None]:
        """Checks the files before and after the ranks read them, since a trainer may write the next ones meanwhile."""
        await self._untimed(self.check_files())
        yield
        await self._untimed(self.check_files())

    async def _pull_weights(self, configs: Sequence[RankConfig]) -> bool:
        """Returns whether all of these ranks got them from peers."""
        if not self.group.may_pull:
            return False
        pulls = [asyncio.create_task(pull_weights(self.group, config, self.others)) for config in configs]
        try:
            return all(await self._watched(asyncio.gather(*pulls), self._loading_detail))
        finally:
            for pull in pulls:
                pull.cancel()

    def _loading_detail(self) -> str:
        loaded = max((each.loaded_bytes for each in self._progress.values()), default=0)
        if not self._weight_bytes:
            return "loading weights"
        return (
            f"loading weights, {loaded * 10 // self._weight_bytes * 10}%"
            if loaded < self._weight_bytes
            else "warming up"
        )

    async def _watched(self, job: Awaitable[T], detail: Callable[[], str]) -> T:
        """Awaits a long call to the ranks. Any rank's progress restarts the timeout, since the others wait for it."""
        task = asyncio.ensure_future(job)
        try:
            while not (await asyncio.wait([task], timeout=_PROGRESS_SECONDS))[0]:
                await self._poll_progress()
                self._report(detail())
            self._restart_timeout()
            return task.result()
        finally:
            task.cancel()

    async def _poll_progress(self) -> None:
        group, timeout = self.group, self.deployment.failures.timeout * _LOADING_TIMEOUT_FACTOR
        futures = [group.rpc(rank, "start_progress", threads="progress") for rank in range(len(group.actors))]
        for rank, future in enumerate(futures):
            if not await wait_excluding_stalls(future, timeout):
                raise group.failure(
                    RankFailure(Symptom.SILENT, 0, rank, f"it was silent for {timeout:g} s while loading")
                )
            if not future.exception():
                furthest = self._progress.get(rank, StartProgress())
                if future.result().is_beyond(furthest):
                    self._restart_timeout()
                self._progress[rank] = StartProgress._make(map(max, furthest, future.result()))

    async def _untimed(self, job: Awaitable[T]) -> T:
        """Waits for what is not this group's work, such as other groups, which have their own timeouts."""
        self._timeout.reschedule(None)
        result = await job
        self._restart_timeout()
        return result

    def _restart_timeout(self) -> None:
        if not self._timeout.expired():
            self._timeout.reschedule(
                asyncio.get_running_loop().time() + self.deployment.failures.start_timeout
            )

    async def _size_pool(self, sharings: list[Sharing]) -> None:
        group, record = self.group, self.group.record
        free = await self._untimed(
            self.barrier.free_when_loaded(group, await group.collective_rpc("free_bytes"))
        )
        ulimits = await group.collective_rpc("free_under_ulimit")
        sizes = [self.spec.size_pool(*each) for each in zip(sharings, free, ulimits, strict=True)]
        # A replica's ranks share one page table. Host memory shows as free until it is touched,
        # so a later group takes no more pages than its siblings did.
        sizes += [
            other.record.pages
            for other in self.others
            if other.serves and other.record.build == record.build and record.release.kind == "cpu"
        ]
        record.pages = min((size for size in sizes if size is not None), default=None)

    async def _listen(self) -> None:
        group, record = self.group, self.group.record
        listening = await self._watched(group.collective_rpc("listen", record.pages), lambda: "warming up")
        infos, addresses = zip(*listening, strict=True)
        record.engine_info = info = infos[0]._replace(
            max_context=min(each.max_context for each in infos),
            is_abortable=all(each.is_abortable for each in infos),
        )
        for rank, address in zip(record.ranks, addresses, strict=True):
            rank.address = address
        await confirm_role(group, record.role)
        for index in range(len(record.ranks)):
            group.rpc(index, "serve", [address for address in addresses if address])
        if info.phase_seconds:
            log.info("%s: its slowest rank spent %s", group.name, _describe_phases(infos))
        if record.pages:
            tokens = f"{record.pages * info.page_size:,}"
            log.info("%s: each replica's KV cache holds %s tokens", group.name, tokens)
        if info.all_to_all:
            log.info("%s: all-to-all over %s", group.name, info.all_to_all)
        if info.warning:
            log.warning("%s: %s", group.name, info.warning)

    def _report(self, detail: str) -> None:
        if detail != self.group.record.detail:
            self.group.record.detail = detail
            log.info("%s: %s", self.group.name, detail)
            self.changed.set()


def _describe_phases(infos: Sequence[EngineInfo]) -> str:
    return ", ".join(
        f"{max(info.phase_seconds.get(name, 0) for info in infos):.1f} s on {name}"
        for name in infos[0].phase_seconds
    )


async def confirm_role(group: Group, role: Role) -> None:
    confirmed = await group.collective_rpc("take_role", role, threads="progress")
    for rank, taken in zip(group.record.ranks, confirmed, strict=True):
        rank.role = taken


def torch_threads(release: Release, cores: int) -> int:
    """The intra-op threads of a rank whose share of its host is `cores`. In a container, that is of the whole node."""
    # On a GPU, OpenMP's threads would spin after each copy to pinned memory, on cores that other ranks need.
    if release.kind != "cpu":
        return 1
    return max(1, min(cores, int(release.devices_per_rank) or cores))
