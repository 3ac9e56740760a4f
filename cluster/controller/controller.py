"""Keeps the groups as the intent asks, and the routers informed."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import NoReturn

from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.group import Drain, Group
from crossfeed.cluster.controller.groups.manager import GroupManager
from crossfeed.cluster.controller.groups.startup import PROMPT_PLACEMENT_SECONDS
from crossfeed.cluster.controller.publisher import Publisher
from crossfeed.cluster.controller.sizing import Sizing
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.cluster.controller.state.older_models import OlderModels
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
from crossfeed.cluster.controller.store import PersistedState, Store
from crossfeed.cluster.controller.threads import in_thread
from crossfeed.cluster.controller.view import build_view, describe_links
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.model_resolver import ModelResolver
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.heartbeat import Heartbeat, TrafficReport
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.proto import admin_pb2

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_SHORTEST_TICK_SECONDS = 0.05  # changes that come in a burst share one view
_ROUTERS_RETURN_SECONDS = 5.0  # after a restart, until then a router's silence means nothing
_FAILED_GROUPS_SHOWN = 4


class Controller:
    def __init__(self, cluster: str, library: ModelResolver, store: Store, memory: PersistedState) -> None:
        self.intent = memory.intent
        self.started_with = memory.started_with
        self.warnings: dict[str, str] = {}  # by topic
        self.settled = False
        self.roster = GroupManager(cluster, library, self)
        self.roster.next_number.update(memory.next_number)
        self.publisher = Publisher(self._on_report)
        self.sizing = Sizing(self.intent)
        self._store = store
        self._library = library
        self._older = OlderModels(memory.older_releases, self.publisher, time.monotonic())
        self._changed = asyncio.Event()
        self._routers_are_back_at = time.monotonic() + _ROUTERS_RETURN_SECONDS * bool(memory.groups)

    @property
    def deployment(self) -> Deployment:
        return self.intent.release.deployment

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            for job in (
                self._store.hold_lease,
                self._keep_saving,
                self._fetch_ahead,
                self._watch_nodes,
                self._measure_links,
            ):
                tasks.create_task(job())
            while True:
                self._changed.clear()
                self.step()
                await asyncio.sleep(_SHORTEST_TICK_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await self._changed.wait()
        raise AssertionError

    def step(self) -> None:
        self.intent = self.sizing.steer(self.intent, self.roster.living)
        self._carry_out(reconcile(self.members(self.intent), self.goal(self.intent)))
        self.settled = is_settled(self.members(self.intent), self.goal(self.intent))
        if self.settled:
            self.intent = self.intent.reached()
        self._forget_what_is_past()
        groups = list(self.roster.groups.values())
        self.publisher.publish(build_view(self.intent, self._older.releases, groups, self._status()))
        for group in groups:
            if group.record.state is GroupState.DRAINING and group.draining is None:
                group.draining = Drain(time.monotonic(), self.publisher.view.version)

    def set_intent(self, intent: DesiredState) -> None:
        if intent.release.builds != self.intent.release.builds:
            self.roster.failures.forgive_starts()
        self._older.succeed(
            self.intent.release, intent.release, time.monotonic(), self.publisher.view.version + 1
        )
        self.intent, self.settled = intent, False
        self.sizing.hurry()
        self.on_change()

    async def save(self) -> None:
        await self._store.save(
            PersistedState(
                intent=self.intent,
                started_with=self.started_with,
                groups=[group.record for group in self.roster.living],
                older_releases=self._older.releases,
                next_number=self.roster.next_number,
            )
        )

    def members(self, intent: DesiredState) -> list[ObservedGroup]:
        return [self._member(group, intent) for group in self.roster.living]

    def goal(self, intent: DesiredState) -> Goal:
        deployment, now = intent.release.deployment, time.monotonic()
        longest = deployment.failures.max_backoff
        return Goal(
            intent.groups,
            intent.release.model_id,
            deployment.rollout.max_surge,
            deployment.rollout.max_unavailable,
            intent.release.essential_roles,
            backing_off=[role for role in Role if self.roster.failures.backoff_left(now, role, longest)],
            older_models_in_use=self._older.in_use(now, deployment.rollout.drain_timeout),
            fetched=self._library.has(intent.release),
        )

    def on_change(self) -> None:
        self._changed.set()

    def on_ready(self, group: Group) -> None:
        self.sizing.autoscaler.observe_start(time.monotonic() - group.created_at)
        self.on_change()

    def on_pulse(self, group: Group, rank: int, pulse: Heartbeat) -> None:
        self.sizing.hear_pulse(group, rank, pulse)
        if group.draining and not group.requests:
            self.on_change()

    def on_failure(self, group: Group, failure: GroupFailure) -> None:
        self._follow_failure(self.intent.after_failure(group.record.build, str(failure)))

    def _follow_failure(self, intent: DesiredState) -> None:
        if intent.release is not self.intent.release:
            log.error("Going back to the previous deployment: %s", intent.reverted)
        self.set_intent(intent)

    def _on_report(self, router: str, traffic: TrafficReport | None) -> None:
        if traffic:
            self.sizing.autoscaler.observe_traffic(time.time(), traffic, router)
            if traffic.held and not self.intent.groups[Role.DECODE]:
                self.sizing.hurry()
                self.on_change()
        if not self.settled:
            self.on_change()

    def _member(self, group: Group, intent: DesiredState) -> ObservedGroup:
        record, now = group.record, time.monotonic()
        phase = GroupPhase.SWITCHING if record.next_role else GroupPhase[record.state.name]
        return ObservedGroup(
            record.name,
            record.next_role or record.role,
            phase,
            record.release.model_id,
            current=record.build == intent.release.builds[record.built_for],
            eviction=record.eviction,
            keep_score=-1 if record.name in self.sizing.advice.drains else group.requests,
            emptied=self._has_emptied(group, now),
            unplaced=now - (group.placing_since or now) > PROMPT_PLACEMENT_SECONDS,
        )

    def _has_emptied(self, group: Group, now: float) -> bool:
        """Ranks that are empty count only once no router would send them more."""
        if not (drain := group.draining) or now < self._routers_are_back_at:
            return False
        if drain.heeded_at is None and self.publisher.all_have_seen(drain.version):
            drain.heeded_at = now
        out_of_time = now - drain.since > self.deployment.rollout.drain_timeout
        return out_of_time or (drain.heeded_at is not None and group.was_empty_after(drain.heeded_at))

    def _carry_out(self, actions: list[Action]) -> None:
        releases = {release.model_id: release for release in (*self._older.releases, self.intent.release)}
        self.roster.start(
            [(action.role, releases[action.subject]) for action in actions if action.verb is Verb.START]
        )
        for verb, _, name, reason in actions:
            if verb is Verb.DRAIN:
                self.roster.groups[name].drain(reason)
            elif verb is Verb.REVIVE:
                self.roster.groups[name].resume()
            elif verb is Verb.SWITCH:
                self.roster.switch(name)
            elif verb is Verb.STOP:
                log.info("Stopping %s: %s", name, reason)
                self.roster.stop(name)

    def _forget_what_is_past(self) -> None:
        failed = [
            name for name, group in self.roster.groups.items() if group.record.state is GroupState.FAILED
        ]
        for name in failed if self.settled else failed[:-_FAILED_GROUPS_SHOWN]:
            self.roster.stop(name)
        if (now := time.monotonic()) > self._routers_are_back_at:
            records = [group.record for group in self.roster.living]
            ready = {record.release.model_id for record in records if record.state is GroupState.READY}
            living = {record.release.model_id for record in records}
            self._older.update(
                ready, living, now, self.deployment.rollout.drain_timeout, self.publisher.view.version + 1
            )

    def _status(self) -> admin_pb2.GetStatusResponse:
        failures, intent = self.roster.failures, self.intent
        status = admin_pb2.GetStatusResponse(
            warnings=self.warnings.values(),
            autoscaling=self.sizing.advice.status,
            controller=admin_pb2.ControllerStatus(
                connected=True,
                change=intent.change,
                settled=self.settled,
                prefill_groups=intent.groups[Role.PREFILL],
                decode_groups=intent.groups[Role.DECODE],
                reverted=intent.reverted,
                failures=failures.messages,
                failed_groups=failures.count,
            ),
        )
        serving = {group.name for group in self.roster.living if group.serves}
        describe_links(self.roster.links, serving, self.deployment.failures.slow_link, status)
        status.warnings.extend(
            f"node {node[:8]} keeps failing, so new groups avoid it if they can"
            for node in sorted(failures.failing_nodes(time.monotonic()))
        )
        return status

    async def _keep_saving(self) -> None:
        saved = None
        while True:
            if saved != (version := self.publisher.view.version):
                await self.save()
                saved = version
            await asyncio.sleep(_TICK_SECONDS / 4)

    async def _fetch_ahead(self) -> None:
        """No old group makes way before the new weights are at hand."""
        while True:
            release = self.intent.release
            if self.intent.fallback and not self._library.has(release):
                try:
                    await self._library.blueprint(release)
                except SetupError as error:
                    if self.intent.release is release:
                        self._follow_failure(self.intent.undone(str(error)))
            await asyncio.sleep(_TICK_SECONDS / 4)

    async def _watch_nodes(self) -> None:
        while True:
            draining = await in_thread(placement.draining_nodes)
            for group in self.roster.living:
                if not group.record.eviction and any(rank.node in draining for rank in group.record.ranks):
                    log.info("%s must move: %s", group.name, Eviction.NODE)
                    group.record.eviction = Eviction.NODE
                    self.on_change()
            await asyncio.sleep(_TICK_SECONDS)

    async def _measure_links(self) -> None:
        while True:
            if not await self.roster.links.measure_next(self.roster.living):
                await asyncio.sleep(_TICK_SECONDS)
