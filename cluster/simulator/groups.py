"""The simulated controller: groups take time to start, drain and switch, as the real `reconcile` directs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

from crossfeed.cluster.autoscaler import Advice, ScalableGroup
from crossfeed.cluster.controller.state import reconcile
from crossfeed.cluster.controller.state.reconcile import GroupPhase, Verb
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.router.policy.replica_registry import GroupSpec
from crossfeed.cluster.simulator.hardware import HOST_BYTES_PER_SECOND, GroupModel, Hardware, roles_in_use
from crossfeed.cluster.simulator.paging import Paging
from crossfeed.cluster.simulator.replica import SimulatedLink, SimulatedReplica
from crossfeed.cluster.simulator.scheduler import SkippingScheduler
from crossfeed.cluster.simulator.step_loop import Clock, StepLoop
from crossfeed.core.protocol.roles import GroupState, Role, replica_name
from crossfeed.core.scheduler.limits import SchedulerLimits

MODEL = "simulated"

_AS_ROUTED = {GroupPhase.STARTING: GroupState.STARTING, GroupPhase.READY: GroupState.READY}
_AS_SCALED = {**_AS_ROUTED, GroupPhase.SWITCHING: GroupState.STARTING}


@dataclass(eq=False)
class SimulatedGroup:
    name: str
    role: Role  # the one that it is switching to, if it is
    model: GroupModel
    page_size: int  # as simulated
    ready_at: float
    phase: GroupPhase = GroupPhase.STARTING
    keep_score: float = 0
    replicas: dict[str, SimulatedReplica] = field(default_factory=dict)

    @property
    def spec(self) -> GroupSpec:
        role = next(role for role in Role if (role is self.role) != (self.phase is GroupPhase.SWITCHING))
        return GroupSpec(
            self.name,
            role,
            _AS_ROUTED.get(self.phase, GroupState.DRAINING),
            MODEL,
            tuple(self.replicas),
            self.page_size,
            self.model.size.max_running,
            max_graph_tokens=self.model.max_graph_tokens,
            has_ring_buffers=self.model.snapshot_interval is not None,
            extra_decode_tokens=self.model.extra_decode_tokens,
        )

    @property
    def member(self) -> ScalableGroup:
        size = None if self.phase is GroupPhase.STARTING else self.model.size
        state = _AS_SCALED.get(self.phase, GroupState.DRAINING)
        return ScalableGroup(self.name, self.role, state, self.model.layout, size)


class SimulatedGroups:
    """The deployment's own groups are ready from the beginning."""

    def __init__(
        self,
        clock: Clock,
        deployment: Deployment,
        hardware: Hardware,
        paging: Paging,
        report: Callable[[SimulatedReplica], None],
    ) -> None:
        self.start_seconds = deployment.autoscaling.start_time or hardware.start_seconds
        self.wanted = {role: deployment.section(role).groups for role in Role}
        self.all: dict[str, SimulatedGroup] = {}
        self.members: list[ScalableGroup] = []
        self.by_name: dict[str, tuple[SimulatedReplica, StepLoop]] = {}
        self._clock, self._deployment, self._hardware, self._report = clock, deployment, hardware, report
        self._paging, self._numbers = paging, count()
        self._settled = False
        self.models = {role: hardware.group(deployment, role) for role in roles_in_use(deployment)}
        for role, groups in self.wanted.items():
            for _ in range(groups):
                self._start(role, ready_at=0)

    def __iter__(self) -> Iterator[SimulatedGroup]:
        return iter(self.all.values())

    def follow(self, advice: Advice) -> None:
        self._settled &= not advice.changes
        self.wanted = dict(advice.groups)
        for name, role in advice.switches:
            self.all[name].role, self.all[name].phase = role, GroupPhase.SWITCHING
        for name in advice.drains:
            self.all[name].keep_score = -self._clock.now

    def settle(self, is_empty: Callable[[SimulatedGroup], bool]) -> bool:
        """Takes the steps that are due. False if there can be none."""
        if self._settled:
            return False
        for group in self:
            if group.phase is GroupPhase.STARTING and group.ready_at <= self._clock.now:
                self._load(group)
        members = [
            reconcile.ObservedGroup(
                group.name,
                group.role,
                group.phase,
                MODEL,
                keep_score=group.keep_score,
                emptied=group.phase in (GroupPhase.DRAINING, GroupPhase.SWITCHING) and is_empty(group),
            )
            for group in self
        ]
        goal = reconcile.Goal(self.wanted, MODEL)
        self._settled = reconcile.is_settled(members, goal)
        for verb, role, subject, _ in reconcile.reconcile(members, goal):
            if verb is Verb.START:
                self._start(role, self._clock.now + self.start_seconds)
            elif verb is Verb.STOP:
                for name in self.all.pop(subject).replicas:
                    del self.by_name[name]
            else:
                self.all[subject].phase = GroupPhase.DRAINING if verb is Verb.DRAIN else GroupPhase.READY
        for group in self:
            for name, replica in group.replicas.items():
                replica.draining = group.phase is not GroupPhase.READY
                if replica.draining:
                    self.by_name[name][1].wake(self._clock.now)
        self.members = [group.member for group in self]
        return True

    def _start(self, role: Role, ready_at: float) -> None:
        name, model = f"group-{next(self._numbers)}", self.models[role]
        self.all[name] = SimulatedGroup(
            name, role, model, self._paging.enlarged(model.size).page_size, ready_at
        )

    def _load(self, group: SimulatedGroup) -> None:
        model, hardware = group.model, self._hardware
        size = self._paging.enlarged(model.size)
        limits = SchedulerLimits(
            size.page_size,
            size.max_context,
            size.max_running,
            size.max_step_tokens,
            self._deployment.cache.prefix_caching,
            model.snapshot_interval,
        )
        shrink = model.size.page_size / size.page_size
        host = model.host._replace(pages=int(model.host.pages * shrink))
        link = SimulatedLink(hardware.kv_bytes_per_token, hardware.link_bytes_per_second)
        page_seconds = size.page_size * model.rank_bytes_per_token / HOST_BYTES_PER_SECOND
        names = [replica_name(group.name, index) for index in range(model.layout.dp_size)]
        group.replicas = {
            name: SimulatedReplica(
                name, SkippingScheduler(limits, size.pages, host, shrink), link, page_seconds
            )
            for name in names
        }
        group.phase = GroupPhase.READY
        for names_in_step in [names] if model.steps_together else [[name] for name in names]:
            step_loop = StepLoop(
                self._clock,
                [group.replicas[name] for name in names_in_step],
                model.step_seconds,
                self._report,
                model.async_scheduling,
            )
            self.by_name |= {name: (group.replicas[name], step_loop) for name in names_in_step}
