"""Starts, supervises and stops the groups. Each group has one task, which a restart of its engines replaces."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Collection, Coroutine, Iterable, Sequence, Set
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from crossfeed.cluster.autoscaler import Autoscaler
from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.group import Group, GroupRecord
from crossfeed.cluster.controller.groups.health_check import supervise
from crossfeed.cluster.controller.groups.link_probe import LinkProber
from crossfeed.cluster.controller.groups.restart import GroupRestart, NeedsNewGroup
from crossfeed.cluster.controller.groups.startup import GroupStartup, StartupBarrier, confirm_role
from crossfeed.cluster.controller.groups.weight_pull import find_lenders
from crossfeed.cluster.controller.model_resolver import ModelResolver
from crossfeed.cluster.controller.state.failures import FailureLog, GroupFailure, Outlook
from crossfeed.cluster.controller.state.reconcile import Eviction
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.controller.state.stragglers import StragglerDetector
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engine_spec import EngineSpec
from crossfeed.cluster.ray_utils import in_thread
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.workers.rank import RANK_PROTOCOL

log = logging.getLogger(__name__)

S = TypeVar("S", bound=GroupStartup)

_STOPPED_GROUPS_KEPT = 64


class GroupManager:
    """The control loop calls it and is never called back: it waits on `changed` and `launched`, and takes failures."""

    def __init__(
        self, cluster: str, resolver: ModelResolver, deployment: Deployment, autoscaler: Autoscaler
    ) -> None:
        self.deployment = deployment  # the newest, for its timeouts
        self.changed = asyncio.Event()
        self.launched: asyncio.Queue[Group] = asyncio.Queue()  # each waits for `mark_ready`
        self.groups: dict[str, Group] = {}
        self.next_number = dict.fromkeys(Role, 0)  # a name is never used twice
        self.links = LinkProber()
        self.failures = FailureLog()
        self.straggler_detector = StragglerDetector()
        self.stopped: deque[GroupRecord] = deque(maxlen=_STOPPED_GROUPS_KEPT)  # for their logs
        self._cluster, self._resolver, self._autoscaler = cluster, resolver, autoscaler
        self._failed: list[tuple[GroupRecord, GroupFailure]] = []
        self._failed_pulls: set[str] = set()  # builds
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._background: set[asyncio.Task[None]] = set()

    @property
    def live(self) -> list[Group]:
        return [group for group in self.groups.values() if not group.has_failed]

    async def adopt(self, records: Iterable[GroupRecord]) -> None:
        """Adopts an earlier controller's serving groups, and frees the resources of all others."""
        for record in records:
            if record.launched and record.rank_protocol != RANK_PROTOCOL:
                log.warning("Replacing %s, which another release of Crossfeed started", record.name)
                continue
            if record.launched and record.state is GroupState.STARTING:
                record.state, record.detail = GroupState.READY, ""
                record.updating = False
            if (group := Group(record, self._cluster)).serves:
                log.info("Adopting %s", group.name)
                self._add(group, self._reattach(group))
        adopted = {group.pg_name for group in self.groups.values()}
        for name in await in_thread(lambda: placement.reserved_names(f"{self._cluster}/")):
            if name not in adopted:
                await in_thread(partial(placement.release, name))

    def start(self, wanted: Sequence[tuple[Role, Release]]) -> list[Group]:
        groups = []
        for role, release in wanted:
            record = GroupRecord(
                name=f"{role}-{self.next_number[role]}", release=release, built_for=role, role=role
            )
            self.next_number[role] += 1
            ranks, dtype = record.layout.ranks, release.facts.dtype
            log.info("Starting %s with %d rank(s), on %s in %s", record.name, ranks, release.kind, dtype)
            groups.append(Group(record, self._cluster))
        barrier = StartupBarrier(groups)
        for group in groups:
            self._add(group, self._launch(group, barrier))
        return groups

    def replace_straggler(self, group: Group, nodes: Collection[str]) -> None:
        """Starts a group on other nodes than these. Reconciliation drains the straggler once that is ready."""
        (new,) = self.start([(group.record.role, group.record.release)])
        new.replaces, new.excluded_nodes = group, nodes
        group.record.eviction = Eviction.STRAGGLER
        group.record.straggler_replaced = new.record.straggler_replaced = True
        self.changed.set()

    def mark_ready(self, group: Group) -> None:
        record = group.record
        if record.state is GroupState.STARTING and group.name in self.groups:  # not failed or stopped since
            took, is_first = time.monotonic() - group.starting_since, group.ready_at is None
            record.state, record.detail, record.updating = GroupState.READY, "", False
            group.ready_at = time.monotonic()
            if is_first:
                log.info("%s is ready, after %.1f s", group.name, took)
                self._autoscaler.observe_start(took)
            else:
                log.info("%s is ready again, after %.1f s", group.name, took)
            self.changed.set()

    def take_failed(self) -> list[tuple[GroupRecord, GroupFailure]]:
        """Returns the groups that have failed since the last call."""
        failed, self._failed = self._failed, []
        return failed

    def stop(self, name: str) -> None:
        group = self.groups.pop(name)
        self.stopped.append(group.record)
        self._tasks.pop(name).cancel()
        if not group.has_failed:
            self._spawn(in_thread(group.destroy))

    def switch(self, name: str) -> None:
        group = self.groups[name]
        if not group.switching:
            group.switching = True
            self._spawn(self._switch(group))

    def update(self, name: str, release: Release) -> None:
        """Has a drained group load the release's weights in place."""
        group = self.groups[name]
        if not group.switching:
            group.switching = True
            self._spawn(self._begin_update(group, release))

    async def close(self, stop_groups: bool) -> None:
        for name in list(self.groups):
            if stop_groups:
                self.stop(name)
            else:
                self._tasks[name].cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    def _add(self, group: Group, startup: Coroutine[Any, Any, None]) -> None:
        self.groups[group.name] = group
        self._tasks[group.name] = asyncio.create_task(self._run(group, startup))

    async def _run(self, group: Group, startup: Coroutine[Any, Any, None]) -> None:
        try:
            await startup
            await supervise(group, lambda: self.deployment.failures, partial(self._on_heartbeat, group))
        except NeedsNewGroup as cause:
            log.warning("Replacing the whole group: %s", cause)
            self._tear_down(group, cause)
        except GroupFailure as failure:
            lost = failure.lost_ranks
            if 0 < len(lost) < len(group.actors) and group.can_replace_ranks:
                self._note_failure(group, failure)
                group.begin_restart(f"replacing rank {', '.join(map(str, sorted(lost)))}")
                self._add(group, self._replace_ranks(group, lost))
            else:
                self._fail(group, failure)
        except SetupError as error:
            self._fail(group, _refusal(group, error, Outlook.LIKELY))
        except Exception as error:  # one group's error must not end the supervision of the others
            log.exception("Unexpected error in %s", group.name)
            self._fail(group, GroupFailure(f"{group.name} failed: {type(error).__name__}: {error}"))

    async def _launch(self, group: Group, barrier: StartupBarrier) -> None:
        try:
            group.record.detail = "fetching the checkpoint"
            spec = await self._spec_to_start(group)
            await self._startup(GroupStartup, group, spec, barrier).run()
        finally:
            barrier.leave(group)
        self._hand_over(group)

    async def _begin_update(self, group: Group, release: Release) -> None:
        """Checks the files while the group is whole, so that it can go back to serving its old weights."""
        record = group.record

        def still_waits() -> bool:
            return record.state is GroupState.DRAINING and record.updating and group.name in self.groups

        try:
            spec = await self._checked_spec(group, release)
        except GroupFailure as failure:
            log.error("%s", failure)
            self._failed.append((record.model_copy(update={"release": release}), failure))
            if still_waits():
                group.resume()
        else:
            if still_waits():
                self._tasks[group.name].cancel()
                record.release = release
                group.begin_restart("loading new weights in place")
                self._add(group, self._update(group, spec))
        finally:
            group.switching = False
            self.changed.set()

    async def _update(self, group: Group, spec: EngineSpec) -> None:
        await self._startup(GroupRestart, group, spec, StartupBarrier([])).update_weights()
        self._hand_over(group)

    async def _replace_ranks(self, group: Group, lost: Set[int]) -> None:
        restart = self._startup(GroupRestart, group, await self._spec_to_start(group), StartupBarrier([]))
        now, failures = time.monotonic(), self.failures
        backoff = failures.backoff_left(now, group.record.role, self.deployment.failures.max_backoff)
        await restart.replace_ranks(lost, failures.failing_nodes(now), backoff)
        self._hand_over(group)

    async def _spec_to_start(self, group: Group) -> EngineSpec:
        """The files are not needed while peers hold the weights, but are tried first after a pull that ended badly."""
        record = group.record
        if record.build in self._failed_pulls:
            self._failed_pulls.remove(record.build)
            with suppress(GroupFailure):
                spec, group.may_pull = await self._checked_spec(group, record.release), False
                log.info("%s reads storage, since the last start that pulled its weights failed", group.name)
                return spec
        has_lenders = bool(find_lenders(record.release, record.built_for, self.live))
        return await self._checked_spec(group, record.release, check_files=not has_lenders)

    async def _checked_spec(self, group: Group, release: Release, check_files: bool = True) -> EngineSpec:
        try:
            return await self._resolver.engine_spec(release, check_files)
        except SetupError as error:
            has_lenders = bool(find_lenders(release, group.record.built_for, self.live))
            raise _refusal(group, error, Outlook.LIKELY if has_lenders else Outlook.CERTAIN) from None

    def _startup(self, kind: type[S], group: Group, spec: EngineSpec, barrier: StartupBarrier) -> S:
        async def check_files() -> None:
            await self._checked_spec(group, group.record.release)

        avoided, others = self.failures.nodes_to_avoid(time.monotonic()), self.groups.values()
        return kind(
            group, spec, self.deployment, barrier, self.links, others, avoided, self.changed, check_files
        )

    def _hand_over(self, group: Group) -> None:
        group.record.launched, group.may_pull, group.has_pulled = True, True, False
        self.launched.put_nowait(group)

    def _on_heartbeat(self, group: Group, rank: int, heartbeat: Heartbeat) -> None:
        if (coords := group.record.layout.coords(rank)).is_driver:
            # Slowed steps would spoil the cost model of every group with this layout.
            usual = heartbeat._replace(step_costs=()) if group.stragglers or group.tracing else heartbeat
            self._autoscaler.observe_heartbeat(time.time(), group.name, coords.dp_rank, usual)
        if not group.tracing:
            self.straggler_detector.observe(group.name, rank, heartbeat.step_totals)
        if group.draining and not group.requests:
            self.changed.set()

    async def _reattach(self, group: Group) -> None:
        await in_thread(group.find_actors)
        group.ready_at = 0  # long ago

    async def _switch(self, group: Group) -> None:
        record, began = group.record, time.monotonic()
        assert record.next_role
        try:
            await confirm_role(group, record.next_role)
        except GroupFailure as failure:
            self._fail(group, failure)
        if record.state is GroupState.DRAINING:
            group.resume()
            took = 1000 * (time.monotonic() - began)
            log.info("%s is now a %s group; the switch took %.0f ms", group.name, record.role, took)
        group.switching = False
        self.changed.set()

    def _fail(self, group: Group, failure: GroupFailure) -> None:
        if not group.has_failed and group.name in self.groups:
            self._note_failure(group, failure)
            self._tear_down(group, failure)

    def _note_failure(self, group: Group, failure: GroupFailure) -> None:
        record, now = group.record, time.monotonic()
        log.error("%s", failure)
        if group.has_pulled:
            self._failed_pulls.add(record.build)
        served_seconds = now - group.ready_at if group.serves and group.ready_at is not None else 0
        self.failures.record(now, record.role, failure, served_seconds, time.time())
        self._failed.append((record, failure))
        self.changed.set()

    def _tear_down(self, group: Group, failure: GroupFailure) -> None:
        group.record.state, group.record.detail = GroupState.FAILED, str(failure)
        self._tasks[group.name].cancel()
        self._spawn(in_thread(group.destroy))
        self.changed.set()

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(job)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


def _refusal(group: Group, error: SetupError, outlook: Outlook) -> GroupFailure:
    return GroupFailure(
        f"{group.name} could not start: {error}", outlook=Outlook.UNKNOWN if error.is_transient else outlook
    )
