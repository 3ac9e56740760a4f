"""Which groups to start, drain and stop next, so that the cluster comes to be as it was asked. Pure."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from crossfeed.core.protocol.roles import Role


class GroupPhase(Enum):
    STARTING = auto()
    READY = auto()
    DRAINING = auto()
    SWITCHING = auto()  # draining, to come back in its other role


class Eviction(StrEnum):
    """Why a group must go although its role may need it."""

    ASKED = "it was asked to drain"
    NODE = "its node is draining"


class ObservedGroup(NamedTuple):
    name: str
    role: Role  # the one that it is switching to, if it is
    status: GroupPhase
    model: str
    current: bool = True  # built as the deployment now asks
    eviction: Eviction | None = None
    keep_score: float = 0  # of surplus groups, the lowest goes first
    emptied: bool = False  # its work has moved, or its time to move it is up
    unplaced: bool = False  # Ray has not found room for it, and not for want of time

    @property
    def wanted(self) -> bool:
        return self.current and self.eviction is None


class Goal(NamedTuple):
    groups: Mapping[Role, int]
    model: str
    max_surge: int = 1
    max_unavailable: int = 0
    essential: Collection[Role] = (Role.DECODE,)  # no request is served without these
    backing_off: Collection[Role] = ()
    older_models_in_use: Collection[str] = ()  # their streams may not move to other weights
    fetched: bool = True  # its weights are at hand


class Verb(StrEnum):
    START = "start"
    DRAIN = "drain"
    REVIVE = "revive"  # call off a drain
    SWITCH = "switch"
    STOP = "stop"


class Action(NamedTuple):
    verb: Verb
    role: Role
    subject: str  # a group's name, or for START a model's id
    reason: str = ""


def reconcile(members: Sequence[ObservedGroup], goal: Goal) -> list[Action]:
    """The actions that are due now. Call it again whenever a member changes."""
    actions: list[Action] = []
    for role in Role:
        peers = [member for member in members if member.role is role]
        actions += _resize(role, peers, goal)
        actions += _retire(role, peers, goal, _goal_is_served(members, goal))
        actions += _rescue(role, peers, goal)
        revived = {action.subject for action in actions if action.verb is Verb.REVIVE}
        actions += _finish([member for member in peers if member.name not in revived], goal)
    return actions


def is_settled(members: Sequence[ObservedGroup], goal: Goal) -> bool:
    return all(member.wanted and member.status is GroupPhase.READY for member in members) and all(
        sum(member.role is role for member in members) == goal.groups[role] for role in Role
    )


def preview(members: Sequence[ObservedGroup], goal: Goal) -> list[str]:
    """In words, what `reconcile` will do if nothing fails."""
    goal = goal._replace(backing_off=(), older_models_in_use=(), fetched=True)
    groups = {member.name: member._replace(emptied=False, unplaced=False) for member in members}
    steps: list[str] = []
    while True:
        before = dict(groups)
        actions = reconcile(list(groups.values()), goal)
        for verb, role, subject, reason in actions:
            if verb is Verb.START:
                steps.append(f"start a {role} group")
                name = f"new {len(steps)}"
                groups[name] = ObservedGroup(name, role, GroupPhase.STARTING, subject)
            elif verb is Verb.STOP:
                steps.append(f"stop {subject}")
                del groups[subject]
            elif verb is Verb.DRAIN:
                steps.append(f"drain {subject}: {reason}")
                groups[subject] = groups[subject]._replace(status=GroupPhase.DRAINING)
            else:
                steps.append(
                    f"switch {subject} to {role} once its work has moved"
                    if verb is Verb.SWITCH
                    else f"keep {subject}"
                )
                groups[subject] = groups[subject]._replace(status=GroupPhase.READY, emptied=False)
        if not actions:
            groups = {name: _after_waiting(member) for name, member in groups.items()}
        if groups == before:
            return steps


def _after_waiting(member: ObservedGroup) -> ObservedGroup:
    if member.status is GroupPhase.STARTING:
        return member._replace(status=GroupPhase.READY)
    return member._replace(emptied=member.status is not GroupPhase.READY)


def _resize(role: Role, peers: Sequence[ObservedGroup], goal: Goal) -> Iterator[Action]:
    staying = [member for member in peers if member.wanted and member.status is not GroupPhase.DRAINING]
    missing = goal.groups[role] - len(staying)
    surplus = sorted(
        staying, key=lambda member: (member.status is not GroupPhase.STARTING, member.keep_score)
    )
    for member in surplus[: max(0, -missing)]:
        verb = Verb.STOP if member.status is GroupPhase.STARTING else Verb.DRAIN
        if member.status is not GroupPhase.SWITCHING:
            yield Action(verb, role, member.name, f"{role} shrinks to {goal.groups[role]}")

    revivable = [member for member in peers if member.wanted and member.status is GroupPhase.DRAINING]
    for member in revivable[: max(0, missing)]:
        yield Action(Verb.REVIVE, role, member.name)
    room = goal.groups[role] + goal.max_surge - sum(member.eviction is None for member in peers)
    if role not in goal.backing_off:
        yield from [Action(Verb.START, role, goal.model)] * min(missing - len(revivable), room)


def _retire(role: Role, peers: Sequence[ObservedGroup], goal: Goal, goal_is_served: bool) -> Iterator[Action]:
    """Groups that are evicted or out of date leave as fast as the others can take over."""
    ready = [member for member in peers if member.status is GroupPhase.READY]
    leaving = [member for member in peers if not member.wanted]
    for member in sorted(leaving, key=lambda member: (member.eviction is None, member.keep_score)):
        reason = member.eviction or "the deployment has changed"
        if member.status is GroupPhase.STARTING and (
            member.eviction or not _is_last_hope(member, peers, goal)
        ):
            yield Action(Verb.STOP, role, member.name, reason)
        if member.status is not GroupPhase.READY:
            continue
        is_last = all(other is member or other.eviction for other in ready) and goal.groups[role] > 0
        if member.eviction:
            # The last one waits for its successor, unless that needs its devices.
            in_the_way = member.eviction is Eviction.ASKED and any(other.unplaced for other in peers)
            may_go = not is_last or role not in goal.essential or in_the_way
        else:
            # Old and new groups may not pair, so each keeps a whole path until the new one has its own.
            last_old = all(other is member or other.wanted for other in ready)
            strands = last_old and not goal_is_served and not goal.max_unavailable
            may_go = goal.fetched and len(ready) > goal.groups[role] - goal.max_unavailable and not strands
        if may_go:
            ready.remove(member)
            yield Action(Verb.DRAIN, role, member.name, reason)


def _rescue(role: Role, peers: Sequence[ObservedGroup], goal: Goal) -> Iterator[Action]:
    if role in goal.essential and role not in goal.backing_off:
        for model in goal.older_models_in_use:
            if all(member.model != model for member in peers):
                yield Action(Verb.START, role, model, "streams still need the older weights")


def _finish(peers: Sequence[ObservedGroup], goal: Goal) -> Iterator[Action]:
    remaining = list(peers)
    for member in peers:
        if member.emptied and member.status is GroupPhase.SWITCHING:
            yield Action(Verb.SWITCH, member.role, member.name)
        elif (
            member.emptied
            and member.status is GroupPhase.DRAINING
            and not _is_last_hope(member, remaining, goal)
        ):
            remaining.remove(member)
            yield Action(Verb.STOP, member.role, member.name, "it has drained")


def _is_last_hope(member: ObservedGroup, peers: Sequence[ObservedGroup], goal: Goal) -> bool:
    return (
        member.model in goal.older_models_in_use
        and member.role in goal.essential
        and all(
            other is member or other.model != member.model or other.status is GroupPhase.STARTING
            for other in peers
        )
    )


def _goal_is_served(members: Sequence[ObservedGroup], goal: Goal) -> bool:
    served = {member.role for member in members if member.wanted and member.status is GroupPhase.READY}
    return all(role in served or not goal.groups[role] for role in Role)
