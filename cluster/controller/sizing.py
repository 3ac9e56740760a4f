"""Feeds the autoscaler from the live groups, and turns its advice into intent."""

import statistics
import time
from collections.abc import Collection, Sequence

from crossfeed.cluster.autoscaler import Advice, Autoscaler, Member, ReplicaSize
from crossfeed.cluster.controller.group import Group
from crossfeed.cluster.controller.intent import Intent
from crossfeed.core.capabilities import Capability
from crossfeed.core.pulse import Pulse
from crossfeed.core.roles import GroupState

_ADVICE_SECONDS = 1.0


class Sizing:
    def __init__(self, intent: Intent) -> None:
        self.autoscaler = Autoscaler(intent.release.deployment)
        self.advice = Advice(intent.groups)
        self._due = 0.0

    def hear_pulse(self, group: Group, rank: int, pulse: Pulse) -> None:
        if (place := group.record.layout.place(rank)).leads:
            self.autoscaler.observe_pulse(time.time(), group.name, place.replica, pulse)

    def hurry(self) -> None:
        self._due = 0.0

    def steer(self, intent: Intent, groups: Sequence[Group]) -> Intent:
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


def _member(group: Group) -> Member:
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
    return Member(group.name, record.next_role or record.role, state, record.layout, size, can_switch)
