"""Connects straggler detection to the live groups, and replaces a group that stays slow."""

import logging
import math
import time
from collections.abc import Iterator

from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.groups.manager import GroupManager
from crossfeed.cluster.controller.state.reconcile import Eviction
from crossfeed.cluster.controller.state.stragglers import Straggler, TimedGroup
from crossfeed.cluster.ray_utils import in_thread
from crossfeed.core.protocol.roles import GroupState, replica_name

log = logging.getLogger(__name__)


class StragglerMonitor:
    def __init__(self, manager: GroupManager, can_grow: bool) -> None:
        """With `can_grow`, Ray may add nodes for a group that waits."""
        self._manager, self._can_grow = manager, can_grow

    def update(self) -> None:
        """Closes a window, and gives each group its step times and stragglers."""
        manager, detector = self._manager, self._manager.straggler_detector
        serving = [group for group in manager.live if group.serves]
        threshold = manager.deployment.failures.straggler_slowdown
        detector.update(time.monotonic(), map(_timed, serving), threshold)
        for group in manager.groups.values():
            before = {straggler[:3] for straggler in group.stragglers}
            group.step_times = detector.step_times(group.name)
            group.stragglers = [each for each in detector.stragglers if each.group == group.name]
            for straggler in group.stragglers:
                if straggler[:3] not in before:
                    log.warning("%s", _describe(group, straggler))
            if before and not group.stragglers and group.serves:
                log.info("%s no longer has a straggler", group.name)

    def warnings(self) -> Iterator[str]:
        for group in self._manager.live:
            for straggler in group.stragglers:
                yield _describe(group, straggler)

    async def replace_overdue(self) -> None:
        """Starts the replacement of one group that has stayed slow, if other nodes could hold it."""
        manager = self._manager
        timeout = manager.deployment.failures.straggler_timeout or math.inf
        for group in manager.live:
            overdue = [each for each in group.stragglers if each.slow_seconds >= timeout]
            if not overdue or group.record.straggler_replaced:
                continue
            nodes = {group.record.ranks[rank].node for each in overdue for rank in _ranks(group, each)}
            has_room = self._can_grow or await in_thread(lambda: placement.has_room(group.resources, nodes))  # noqa: B023
            if has_room and all(_is_staying(each) for each in manager.live) and group in manager.live:
                log.warning("Replacing %s on other nodes: %s", group.name, Eviction.STRAGGLER)
                manager.replace_straggler(group, nodes)
                return

    def cancel_needless_replacements(self) -> None:
        """A straggler stays if its replacement fails, and a replacement waits for other nodes only for a straggler."""
        manager = self._manager
        for group in manager.live:
            if group.replaces and group.placing_since is not None:
                old = group.replaces
                if old.has_failed or old.record.eviction is not Eviction.STRAGGLER or not old.stragglers:
                    manager.stop(group.name)
        replaced = {group.replaces for group in manager.live}
        for group in manager.live:
            record = group.record
            if record.eviction is Eviction.STRAGGLER and (
                record.state is GroupState.READY or record.updating
            ):
                record.eviction = record.eviction if group in replaced else None


def _is_staying(group: Group) -> bool:
    return group.record.state is GroupState.READY and not group.record.eviction


def _timed(group: Group) -> TimedGroup:
    record, release = group.record, group.record.release
    on_cpu = release.kind == "cpu"
    return TimedGroup(
        group.name,
        (record.build, tuple(rank.threads for rank in record.ranks if on_cpu)),
        record.layout,
        in_lockstep=bool(record.engine_info and record.engine_info.all_to_all),
        times_collectives=on_cpu and release.facts.engine == "native",
        expert_imbalance=group.experts.imbalance if group.experts else 1,
        has_own_devices=on_cpu or release.devices_per_rank >= 1,
    )


def _ranks(group: Group, straggler: Straggler) -> range:
    if straggler.rank is not None:
        return range(straggler.rank, straggler.rank + 1)
    size = group.record.layout.replica_ranks
    return range(straggler.replicas.start * size, straggler.replicas.stop * size)


def _describe(group: Group, straggler: Straggler) -> str:
    if straggler.rank is not None:
        who = group.describe_rank(straggler.rank)
    elif len(straggler.replicas) < group.record.layout.dp_size:
        who = replica_name(group.name, straggler.replicas.start)
    else:
        who = group.name
    return f"{who} is a straggler: at least {straggler.slowdown:.1f}x slower than its load explains"
