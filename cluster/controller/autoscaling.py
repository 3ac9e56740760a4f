"""Connects the autoscaler to the live groups, and turns its advice into desired state."""

import statistics
import time
from collections.abc import Collection, Sequence

from crossfeed.cluster.autoscaler import Advice, Autoscaler, ReplicaSize, ScalableGroup
from crossfeed.cluster.controller.groups.group import Group
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.core.protocol.roles import Capability, GroupState

_ADVICE_SECONDS = 1.0


class AutoscalerAdapter:
    def __init__(self, desired: DesiredState) -> None:
        self.autoscaler = Autoscaler(desired.release.deployment)
        self.advice = Advice(desired.groups)
        self._due = 0.0

    def advise_soon(self) -> None:
        self._due = 0.0

    def autoscale(self, desired: DesiredState, groups: Sequence[Group]) -> DesiredState:
        """Returns the state with the advised group counts, and begins the advised role switches."""
        if time.monotonic() < self._due:
            return desired
        self._due = time.monotonic() + _ADVICE_SECONDS
        self.autoscaler.configure(desired.release.deployment)
        scalable = [_scalable_group(group) for group in groups]
        self.advice = self.autoscaler.advise(time.time(), scalable, desired.groups)
        by_name = {group.name: group for group in groups}
        for name, role in self.advice.switches:
            by_name[name].begin_switch(role)
        return desired.model_copy(update={"groups": dict(self.advice.groups)})

    def profile(self, groups: Sequence[Group], link_speeds: Collection[float]) -> str:
        """Returns the measured profile as JSON. Raises SetupError if too few steps have been measured."""
        sizes = [group.record.engine_info.kv_bytes_per_token for group in groups if group.record.engine_info]
        speed = statistics.median(link_speeds) if link_speeds else None
        return self.autoscaler.profile(max(sizes, default=0), speed).model_dump_json(indent=2)


def _scalable_group(group: Group) -> ScalableGroup:
    record, size = group.record, None
    if (info := record.engine_info) and (heartbeat := group.heartbeats.get(0)):
        load = heartbeat.load
        pages = record.pages or load.pages_held + load.pages_cached + load.pages_free
        size = ReplicaSize(info.max_running, info.max_step_tokens, info.max_context, info.page_size, pages)
    # A ready group without a heartbeat yet would look like a metrics outage to the autoscaler.
    no_heartbeat = record.state is GroupState.READY and not size
    state = GroupState.STARTING if record.next_role or record.updating or no_heartbeat else record.state
    can_switch = Capability.SWITCH_ROLE in record.release.facts.capabilities and not record.eviction
    return ScalableGroup(group.name, record.next_role or record.role, state, record.layout, size, can_switch)
