"""The groups as the autoscaler sees them, and what a policy says of them."""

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
    """A group on its way to another role has that role, and is starting. One that drains is leaving."""

    name: str
    role: Role
    state: GroupState
    layout: Layout
    size: ReplicaSize | None = None  # None until it has loaded
    can_switch: bool = True


class Need(NamedTuple):
    """A role's load, counted in groups of the layout that the deployment gives the role."""

    groups: float
    reason: str
    worth: Mapping[Layout, float]  # a group of each layout, in the same unit
    warnings: tuple[str, ...] = ()
    floor: float = 0.0  # below this, work would pile up
    hopeless: float = 0.0  # the share of requests that would miss their target even on an idle replica
    growth: float = 1.0  # of the load within a start, by its trend
