"""Turns needs into changes: bounds, the GPU budget, stabilisation windows, rate limits and role switches."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crossfeed.cluster.autoscaler.members import RoleNeed, ScalableGroup
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.autoscaling import ShrinkSection
from crossfeed.core.protocol.roles import GroupState, Role

_HEADROOM = 0.05  # the fraction of their capacity that the remaining groups must have free
_COOLDOWN_STARTS = 4  # in startup times: a group that is removed too soon takes a whole startup to replace
_OTHER = {Role.PREFILL: Role.DECODE, Role.DECODE: Role.PREFILL}


class Change(NamedTuple):
    action: str  # grow, shrink or switch
    role: Role  # for a switch, the new one
    groups: int  # in that role, afterwards
    reason: str


def cooldown_seconds(rule: ShrinkSection, lead: float) -> float:
    return _COOLDOWN_STARTS * lead if rule.cooldown is None else rule.cooldown


class ScalingHistory:
    """Recent needs and changes, for the stabilisation windows and rate limits."""

    def __init__(self) -> None:
        self._since = math.inf
        self._needs: deque[tuple[float, Mapping[Role, RoleNeed]]] = deque()
        self._changes: deque[tuple[float, str, Role]] = deque(maxlen=4096)  # one for each group, newest first

    def record_needs(self, now: float, needs: Mapping[Role, RoleNeed], keep: float) -> None:
        self._since = min(self._since, now)
        self._needs.append((now, needs))
        while len(self._needs) > 1 and self._needs[1][0] <= now - keep:
            self._needs.popleft()

    def reset(self) -> None:
        self._since = math.inf
        self._needs.clear()

    def needs(self, role: Role, now: float, seconds: float) -> list[RoleNeed]:
        """Returns the role's needs over the last `seconds`, or none if that span was not fully observed."""
        if now - self._since < seconds:
            return []
        recent = []
        for at, needs in reversed(self._needs):
            recent.append(needs[role])
            if at <= now - seconds:
                break
        return recent

    def record_change(self, now: float, action: str, role: Role) -> None:
        self._changes.appendleft((now, action, role))

    def count(self, action: str, role: Role, since: float) -> int:
        total = 0
        for at, done, to in self._changes:
            if at <= since:
                break
            total += done == action and to is role
        return total


class ResizePlan:
    """One round of decisions, made on a copy of the cluster."""

    def __init__(
        self,
        now: float,
        deployment: Deployment,
        groups: Sequence[ScalableGroup],
        wanted: Mapping[Role, int],
        lead: float,
    ) -> None:
        """`lead` is a group's startup time. A scheduled minimum applies that much early."""
        self.changes: list[Change] = []
        self.switches: list[tuple[str, Role]] = []
        self.drains: list[str] = []
        self.warnings: list[str] = []
        self._now, self._policy = now, deployment.autoscaling
        self._cooldown = cooldown_seconds(self._policy.shrink, lead)
        self._layouts = {role: deployment.section(role).layout for role in Role}
        self._leaving = sum(group.layout.ranks for group in groups if group.state is GroupState.DRAINING)
        self._pools: dict[Role, list[ScalableGroup]] = {}  # the first to go is last
        self._min: dict[Role, int] = {}
        self._max: dict[Role, int] = {}
        for role in Role:
            pool = [
                each
                for each in groups
                if each.role is role and each.state in (GroupState.READY, GroupState.STARTING)
            ]
            pool.sort(
                key=lambda group: (group.state is GroupState.STARTING, group.layout != self._layouts[role])
            )
            self._pools[role] = (pool + [self._new(role)] * (wanted[role] - len(pool)))[: wanted[role]]
            bounds = self._policy.bounds(role, deployment.section(role).groups)
            scheduled = [self._policy.scheduled_minimum(role, at) for at in (now, now + lead)]
            self._min[role], self._max[role] = max(bounds[0], *scheduled), bounds[-1]

    @property
    def groups(self) -> dict[Role, int]:
        return {role: len(pool) for role, pool in self._pools.items()}

    def is_at_rest(self, needs: Mapping[Role, RoleNeed]) -> bool:
        """Whether only new requests can change a size: each role is at its minimum, and far from growing."""
        return not self._policy.schedule and all(
            len(pool) == self._min[role]
            and (len(pool) == self._max[role] or needs[role].groups <= self._capacity(role, needs[role]) / 2)
            for role, pool in self._pools.items()
        )

    def enforce_bounds(self, waking: Sequence[Role]) -> None:
        """Enforces min, max and max_gpus at once, without metrics. Each `waking` role scales up from zero."""
        for role, pool in self._pools.items():
            self._min[role] = max(self._min[role], role in waking)
            while len(pool) > self._max[role]:
                self._remove(role, pool[-1], f"the maximum is {self._max[role]}")
        for role, pool in self._pools.items():
            while len(pool) < self._min[role]:
                held = role in waking and not pool
                self._add(role, "requests are held" if held else f"the minimum is {self._min[role]}")
        while self._ranks > (self._policy.max_gpus or math.inf):
            above = [
                role for role in Role if len(self._pools[role]) > max(self._min[role], role is Role.DECODE)
            ]
            if not above:
                break
            role = max(above, key=lambda role: len(self._pools[role]))
            self._remove(role, self._pools[role][-1], f"max_gpus is {self._policy.max_gpus}")

    def follow(self, needs: Mapping[Role, RoleNeed], history: ScalingHistory, window: float) -> None:
        for role in (Role.DECODE, Role.PREFILL):
            self._grow(role, needs, history, window)
        for role in Role:
            self._shrink(role, needs[role], history)

    def _grow(
        self, role: Role, needs: Mapping[Role, RoleNeed], history: ScalingHistory, window: float
    ) -> None:
        need, rule = needs[role], self._policy.grow
        sustained = min((each.groups for each in history.needs(role, self._now, rule.after)), default=0)
        reason = f"needs {need.groups:.1f} groups: {need.reason}"
        gained = sum(history.count(action, role, self._now - rule.every) for action in ("grow", "switch"))
        for _ in range(rule.step - gained):
            if sustained <= self._capacity(role, need) + 1e-9 or not self._max[role]:
                return
            if len(self._pools[role]) >= self._max[role]:
                self.warnings.append(
                    f"{role} needs {need.groups:.1f} groups, but its max is {self._max[role]}"
                )
                return
            ranks = self._ranks + self._leaving + self._layouts[role].ranks
            affordable = ranks <= (self._policy.max_gpus or math.inf)
            just_switched = history.count("switch", _OTHER[role], self._now - window)
            if not just_switched and (spare := self._spare(role, needs, affordable)):
                self._switch(spare, role, f"{spare.name} is of more use in {role}, which {reason}")
            elif affordable:
                self._add(role, reason)
            else:
                self.warnings.append(
                    f"{role} needs {need.groups:.1f} groups, but max_gpus is {self._policy.max_gpus}"
                )
                return
            if self._policy.acts:
                history.record_change(self._now, self.changes[-1].action, role)

    def _spare(self, role: Role, needs: Mapping[Role, RoleNeed], affordable: bool) -> ScalableGroup | None:
        """Returns a group that the other role can spare or, with no GPUs left, one that it needs less."""
        donor = _OTHER[role]
        if not self._policy.switch_roles or len(self._pools[donor]) <= self._min[donor]:
            return None
        shortage = needs[role].groups / max(self._capacity(role, needs[role]), 1e-9)
        max_load = 1 - _HEADROOM if affordable else max(1 - _HEADROOM, 0.75 * min(shortage, 1e3))
        candidates = [
            group for group in self._pools[donor] if group.state is GroupState.READY and group.can_switch
        ]
        candidates.sort(key=lambda group: group.layout == self._layouts[role])
        for group in reversed(candidates):
            if needs[donor].groups <= max_load * self._capacity(donor, needs[donor], group, ready=True):
                return group
        return None

    def _shrink(self, role: Role, need: RoleNeed, history: ScalingHistory) -> None:
        pool, rule = self._pools[role], self._policy.shrink
        if len(pool) <= self._min[role]:
            return
        peak = self._peak_need(role, need, history)
        max_load = min(1 - _HEADROOM + max(1 - need.growth, 0), 1)  # a falling load makes its own headroom
        for _ in range(rule.step - history.count("shrink", role, self._now - rule.every)):
            if len(pool) <= self._min[role]:
                return
            if peak > max_load * self._capacity(role, need, pool[-1], ready=True):
                return
            self._remove(role, pool[-1], f"needs {peak:.1f} groups at most: {need.reason}")
            if self._policy.acts:
                history.record_change(self._now, "shrink", role)

    def _peak_need(self, role: Role, need: RoleNeed, history: ScalingHistory) -> float:
        """The need that the remaining groups must meet. Once the load falls, past forecasts no longer count."""
        seconds, is_falling = self._policy.shrink.after, need.growth < 1
        if need.groups and history.count("grow", role, self._now - self._cooldown):
            if not is_falling:
                return math.inf
            seconds = max(seconds, self._cooldown)
        needs = history.needs(role, self._now, seconds)
        return max(
            (each.groups / (max(each.growth, 1) if is_falling else 1) for each in needs), default=math.inf
        )

    def _capacity(
        self, role: Role, need: RoleNeed, without: ScalableGroup | None = None, ready: bool = False
    ) -> float:
        """Returns the role's capacity. With `ready`, only groups that could take over the work at once count."""
        return sum(
            need.capacity.get(group.layout, 1)
            for group in self._pools[role]
            if group is not without and (not ready or group.state is GroupState.READY)
        )

    @property
    def _ranks(self) -> int:
        return sum(group.layout.ranks for pool in self._pools.values() for group in pool)

    def _new(self, role: Role) -> ScalableGroup:
        return ScalableGroup("", role, GroupState.STARTING, self._layouts[role])

    def _add(self, role: Role, reason: str) -> None:
        self._pools[role].append(self._new(role))
        self._record("grow", role, reason)

    def _remove(self, role: Role, group: ScalableGroup, reason: str) -> None:
        self._pools[role].remove(group)
        self.drains += filter(None, [group.name])
        self._record("shrink", role, reason)

    def _switch(self, group: ScalableGroup, role: Role, reason: str) -> None:
        self._pools[group.role].remove(group)
        self._pools[role].append(group._replace(role=role, state=GroupState.STARTING))
        self.switches.append((group.name, role))
        self._record("switch", role, reason)

    def _record(self, action: str, role: Role, reason: str) -> None:
        if action != "switch" and self.changes and self.changes[-1][:2] == (action, role):
            self.changes.pop()
        self.changes.append(Change(action, role, len(self._pools[role]), reason))
