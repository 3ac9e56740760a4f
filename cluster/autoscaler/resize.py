"""From needs to changes: bounds, the budget, stabilisation, step limits, and switching before starting."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crossfeed.cluster.autoscaler.members import Need, ScalableGroup
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.protocol.roles import GroupState, Role

_SPARE = 0.05  # of their capacity, that the groups which stay must have left over
_COOLDOWN_STARTS = 4  # a group that is given up too soon is missed for a whole start
_OTHER = {Role.PREFILL: Role.DECODE, Role.DECODE: Role.PREFILL}


class Change(NamedTuple):
    action: str  # grow, shrink or switch
    role: Role  # for a switch, the new one
    groups: int  # in that role, afterwards
    reason: str


class Steadiness:
    """Remembers needs and changes, so that a passing one moves nothing."""

    def __init__(self) -> None:
        self._since = math.inf
        self._needs: deque[tuple[float, Mapping[Role, Need]]] = deque()
        self._changes: deque[tuple[float, str, Role]] = deque(maxlen=4096)  # one for each group, newest first

    def note(self, now: float, needs: Mapping[Role, Need], keep: float) -> None:
        self._since = min(self._since, now)
        self._needs.append((now, needs))
        while len(self._needs) > 1 and self._needs[1][0] <= now - keep:
            self._needs.popleft()

    def interrupt(self) -> None:
        self._since = math.inf
        self._needs.clear()

    def needs(self, role: Role, now: float, seconds: float) -> list[float]:
        """All that stood in the last so many seconds. Empty if they were not all observed."""
        if now - self._since < seconds:
            return []
        recent = []
        for at, needs in reversed(self._needs):
            recent.append(needs[role].groups)
            if at <= now - seconds:
                break
        return recent

    def changed(self, now: float, action: str, role: Role) -> None:
        self._changes.appendleft((now, action, role))

    def count(self, action: str, role: Role, since: float) -> int:
        total = 0
        for at, done, to in self._changes:
            if at <= since:
                break
            total += done == action and to is role
        return total


class Resize:
    """One round of decisions, made on a copy of the cluster."""

    def __init__(
        self,
        now: float,
        deployment: Deployment,
        members: Sequence[ScalableGroup],
        wanted: Mapping[Role, int],
        lead: float,
    ) -> None:
        """`lead` is the time that a start takes. A scheduled minimum applies that much early."""
        self.changes: list[Change] = []
        self.switches: list[tuple[str, Role]] = []
        self.drains: list[str] = []
        self.warnings: list[str] = []
        self._now, self._policy = now, deployment.autoscaling
        cooldown = self._policy.shrink.cooldown
        self._cooldown = _COOLDOWN_STARTS * lead if cooldown is None else cooldown
        self._layouts = {role: getattr(deployment, role).layout for role in Role}
        self._leaving = sum(member.layout.ranks for member in members if member.state is GroupState.DRAINING)
        self._pools: dict[Role, list[ScalableGroup]] = {}  # the first to go is last
        self._least: dict[Role, int] = {}
        self._most: dict[Role, int] = {}
        for role in Role:
            pool = [
                m for m in members if m.role is role and m.state in (GroupState.READY, GroupState.STARTING)
            ]
            pool.sort(
                key=lambda member: (member.state is GroupState.STARTING, member.layout != self._layouts[role])
            )
            self._pools[role] = (pool + [self._new(role)] * (wanted[role] - len(pool)))[: wanted[role]]
            bounds = self._policy.bounds(role, getattr(deployment, role).groups)
            scheduled = [self._policy.scheduled_minimum(role, at) for at in (now, now + lead)]
            self._least[role], self._most[role] = max(bounds[0], *scheduled), bounds[-1]

    @property
    def groups(self) -> dict[Role, int]:
        return {role: len(pool) for role, pool in self._pools.items()}

    def keep_bounds(self, waking: Sequence[Role]) -> None:
        """Needs no metrics, and waits for nothing. Each of the `waking` roles gets a group if it has none."""
        for role, pool in self._pools.items():
            self._least[role] = max(self._least[role], role in waking)
            while len(pool) > self._most[role]:
                self._remove(role, pool[-1], f"the maximum is {self._most[role]}")
        for role, pool in self._pools.items():
            while len(pool) < self._least[role]:
                held = role in waking and not pool
                self._add(role, "requests are held" if held else f"the minimum is {self._least[role]}")
        while self._ranks > (self._policy.max_gpus or math.inf):
            above = [
                role for role in Role if len(self._pools[role]) > max(self._least[role], role is Role.DECODE)
            ]
            if not above:
                break
            role = max(above, key=lambda role: len(self._pools[role]))
            self._remove(role, self._pools[role][-1], f"max_gpus is {self._policy.max_gpus}")

    def follow(self, needs: Mapping[Role, Need], past: Steadiness, window: float) -> None:
        for role in (Role.DECODE, Role.PREFILL):
            self._grow(role, needs, past, window)
        for role in Role:
            self._shrink(role, needs[role], past)

    def _grow(self, role: Role, needs: Mapping[Role, Need], past: Steadiness, window: float) -> None:
        need, rule = needs[role], self._policy.grow
        lasting = min(past.needs(role, self._now, rule.after), default=0)
        reason = f"needs {need.groups:.1f} groups: {need.reason}"
        gained = sum(past.count(action, role, self._now - rule.every) for action in ("grow", "switch"))
        for _ in range(rule.step - gained):
            if lasting <= self._capacity(role, need) + 1e-9 or not self._most[role]:
                return
            if len(self._pools[role]) >= self._most[role]:
                self.warnings.append(
                    f"{role} needs {need.groups:.1f} groups, but its max is {self._most[role]}"
                )
                return
            ranks = self._ranks + self._leaving + self._layouts[role].ranks
            affordable = ranks <= (self._policy.max_gpus or math.inf)
            just_gave = past.count("switch", _OTHER[role], self._now - window)
            if not just_gave and (spare := self._spare(role, needs, affordable)):
                self._switch(spare, role, f"{spare.name} is of more use in {role}, which {reason}")
            elif affordable:
                self._add(role, reason)
            else:
                self.warnings.append(
                    f"{role} needs {need.groups:.1f} groups, but max_gpus is {self._policy.max_gpus}"
                )
                return
            if self._policy.acts:
                past.changed(self._now, self.changes[-1].action, role)

    def _spare(self, role: Role, needs: Mapping[Role, Need], affordable: bool) -> ScalableGroup | None:
        """A group that the other role can do without. With no GPUs left, one that it would miss less."""
        donor = _OTHER[role]
        if not self._policy.switch_roles or len(self._pools[donor]) <= self._least[donor]:
            return None
        shortage = needs[role].groups / max(self._capacity(role, needs[role]), 1e-9)
        bearable = 1 - _SPARE if affordable else max(1 - _SPARE, 0.75 * min(shortage, 1e3))
        able = [
            member for member in self._pools[donor] if member.state is GroupState.READY and member.can_switch
        ]
        able.sort(key=lambda member: member.layout == self._layouts[role])
        for member in reversed(able):
            if needs[donor].groups <= bearable * self._capacity(donor, needs[donor], member, ready=True):
                return member
        return None

    def _shrink(self, role: Role, need: Need, past: Steadiness) -> None:
        pool, rule = self._pools[role], self._policy.shrink
        if len(pool) <= self._least[role] or (
            need.groups and past.count("grow", role, self._now - self._cooldown)
        ):
            return
        peak = max(past.needs(role, self._now, rule.after), default=math.inf)
        bearable = min(1 - _SPARE + max(1 - need.growth, 0), 1)  # a falling load makes its own room
        for _ in range(rule.step - past.count("shrink", role, self._now - rule.every)):
            if len(pool) <= self._least[role]:
                return
            if peak > bearable * self._capacity(role, need, pool[-1], ready=True):
                return
            self._remove(role, pool[-1], f"needs {peak:.1f} groups at most: {need.reason}")
            if self._policy.acts:
                past.changed(self._now, "shrink", role)

    def _capacity(
        self, role: Role, need: Need, without: ScalableGroup | None = None, ready: bool = False
    ) -> float:
        """With `ready`, only of the groups that could take over the work at once."""
        return sum(
            need.worth.get(member.layout, 1)
            for member in self._pools[role]
            if member is not without and (not ready or member.state is GroupState.READY)
        )

    @property
    def _ranks(self) -> int:
        return sum(member.layout.ranks for pool in self._pools.values() for member in pool)

    def _new(self, role: Role) -> ScalableGroup:
        return ScalableGroup("", role, GroupState.STARTING, self._layouts[role])

    def _add(self, role: Role, reason: str) -> None:
        self._pools[role].append(self._new(role))
        self._record("grow", role, reason)

    def _remove(self, role: Role, member: ScalableGroup, reason: str) -> None:
        self._pools[role].remove(member)
        self.drains += filter(None, [member.name])
        self._record("shrink", role, reason)

    def _switch(self, member: ScalableGroup, role: Role, reason: str) -> None:
        self._pools[member.role].remove(member)
        self._pools[role].append(member._replace(role=role, state=GroupState.STARTING))
        self.switches.append((member.name, role))
        self._record("switch", role, reason)

    def _record(self, action: str, role: Role, reason: str) -> None:
        if action != "switch" and self.changes and self.changes[-1][:2] == (action, role):
            self.changes.pop()
        self.changes.append(Change(action, role, len(self._pools[role]), reason))
