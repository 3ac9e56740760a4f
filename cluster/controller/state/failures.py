"""The root cause of a group's failure, restart backoff, and the nodes to avoid. Pure."""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from crossfeed.core.protocol.roles import Role

_HISTORY_SECONDS = 600
_MIN_UPTIME_SECONDS = 60  # a group that fails sooner counts as a failed start
_MAX_NODE_FAILURES = 2  # new groups avoid a node with this many recent failures
_AVOID_SILENT_SECONDS = 60  # and, for this long, a node whose rank missed its heartbeats
_MAX_CAUSES = 10
_INSTANCE = re.compile(r"(?<=prefill-)\d+|(?<=decode-)\d+|(?<=pid )\d+")  # what differs between repeats


class Symptom(IntEnum):
    """How a rank failed, likeliest root cause first: a dead or silent rank makes its peers raise or wait."""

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
    is_refusal: bool = False  # a SetupError

    @property
    def is_loss(self) -> bool:
        return self.symptom in (Symptom.DIED, Symptom.SILENT)


def root_cause(failures: Iterable[RankFailure]) -> RankFailure:
    return min(failures)


class Outlook(Enum):
    """Whether another start would fail too."""

    UNKNOWN = auto()
    LIKELY = auto()  # a machine refused it, as for lack of memory. Another may not, or the same one later
    CERTAIN = auto()  # the checkpoint was refused, before any rank started


class GroupFailure(Exception):
    def __init__(
        self, message: str, node: str = "", silent: bool = False, outlook: Outlook = Outlook.UNKNOWN
    ) -> None:
        super().__init__(message)
        self.outlook = outlook
        self.node = node  # Ray's id of the failed rank's node, if known
        self.silent = silent  # so the node may be cut off, which Ray takes longer to notice
        self.lost_ranks: frozenset[int] = frozenset()  # that died or fell silent while the group served


class _FailureEntry(NamedTuple):
    time: float
    role: Role
    node: str
    failed_start: bool
    silent: bool


class _Repeats(NamedTuple):
    message: str  # the latest
    times: int
    first: float  # in seconds since 1970
    last: float

    def __str__(self) -> str:
        first, last = (f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC" for at in self[2:])
        return f"{last}: {self.message}" + f" ({self.times} times since {first})" * (self.times > 1)


class FailureLog:
    def __init__(self) -> None:
        self.count = 0
        self._causes: dict[str, _Repeats] = {}  # the latest last
        self._entries: list[_FailureEntry] = []

    @property
    def messages(self) -> list[str]:
        return [str(repeats) for repeats in self._causes.values()]

    def record(
        self, now: float, role: Role, failure: GroupFailure, served_seconds: float, wall_time: float = 0
    ) -> None:
        self.count += 1
        cause = _INSTANCE.sub("", str(failure))
        _, times, first, _ = self._causes.pop(cause, ("", 0, wall_time, 0))
        self._causes[cause] = _Repeats(str(failure), times + 1, first, wall_time)
        self._causes = dict(list(self._causes.items())[-_MAX_CAUSES:])
        self._entries = [
            *self._recent(now),
            _FailureEntry(now, role, failure.node, served_seconds < _MIN_UPTIME_SECONDS, failure.silent),
        ]

    def reset_backoff(self) -> None:
        """Resets the backoff, since one deployment's failed starts say nothing about the next."""
        self._entries = [entry._replace(failed_start=False) for entry in self._entries]

    def backoff_left(self, now: float, role: Role, max_backoff: float) -> float:
        """Exponential backoff: the first replacement starts at once, and each further failed start doubles the wait."""
        times = [entry.time for entry in self._recent(now) if entry.role is role and entry.failed_start]
        if len(times) < 2:
            return 0
        return max(0, times[-1] + min(float(2 ** min(len(times) - 1, 30)), max_backoff) - now)

    def nodes_to_avoid(self, now: float) -> set[str]:
        silent = {
            entry.node for entry in self._entries if entry.silent and now - entry.time < _AVOID_SILENT_SECONDS
        }
        return silent | self.failing_nodes(now)

    def failing_nodes(self, now: float) -> set[str]:
        counts = Counter(entry.node for entry in self._recent(now) if entry.node)
        return {node for node, count in counts.items() if count >= _MAX_NODE_FAILURES}

    def _recent(self, now: float) -> list[_FailureEntry]:
        return [entry for entry in self._entries if now - entry.time < _HISTORY_SECONDS]
