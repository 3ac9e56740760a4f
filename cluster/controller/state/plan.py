"""Puts a change into words: the keys and weights that change, and the steps that reconciliation will take. Pure."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.reconcile import Action, Verb
from crossfeed.core.protocol.roles import Role

_MAX_NAMES = 4


def describe_changes(old: DesiredState, new: DesiredState) -> list[str]:
    before, after = (dict(leaves(each.in_force.model_dump(mode="json"))) for each in (old, new))
    lines = [
        f"change {key}: {_value(before.get(key))} -> {_value(after.get(key))}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    for what, revisions in (
        ("weights", (old.release.revision, new.release.revision)),
        ("draft model's weights", (old.release.draft_revision, new.release.draft_revision)),
    ):
        if revisions[0] != revisions[1]:
            lines.append(f"change the {what}: revision {' -> '.join((r or 'none')[:12] for r in revisions)}")
    return lines


def describe_steps(rounds: Sequence[Sequence[Action]]) -> list[str]:
    """One line for each kind of action, in the order in which they begin. A round's actions run together."""
    subjects: dict[tuple[Verb, Role, str], list[str]] = defaultdict(list)
    at_once: Counter[tuple[Verb, Role, str]] = Counter()
    for actions in rounds:
        keys = [(verb, role, reason if verb is Verb.DRAIN else "") for verb, role, _, reason in actions]
        at_once |= Counter(keys)
        for key, action in zip(keys, actions, strict=True):
            subjects[key].append(action.subject)
    lines = []
    for key, names in subjects.items():
        verb, role, reason = key
        who = ", ".join(names[:_MAX_NAMES]) + f" and {len(names) - _MAX_NAMES} more" * (
            len(names) > _MAX_NAMES
        )
        line = {
            Verb.START: f"start a {role} group" if len(names) == 1 else f"start {len(names)} {role} groups",
            Verb.DRAIN: f"drain {who}",
            Verb.DRAIN_TO_UPDATE: f"drain {who}",
            Verb.UPDATE: f"load the new weights into {who} in place",
            Verb.STOP: f"stop {who}",
            Verb.REVIVE: f"keep {who}",
            Verb.SWITCH: f"switch {who} to {role} once its work has moved",
        }[verb]
        lines.append(
            line + f", {at_once[key]} at a time" * (at_once[key] < len(names)) + (reason and f": {reason}")
        )
    return lines


def leaves(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
