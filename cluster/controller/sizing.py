"""Feeds the autoscaler from the live groups, and turns its advice into intent."""

import statistics
import time
from collections.abc import Collection, Sequence

from crossfeed.cluster.autoscaler import Advice, Autoscaler, ReplicaSize, ScalableGroup
from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import Capability, GroupState

_ADVICE_SECONDS = 1.0


class Sizing:
    def __init__(self, intent: DesiredState) -> None:
        self.autoscaler = Autoscaler(intent.release.deployment)
        self.advice = Advice(intent.groups)
        self._due = 0.0

    def hear_pulse(self, group: Group, rank: int, pulse: Heartbeat) -> None:
        if (place := group.record.layout.coords(rank)).is_driver:
            self.autoscaler.observe_heartbeat(time.time(), group.name, place.dp_rank, pulse)

    def hurry(self) -> None:
        self._due = 0.0

    def steer(self, intent: DesiredState, groups: Sequence[Group]) -> DesiredState:
        """Begins the switches that are advised."""
        if time.monotonic() < self._due:
            return intent
        self._due = time.monotonic() + _ADVICE_SECONDS
        self.autoscaler.configure(intent.release.deployment)
        self.advice = self.autoscaler.advise(time.time(), [_member(group) for group in groups], intent.groups)
        named = {group.name: group for group in groups}
        for name, role in self.advice.switches:
            named[name].begin_switch(role)
        return intent.model_copy(update={"groups": dict(self.advice.groups)})

    def profile(self, groups: Sequence[Group], link_speeds: Collection[float]) -> str:
        """Raises SetupError if too little has been measured."""
        sizes = [group.record.started.kv_bytes_per_token for group in groups if group.record.started]
        speed = statistics.median(link_speeds) if link_speeds else None
        return self.autoscaler.profile(max(sizes, default=0), speed).model_dump_json(indent=2)


def _member(group: Group) -> ScalableGroup:
    record, size = group.record, None
    if (started := record.started) and (pulse := group.pulses.get(0)):
        pages = record.pages or pulse.load.pages_held + pulse.load.pages_cached + pulse.load.pages_free
        size = ReplicaSize(
            started.max_running, started.max_step_tokens, started.max_context, started.page_size, pages
        )
    # One that is ready but has not been heard from yet would make the autoscaler think itself blind.
    unheard = record.state is GroupState.READY and not size
    state = GroupState.STARTING if record.next_role or unheard else record.state
    can_switch = Capability.SWITCH_ROLE in record.release.facts.capabilities and not record.eviction
    return ScalableGroup(group.name, record.next_role or record.role, state, record.layout, size, can_switch)
