"""The control loop: reconciles the groups with the desired state, and publishes the cluster view."""

import asyncio
import logging
import time
from contextlib import suppress

from crossfeed.cluster.controller.autoscaling import AutoscalerAdapter
from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.group import Drain, Group, GroupRecord
from crossfeed.cluster.controller.groups.manager import GroupManager
from crossfeed.cluster.controller.groups.startup import PLACEMENT_GRACE_SECONDS
from crossfeed.cluster.controller.groups.weight_pull import find_lenders
from crossfeed.cluster.controller.model_resolver import ModelResolver
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.failures import GroupFailure, Outlook
from crossfeed.cluster.controller.state.in_place import can_update
from crossfeed.cluster.controller.state.reconcile import (
    Action,
    Eviction,
    Goal,
    GroupPhase,
    ObservedGroup,
    Verb,
    is_settled,
    reconcile,
)
from crossfeed.cluster.controller.state.release import OlderModels, Release
from crossfeed.cluster.controller.state.stragglers import WINDOW_SECONDS
from crossfeed.cluster.controller.store import PersistedState, StateStore
from crossfeed.cluster.controller.straggler_monitor import StragglerMonitor
from crossfeed.cluster.controller.view import ViewPublisher, build_view, describe_links
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.ray_utils import in_thread
from crossfeed.cluster.signals import run_until_first_completes
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.heartbeat import TrafficReport
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.proto import admin_pb2

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_MIN_TICK_SECONDS = 0.05  # a burst of changes is published as one view
_ROUTER_RECONNECT_SECONDS = 5.0  # after a restart, routers may take this long to report again
_FAILED_GROUPS_SHOWN = 4
_CHECKPOINT_SECONDS = 10.0  # between checks of a checkpoint that was refused


class Controller:
    def __init__(
        self, cluster: str, resolver: ModelResolver, store: StateStore, state: PersistedState
    ) -> None:
        self.desired = state.desired
        self.started_with = state.started_with
        self.warnings: dict[str, str] = {}  # by topic
        self.settled = False
        self.blocked: dict[Role, str] = {}  # the permanent error for which a role starts no group
        self.publisher = ViewPublisher(self._on_report)
        self.scaler = AutoscalerAdapter(self.desired)
        self.manager = GroupManager(cluster, resolver, self.deployment, self.scaler.autoscaler)
        self.manager.next_number.update(state.next_number)
        self._stragglers = StragglerMonitor(self.manager, resolver.can_grow)
        self._store = store
        self._resolver = resolver
        self._older = OlderModels(state.older_releases, time.monotonic())
        self._changed = self.manager.changed  # wakes the loop
        self._reconnect_deadline = time.monotonic() + _ROUTER_RECONNECT_SECONDS * bool(state.groups)

    @property
    def deployment(self) -> Deployment:
        return self.desired.release.deployment

    async def run(self) -> None:
        """Runs until a job raises, as `hold_lease` does when another controller takes over."""
        await run_until_first_completes(
            self._reconcile_forever(),
            self._store.hold_lease(),
            self._save_changes(),
            self._admit_launched_groups(),
            self._prefetch_weights(),
            self._watch_nodes(),
            self._measure_links(),
            self._watch_stragglers(),
            self._unblock_when_repaired(),
            self._hash_model_files(),
        )

    def step(self) -> None:
        for record, failure in self.manager.take_failed():
            self._on_failure(record, failure)
        self._stragglers.cancel_needless_replacements()
        self.desired = self.scaler.autoscale(self.desired, self.manager.live)
        self._extend_update()
        self._execute(reconcile(self.observe(self.desired), self.goal(self.desired)))
        self.settled = is_settled(self.observe(self.desired), self.goal(self.desired))
        if self.settled:
            self.desired, self.blocked = self.desired.reached(), {}
        self._collect_garbage()
        groups = list(self.manager.groups.values())
        backlog = self.scaler.advice.max_prefill_backlog
        self.publisher.publish(
            build_view(self.desired, self._older.releases, groups, self._status(), backlog)
        )
        for group in groups:
            if group.record.state is GroupState.DRAINING and group.draining is None:
                group.draining = Drain(time.monotonic(), self.publisher.view.version)

    def set_desired(self, desired: DesiredState) -> None:
        if desired.release.builds != self.desired.release.builds:
            self.manager.failures.reset_backoff()
            self.blocked.clear()
        next_version = self.publisher.view.version + 1
        self._older.supersede(self.desired.release, desired.release, time.monotonic(), next_version)
        self.desired, self.settled = desired, False
        self.manager.deployment = self.deployment
        self.scaler.advise_soon()
        self._changed.set()

    async def save(self) -> None:
        releases = [each.release for each in (self.desired, self.desired.fallback) if each]
        await self._store.save(
            PersistedState(
                desired=self.desired,
                started_with=self.started_with,
                groups=[group.record for group in self.manager.live],
                older_releases=self._older.releases,
                next_number=self.manager.next_number,
                model_files=self._resolver.files_of([*releases, *self._older.releases]),
            )
        )

    def observe(self, desired: DesiredState) -> list[ObservedGroup]:
        return [self.observe_group(group, desired) for group in self.manager.live]

    def updatable(self, release: Release) -> list[Group]:
        """The groups that differ from `release` in their weights at most. A rollout may have left others."""
        return [
            group
            for group in self.manager.live
            if can_update(group.record.release, release, group.record.built_for)
        ]

    def goal(self, desired: DesiredState) -> Goal:
        rollout, now = desired.release.deployment.rollout, time.monotonic()
        max_backoff, failures = desired.release.deployment.failures.max_backoff, self.manager.failures
        return Goal(
            desired.groups,
            desired.release.model_id,
            rollout.max_surge,
            rollout.max_unavailable,
            desired.release.essential_roles,
            backing_off=[
                role for role in Role if role in self.blocked or failures.backoff_left(now, role, max_backoff)
            ],
            older_models_in_use=self._older.in_use(now, rollout.drain_timeout, self.publisher.busy_models),
            fetched=self._resolver.has(desired.release),
        )

    def _on_failure(self, record: GroupRecord, failure: GroupFailure) -> None:
        """Rolls back, stops a scale-up or blocks the role, if the failure calls for that."""
        role, cause, outlook = record.role, str(failure), failure.outlook
        model, peers = record.release.model_id, (group.record for group in self.manager.live)
        if outlook is Outlook.CERTAIN and all((p.role, p.release.model_id) != (role, model) for p in peers):
            self._older.give_up(model)
        self._set_after_failure(self.desired.after_failure(record.build, cause, outlook))
        if record.build == self.desired.release.builds[record.built_for]:
            staying = sum(
                group.role is role and group.wanted and group.phase is not GroupPhase.DRAINING
                for group in self.observe(self.desired)
            )
            self.desired = self.desired.after_refusal(role, staying, cause, outlook)
            if outlook is Outlook.CERTAIN:
                self.blocked[role] = cause

    def _set_after_failure(self, desired: DesiredState) -> None:
        if desired.release is not self.desired.release:
            log.error("Rolling back to the previous deployment: %s", desired.reverted)
            # An update in place is undone in place, since there may be no spare devices.
            if self.desired.in_place:
                serving = tuple(group.name for group in self.updatable(desired.release) if group.serves)
                desired = desired.model_copy(update={"in_place": serving})
        self.set_desired(desired)

    def _extend_update(self) -> None:
        """A group that was restarted for old streams joins an update in place, if it may hold a new group's devices."""
        desired = self.desired
        if desired.in_place and any(group.unplaced for group in self.observe(desired)):
            serving = (group.name for group in self.updatable(desired.release) if group.serves)
            self.desired = desired.model_copy(
                update={"in_place": tuple(sorted({*desired.in_place, *serving}))}
            )

    def _on_report(self, router: str, traffic: TrafficReport | None) -> None:
        if traffic:
            self.scaler.autoscaler.observe_traffic(time.time(), traffic, router)
            if traffic.held and not self.desired.groups[Role.DECODE]:
                self.scaler.advise_soon()
                self._changed.set()
        if not self.settled:
            self._changed.set()

    def observe_group(self, group: Group, desired: DesiredState) -> ObservedGroup:
        record, now = group.record, time.monotonic()
        is_current = record.build == desired.release.builds[record.built_for]
        needs_update = not is_current and record.name in desired.in_place and not record.must_leave
        phase = GroupPhase.SWITCHING if record.next_role else GroupPhase[record.state.name]
        # An update that is called off leaves an ordinary drain or start.
        if record.updating and (needs_update or (is_current and phase is GroupPhase.STARTING)):
            phase = GroupPhase.UPDATING
        return ObservedGroup(
            record.name,
            record.next_role or record.role,
            phase,
            record.release.model_id,
            current=is_current or needs_update,
            eviction=record.eviction,
            keep_score=-1 if record.name in self.scaler.advice.drains else group.requests,
            emptied=self._has_drained(group, now),
            unplaced=now - (group.placing_since or now) > PLACEMENT_GRACE_SECONDS,
            replaces_straggler=group.replaces is not None,
            needs_update=needs_update,
        )

    def _has_drained(self, group: Group, now: float) -> bool:
        """Whether a drain is over. Empty ranks count only once every router has acknowledged the drain."""
        if not (drain := group.draining) or now < self._reconnect_deadline:
            return False
        if drain.acked_at is None and self.publisher.acked_version >= drain.version:
            drain.acked_at = now
        timed_out = now - drain.since > self.deployment.rollout.drain_timeout
        return timed_out or (drain.acked_at is not None and group.was_empty_after(drain.acked_at))

    def _execute(self, actions: list[Action]) -> None:
        releases = {release.model_id: release for release in (*self._older.releases, self.desired.release)}
        self.manager.start(
            [(action.role, releases[action.subject]) for action in actions if action.verb is Verb.START]
        )
        for verb, _, name, reason in actions:
            if verb is Verb.DRAIN:
                self.manager.groups[name].drain(reason)
            elif verb is Verb.REVIVE:
                self.manager.groups[name].resume()
            elif verb is Verb.SWITCH:
                self.manager.switch(name)
            elif verb is Verb.DRAIN_TO_UPDATE:
                self.manager.groups[name].begin_update()
            elif verb is Verb.UPDATE:
                self.manager.update(name, self.desired.release)
            elif verb is Verb.STOP:
                log.info("Stopping %s: %s", name, reason)
                self.manager.stop(name)

    def _collect_garbage(self) -> None:
        failed = [name for name, group in self.manager.groups.items() if group.has_failed]
        for name in failed if self.settled else failed[:-_FAILED_GROUPS_SHOWN]:
            self.manager.stop(name)
        if (now := time.monotonic()) > self._reconnect_deadline:
            records = [group.record for group in self.manager.live]
            ready = {record.release.model_id for record in records if record.state is GroupState.READY}
            publisher, timeout = self.publisher, self.deployment.rollout.drain_timeout
            needed = {record.release.model_id for record in records}
            needed.update(self._older.in_use(now, timeout, publisher.busy_models))
            self._older.update(ready, needed, now, publisher.view.version + 1, publisher.acked_version)
            if self.settled:
                self._resolver.retain(
                    [self.desired.release, *self._older.releases, *(r.release for r in records)]
                )

    def _status(self) -> admin_pb2.GetStatusResponse:
        failures, desired = self.manager.failures, self.desired
        status = admin_pb2.GetStatusResponse(
            warnings=[*self.warnings.values(), *self._stragglers.warnings()],
            autoscaling=self.scaler.advice.status,
            controller=admin_pb2.ControllerStatus(
                connected=True,
                change=desired.change,
                settled=self.settled,
                prefill_groups=desired.groups[Role.PREFILL],
                decode_groups=desired.groups[Role.DECODE],
                reverted=desired.reverted,
                rollback=admin_pb2.Rollback(**desired.rollback.model_dump()),
                blocked=next(iter(self.blocked.values()), ""),
                failures=failures.messages,
                failed_groups=failures.count,
            ),
        )
        serving = {group.name for group in self.manager.live if group.serves}
        describe_links(self.manager.links, serving, self.deployment.failures.slow_link, status)
        status.warnings.extend(
            f"{group.name}: {info.warning}"
            for group in self.manager.live
            if (info := group.record.engine_info) and info.warning
        )
        status.warnings.extend(
            f"node {node[:8]} keeps failing, so new groups avoid it if they can"
            for node in sorted(failures.failing_nodes(time.monotonic()))
        )
        return status

    async def _reconcile_forever(self) -> None:
        while True:
            self._changed.clear()
            self.step()
            await asyncio.sleep(_MIN_TICK_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._changed.wait()

    async def _save_changes(self) -> None:
        saved = None
        while True:
            if saved != (version := self.publisher.view.version):
                await self.save()
                saved = version
            await asyncio.sleep(_TICK_SECONDS / 4)

    async def _admit_launched_groups(self) -> None:
        """Persists each launched group before routers see it, so that the next controller would adopt it."""
        while True:
            group = await self.manager.launched.get()
            await self.save()
            self.manager.mark_ready(group)

    async def _prefetch_weights(self) -> None:
        """Downloads a rollout's weights. No old group drains before they are on disk."""
        while True:
            release, is_rollout = self.desired.release, bool(self.desired.fallback)
            # A rollback has no fallback, and a restarted controller has fetched nothing.
            is_outdated = any(g.record.build != release.builds[g.record.built_for] for g in self.manager.live)
            if (is_rollout or (is_outdated and not self.blocked)) and not self._resolver.has(release):
                try:
                    await self._resolver.engine_spec(release, check_files=is_rollout)
                except SetupError as error:
                    if self.desired.release is release and is_rollout:
                        self._set_after_failure(self.desired.rolled_back(str(error)))
                    elif self.desired.release is release:
                        self.blocked = dict.fromkeys(Role, str(error))
            await asyncio.sleep(_TICK_SECONDS / 4)

    async def _unblock_when_repaired(self) -> None:
        while True:
            await asyncio.sleep(_CHECKPOINT_SECONDS)
            if self.blocked:
                with suppress(SetupError):
                    release = self.desired.release
                    has_lenders = all(find_lenders(release, role, self.manager.live) for role in self.blocked)
                    await self._resolver.engine_spec(release, check_files=not has_lenders)
                    log.info("The checkpoint can be loaded again")
                    self.blocked.clear()

    async def _hash_model_files(self) -> None:
        """Hashes a model folder's files one at a time, while groups start and serve."""
        while True:
            if await self._resolver.hash_next_file(self.desired.release):
                await self.save()
            else:
                await asyncio.sleep(_TICK_SECONDS)

    async def _watch_nodes(self) -> None:
        while True:
            draining = await in_thread(placement.draining_nodes)
            for group in self.manager.live:
                if not group.record.must_leave and any(rank.node in draining for rank in group.record.ranks):
                    log.info("%s must move: %s", group.name, Eviction.NODE)
                    group.record.eviction = Eviction.NODE
                    self._changed.set()
            await asyncio.sleep(_TICK_SECONDS)

    async def _measure_links(self) -> None:
        while True:
            if not await self.manager.links.measure_next(self.manager.live):
                await asyncio.sleep(_TICK_SECONDS)

    async def _watch_stragglers(self) -> None:
        while True:
            self._stragglers.update()
            if self.settled:
                await self._stragglers.replace_overdue()
            await asyncio.sleep(WINDOW_SECONDS)
