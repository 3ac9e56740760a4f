"""Reconciliation: the groups to start, drain and stop next, for scaling and rolling updates. Pure."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from crossfeed.core.protocol.roles import Role


class GroupPhase(Enum):
    STARTING = auto()
    READY = auto()
    DRAINING = auto()
    SWITCHING = auto()  # draining, to come back in its other role
    UPDATING = auto()  # draining and then loading, to come back with the goal's weights


class Eviction(StrEnum):
    """Why a group must go although its role may need it."""

    ASKED = "it was asked to drain"
    NODE = "its node is draining"
    STRAGGLER = "it has stayed slow"


class ObservedGroup(NamedTuple):
    name: str
    role: Role  # during a switch, the new role
    phase: GroupPhase
    model: str
    current: bool = True  # built from the current release
    eviction: Eviction | None = None
    keep_score: float = 0  # of surplus groups, the lowest goes first
    emptied: bool = False  # its requests have migrated, or its drain has timed out
    unplaced: bool = False  # its placement group is waiting for resources
    replaces_straggler: bool = False
    needs_update: bool = False  # it is current once it has loaded the goal's weights in place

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
    fetched: bool = True  # the model's weights are on disk


class Verb(StrEnum):
    START = "start"
    DRAIN = "drain"
    REVIVE = "revive"  # cancel a drain
    SWITCH = "switch"
    DRAIN_TO_UPDATE = "drain to update"
    UPDATE = "update"  # load the goal's weights in place
    STOP = "stop"


class Action(NamedTuple):
    verb: Verb
    role: Role
    subject: str  # a group's name, or for START a model's id
    reason: str = ""


def reconcile(groups: Sequence[ObservedGroup], goal: Goal) -> list[Action]:
    """Returns the actions that are due now. Call it again whenever a group changes."""
    actions: list[Action] = []
    for role in Role:
        peers = [group for group in groups if group.role is role]
        actions += _resize(role, peers, goal)
        actions += _retire(role, peers, goal, _goal_is_served(groups, goal))
        actions += _restore_older(role, peers, goal)
        revived = {action.subject for action in actions if action.verb is Verb.REVIVE}
        actions += _finish_drains([group for group in peers if group.name not in revived], goal)
    return [*actions, *_begin_updates(groups, goal, actions)]


def is_settled(groups: Sequence[ObservedGroup], goal: Goal) -> bool:
    """A straggler counts until its replacement is ready, so that no change waits for nodes that may never come."""
    groups = [
        group._replace(eviction=None) if group.eviction is Eviction.STRAGGLER else group
        for group in groups
        if not (group.replaces_straggler and group.phase is GroupPhase.STARTING)
    ]
    return all(
        group.wanted and group.phase is GroupPhase.READY and not group.needs_update for group in groups
    ) and all(sum(group.role is role for group in groups) == goal.groups[role] for role in Role)


def preview(groups: Sequence[ObservedGroup], goal: Goal) -> list[list[Action]]:
    """Returns the rounds of actions that `reconcile` will take if nothing fails."""
    goal = goal._replace(backing_off=(), older_models_in_use=(), fetched=True)
    by_name = {group.name: group._replace(emptied=False, unplaced=False) for group in groups}
    rounds: list[list[Action]] = []
    while True:
        before = dict(by_name)
        rounds.append(actions := reconcile(list(by_name.values()), goal))
        for index, (verb, role, subject, _) in enumerate(actions):
            if verb is Verb.START:
                name = f"new {len(rounds)}.{index}"
                by_name[name] = ObservedGroup(name, role, GroupPhase.STARTING, subject)
            elif verb is Verb.STOP:
                del by_name[subject]
            elif verb is Verb.DRAIN:
                by_name[subject] = by_name[subject]._replace(phase=GroupPhase.DRAINING)
            elif verb is Verb.DRAIN_TO_UPDATE:
                by_name[subject] = by_name[subject]._replace(phase=GroupPhase.UPDATING)
            elif verb is Verb.UPDATE:
                by_name[subject] = ObservedGroup(subject, role, GroupPhase.READY, goal.model)
            else:
                by_name[subject] = by_name[subject]._replace(phase=GroupPhase.READY, emptied=False)
        if not actions:
            by_name = {name: _after_waiting(group) for name, group in by_name.items()}
        if by_name == before:
            return rounds


def _after_waiting(group: ObservedGroup) -> ObservedGroup:
    if group.phase is GroupPhase.STARTING or (group.phase is GroupPhase.UPDATING and not group.needs_update):
        return group._replace(phase=GroupPhase.READY)
    return group._replace(emptied=group.phase is not GroupPhase.READY)


def _resize(role: Role, peers: Sequence[ObservedGroup], goal: Goal) -> Iterator[Action]:
    staying = [group for group in peers if group.wanted and group.phase is not GroupPhase.DRAINING]
    missing = goal.groups[role] - len(staying)
    surplus = sorted(staying, key=lambda group: (group.phase is not GroupPhase.STARTING, group.keep_score))
    for group in surplus[: max(0, -missing)]:
        verb = Verb.STOP if group.phase is GroupPhase.STARTING else Verb.DRAIN
        if group.phase not in (GroupPhase.SWITCHING, GroupPhase.UPDATING):
            yield Action(verb, role, group.name, f"{role} shrinks to {goal.groups[role]}")

    revivable = [group for group in peers if group.wanted and group.phase is GroupPhase.DRAINING]
    for group in revivable[: max(0, missing)]:
        yield Action(Verb.REVIVE, role, group.name)
    surge_left = goal.groups[role] + goal.max_surge - sum(group.eviction is None for group in peers)
    if role not in goal.backing_off:
        yield from [Action(Verb.START, role, goal.model)] * min(missing - len(revivable), surge_left)


def _retire(role: Role, peers: Sequence[ObservedGroup], goal: Goal, goal_is_served: bool) -> Iterator[Action]:
    """Drains evicted and outdated groups as fast as the other groups can take over."""
    ready = [group for group in peers if group.phase is GroupPhase.READY]
    leaving = [group for group in peers if not group.wanted]
    for group in sorted(leaving, key=lambda group: (group.eviction is None, group.keep_score)):
        reason = group.eviction or "the deployment has changed"
        if group.phase is GroupPhase.STARTING and (
            group.eviction or not _is_last_for_streams(group, peers, goal)
        ):
            yield Action(Verb.STOP, role, group.name, reason)
        if group.phase is not GroupPhase.READY:
            continue
        is_last = all(other is group or other.eviction for other in ready) and goal.groups[role] > 0
        if group.eviction is Eviction.STRAGGLER:  # a slow group is better than none
            may_go = len(ready) > goal.groups[role]
        elif group.eviction:
            # The last group waits for its replacement, unless that needs its devices.
            blocks_placement = group.eviction is Eviction.ASKED and any(other.unplaced for other in peers)
            may_go = not is_last or role not in goal.essential or blocks_placement
        else:
            # Old and new groups may not pair, so an old prefill-decode path stays until a new one serves.
            last_old = all(other is group or other.wanted for other in ready)
            breaks_path = last_old and not goal_is_served and not goal.max_unavailable
            may_go = (
                goal.fetched and len(ready) > goal.groups[role] - goal.max_unavailable and not breaks_path
            )
        if may_go:
            ready.remove(group)
            yield Action(Verb.DRAIN, role, group.name, reason)


def _restore_older(role: Role, peers: Sequence[ObservedGroup], goal: Goal) -> Iterator[Action]:
    """Starts a group for each older model that has streams but no group."""
    if role in goal.essential and role not in goal.backing_off:
        for model in goal.older_models_in_use:
            if all(group.model != model for group in peers):
                yield Action(Verb.START, role, model, "streams still need the older weights")


def _finish_drains(peers: Sequence[ObservedGroup], goal: Goal) -> Iterator[Action]:
    remaining = list(peers)
    for group in peers:
        if group.emptied and group.phase is GroupPhase.SWITCHING:
            yield Action(Verb.SWITCH, group.role, group.name)
        elif (
            group.emptied
            and group.phase in (GroupPhase.DRAINING, GroupPhase.UPDATING)
            and not _is_last_for_streams(group, remaining, goal)
        ):
            remaining.remove(group)
            if group.phase is GroupPhase.UPDATING:
                yield Action(Verb.UPDATE, group.role, group.name)
            else:
                yield Action(Verb.STOP, group.role, group.name, "it has drained")


def _begin_updates(
    groups: Sequence[ObservedGroup], goal: Goal, actions: Sequence[Action]
) -> Iterator[Action]:
    """A role's last old group goes late, so that the new weights can serve by the time that the old ones cannot."""
    taken = {action.subject for action in actions}
    ready = [group for group in groups if group.phase is GroupPhase.READY and group.name not in taken]
    left = Counter(group.role for group in ready if group.needs_update)
    # The last ready group waits for a peer that is starting, which may replace one that the new weights broke.
    starting = {group.role for group in groups if group.phase is GroupPhase.STARTING and not group.unplaced}
    starting |= {action.role for action in actions if action.verb is Verb.START}
    held = {role for role in goal.essential if role in starting and sum(g.role is role for g in ready) == 1}
    waiting = [group for group in ready if group.needs_update and group.role not in held]

    def order(group: ObservedGroup) -> tuple[bool, bool, float]:
        return left[group.role] == 1, group.role in goal.essential, group.keep_score

    room = max(1, goal.max_unavailable) - sum(group.phase is GroupPhase.UPDATING for group in groups)
    for _ in range(min(room, len(waiting)) if goal.fetched else 0):
        waiting.remove(group := min(waiting, key=order))
        left[group.role] -= 1
        yield Action(Verb.DRAIN_TO_UPDATE, group.role, group.name)


def _is_last_for_streams(group: ObservedGroup, peers: Sequence[ObservedGroup], goal: Goal) -> bool:
    return (
        group.model in goal.older_models_in_use
        and group.role in goal.essential
        and all(
            other is group or other.model != group.model or other.phase is GroupPhase.STARTING
            for other in peers
        )
    )


def _goal_is_served(groups: Sequence[ObservedGroup], goal: Goal) -> bool:
    served = {group.role for group in groups if group.wanted and group.phase is GroupPhase.READY}
    return all(role in served or not goal.groups[role] for role in Role)
