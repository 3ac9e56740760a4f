"""Groups that start together. Those that land on one device must split its memory before any takes it."""

import asyncio
from collections.abc import Callable, Iterable

from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.planning.engine_spec import Sharing


class StartupBarrier:
    def __init__(self, groups: Iterable[Group]) -> None:
        self._expected = set(groups)
        self._weight_bytes: dict[Group, int] = {}  # of each rank, once the group is surveyed
        self._free_when_loaded: dict[Group, list[int]] = {}
        self._changed = asyncio.Event()

    def leave(self, group: Group) -> None:
        """The others no longer wait for it."""
        self._expected.discard(group)
        self._changed.set()

    async def share_devices(self, group: Group, weight_bytes: int) -> list[Sharing]:
        """For each of a surveyed group's ranks, who else starts on its device."""
        self._expected.add(group)
        self._weight_bytes[group] = weight_bytes
        await self._until(lambda: self._expected <= self._weight_bytes.keys())
        return [self._sharing(rank.survey.device, group.record.release.kind) for rank in group.record.ranks]

    def count_on_host(self, host: str) -> int:
        """The surveyed ranks that are starting there."""
        return sum(rank.survey.host == host for group in self._weight_bytes for rank in group.record.ranks)

    async def free_when_loaded(self, group: Group) -> list[int]:
        """For each of a loaded group's ranks, its device's free memory once all there have loaded."""
        self._free_when_loaded[group] = await group.on_every_rank(lambda rank: group.ask(rank, "free_bytes"))
        devices = [rank.survey.device for rank in group.record.ranks]
        neighbours = {other for device in devices for other, _ in self._ranks_on(device)}
        await self._until(lambda: neighbours & self._expected <= self._free_when_loaded.keys())
        loaded = self._free_when_loaded
        return [
            min(loaded[other][rank] for other, rank in self._ranks_on(device) if other in loaded)
            for device in devices
        ]

    def _sharing(self, device: str, kind: str) -> Sharing:
        ranks = self._ranks_on(device)
        free_bytes = min(group.record.ranks[rank].survey.free_bytes for group, rank in ranks)
        weight_bytes = tuple(self._weight_bytes[group] for group, _ in ranks)
        return Sharing(
            device, kind, free_bytes, weight_bytes, tuple(group.record.built_for for group, _ in ranks)
        )

    def _ranks_on(self, device: str) -> list[tuple[Group, int]]:
        return [
            (group, index)
            for group in self._weight_bytes
            for index, rank in enumerate(group.record.ranks)
            if rank.survey.device == device
        ]

    async def _until(self, condition: Callable[[], bool]) -> None:
        self._changed.set()
        while not condition():
            self._changed.clear()
            await self._changed.wait()
