"""Whom to blame when a group fails, and what earlier failures mean for the next start. Pure."""

from collections import Counter, deque
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from crossfeed.core.protocol.roles import Role

_MEMORY_SECONDS = 600
_PROVEN_SECONDS = 60  # a group that served this long was no false start
_STRIKES = 2
_DOUBT_SECONDS = 60


class Symptom(IntEnum):
    """Likeliest cause first: one rank's death or silence makes its peers raise or wait."""

    DIED = 0
    SILENT = 1
    RAISED = 2
    STUCK = 3
    WAITING = 4


class RankFailure(NamedTuple):
    symptom: Symptom
    since: float  # on the rank's own clock; orders equal symptoms
    rank: int
    text: str


def first_cause(complaints: Iterable[RankFailure]) -> RankFailure:
    return min(complaints)


class GroupFailure(Exception):
    def __init__(self, message: str, node: str = "", silent: bool = False) -> None:
        super().__init__(message)
        self.node = node  # Ray's id of the one to blame, if any
        self.silent = silent  # so the node may be cut off, which Ray takes longer to notice


class _Entry(NamedTuple):
    time: float
    role: Role
    node: str
    false_start: bool
    silent: bool


class FailureLog:
    def __init__(self) -> None:
        self.count = 0
        self.messages: deque[str] = deque(maxlen=10)
        self._entries: list[_Entry] = []

    def record(self, now: float, role: Role, failure: GroupFailure, served_seconds: float) -> None:
        self.count += 1
        self.messages.append(str(failure))
        self._entries = [
            *self._recent(now),
            _Entry(now, role, failure.node, served_seconds < _PROVEN_SECONDS, failure.silent),
        ]

    def forgive_starts(self) -> None:
        """Another deployment's failures say nothing about the next one's."""
        self._entries = [entry._replace(false_start=False) for entry in self._entries]

    def backoff_left(self, now: float, role: Role, longest: float) -> float:
        """The first replacement starts at once. Each further false start doubles the wait."""
        times = [entry.time for entry in self._recent(now) if entry.role is role and entry.false_start]
        if len(times) < 2:
            return 0
        return max(0, times[-1] + min(float(2 ** min(len(times) - 1, 30)), longest) - now)

    def nodes_to_avoid(self, now: float) -> set[str]:
        doubted = {
            entry.node for entry in self._entries if entry.silent and now - entry.time < _DOUBT_SECONDS
        }
        return doubted | self.failing_nodes(now)

    def failing_nodes(self, now: float) -> set[str]:
        strikes = Counter(entry.node for entry in self._recent(now) if entry.node)
        return {node for node, count in strikes.items() if count >= _STRIKES}

    def _recent(self, now: float) -> list[_Entry]:
        return [entry for entry in self._entries if now - entry.time < _MEMORY_SECONDS]
