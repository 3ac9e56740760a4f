"""The autoscaler's input, a group, and a policy's output, a role's need."""

from collections.abc import Mapping
from typing import NamedTuple

from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import GroupState, Role


class ReplicaSize(NamedTuple):
    max_running: int
    max_step_tokens: int
    max_context: int
    page_size: int
    pages: int

    @property
    def pool_tokens(self) -> int:
        return self.pages * self.page_size


class ScalableGroup(NamedTuple):
    """A group as the autoscaler sees it. While it switches, it has its new role and counts as starting."""

    name: str
    role: Role
    state: GroupState
    layout: Layout
    size: ReplicaSize | None = None  # None until it has loaded
    can_switch: bool = True


class RoleNeed(NamedTuple):
    """A role's load, counted in groups of the layout that the deployment gives the role."""

    groups: float
    reason: str
    capacity: Mapping[Layout, float]  # of a group of each layout, in the same unit
    warnings: tuple[str, ...] = ()
    min_groups: float = 0.0  # the sustained load: below this, a backlog would grow
    unavoidable_misses: float = 0.0  # the fraction of requests that would miss the SLO on an idle replica
    growth: float = 1.0  # of the load within one startup time, by its trend
