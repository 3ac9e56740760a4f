"""The groups that exist. Each has one task, which sees it from its start to its end."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.group import Group, GroupRecord
from crossfeed.cluster.controller.groups.health_check import supervise
from crossfeed.cluster.controller.groups.link_probe import LinkProber
from crossfeed.cluster.controller.groups.startup import GroupStartup, confirm_role
from crossfeed.cluster.controller.groups.startup_barrier import StartupBarrier
from crossfeed.cluster.controller.state.failures import FailureLog, GroupFailure
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.controller.threads import in_thread
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.model_resolver import ModelResolver
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import GroupState, Role

log = logging.getLogger(__name__)


class GroupEvents(Protocol):
    @property
    def deployment(self) -> Deployment: ...

    async def save(self) -> None: ...

    def on_change(self) -> None: ...

    def on_ready(self, group: Group) -> None: ...

    def on_pulse(self, group: Group, rank: int, pulse: Heartbeat) -> None: ...

    def on_failure(self, group: Group, failure: GroupFailure) -> None: ...


class GroupManager:
    def __init__(self, cluster: str, library: ModelResolver, overseer: GroupEvents) -> None:
        self.groups: dict[str, Group] = {}
        self.next_number = dict.fromkeys(Role, 0)  # a name is never used twice
        self.links = LinkProber()
        self.failures = FailureLog()
        self._cluster, self._library, self._overseer = cluster, library, overseer
        self._lives: dict[str, asyncio.Task[None]] = {}
        self._chores: set[asyncio.Task[None]] = set()

    @property
    def living(self) -> list[Group]:
        return [group for group in self.groups.values() if group.record.state is not GroupState.FAILED]

    async def adopt(self, records: Iterable[GroupRecord]) -> None:
        """Takes on the groups that serve. One that was still starting is begun again."""
        for record in records:
            if record.launched and record.state is GroupState.STARTING:
                record.state, record.detail = GroupState.READY, ""
            if (group := Group(record, self._cluster)).serves:
                log.info("Adopting %s", group.name)
                self._add(group, self._rejoin(group))
        adopted = {group.reservation_name for group in self.groups.values()}
        for name in await in_thread(lambda: placement.reserved_names(f"{self._cluster}/")):
            if name not in adopted:
                await in_thread(partial(placement.release, name))

    def start(self, wanted: Sequence[tuple[Role, Release]]) -> None:
        groups = []
        for role, release in wanted:
            record = GroupRecord(
                name=f"{role}-{self.next_number[role]}", release=release, built_for=role, role=role
            )
            self.next_number[role] += 1
            log.info(
                "Starting %s with %d rank(s), on %s in %s",
                record.name,
                record.layout.ranks,
                release.kind,
                release.facts.dtype,
            )
            groups.append(Group(record, self._cluster))
        cohort = StartupBarrier(groups)
        for group in groups:
            self._add(group, self._launch(group, cohort))

    def stop(self, name: str) -> None:
        group = self.groups.pop(name)
        self._lives.pop(name).cancel()
        if group.record.state is not GroupState.FAILED:
            self._do(in_thread(group.destroy))

    def switch(self, name: str) -> None:
        group = self.groups[name]
        if not group.switching:
            group.switching = True
            self._do(self._switch(group))

    async def close(self, stop_groups: bool) -> None:
        for name in list(self.groups):
            if stop_groups:
                self.stop(name)
            else:
                self._lives[name].cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)

    def _add(self, group: Group, beginning: Coroutine[Any, Any, None]) -> None:
        self.groups[group.name] = group
        self._lives[group.name] = asyncio.create_task(self._live(group, beginning))

    async def _live(self, group: Group, beginning: Coroutine[Any, Any, None]) -> None:
        overseer = self._overseer
        try:
            await beginning
            await supervise(group, lambda: overseer.deployment.failures, partial(overseer.on_pulse, group))
        except GroupFailure as failure:
            self._fail(group, failure)
        except SetupError as error:
            self._fail(group, GroupFailure(f"{group.name} could not start: {error}"))
        except Exception as error:  # one group's trouble must not end the supervision of the others
            log.exception("Unexpected error in %s", group.name)
            self._fail(group, GroupFailure(f"{group.name} failed: {type(error).__name__}: {error}"))

    async def _launch(self, group: Group, cohort: StartupBarrier) -> None:
        overseer, record = self._overseer, group.record
        try:
            record.detail = "fetching the checkpoint"
            blueprint = await self._library.blueprint(record.release)
            suspects = self.failures.nodes_to_avoid(time.monotonic())
            others = self.groups.values()
            await GroupStartup(
                group,
                blueprint,
                overseer.deployment,
                cohort,
                self.links,
                others,
                suspects,
                overseer.on_change,
            ).run()
        finally:
            cohort.leave(group)
        record.launched = True
        await overseer.save()
        record.state, record.detail, group.ready_at = GroupState.READY, "", time.monotonic()
        log.info("%s is ready, after %.0f s", group.name, group.ready_at - group.created_at)
        overseer.on_ready(group)

    async def _rejoin(self, group: Group) -> None:
        await in_thread(group.find_actors)
        group.ready_at = 0  # long ago

    async def _switch(self, group: Group) -> None:
        record, started = group.record, time.monotonic()
        assert record.next_role
        try:
            await confirm_role(group, record.next_role)
        except GroupFailure as failure:
            self._fail(group, failure)
        if record.state is GroupState.DRAINING:
            group.resume()
            log.info(
                "%s is now a %s group; the switch took %.0f ms",
                group.name,
                record.role,
                1000 * (time.monotonic() - started),
            )
        group.switching = False
        self._overseer.on_change()

    def _fail(self, group: Group, failure: GroupFailure) -> None:
        record, now = group.record, time.monotonic()
        if record.state is GroupState.FAILED or group.name not in self.groups:
            return
        log.error("%s", failure)
        record.state, record.detail = GroupState.FAILED, str(failure)
        self._lives[group.name].cancel()
        self.failures.record(now, record.role, failure, 0 if group.ready_at is None else now - group.ready_at)
        self._do(in_thread(group.destroy))
        self._overseer.on_failure(group, failure)

    def _do(self, chore: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
