"""What becomes of a request whose attempt fails: nearly always another attempt, from the tokens so far."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from crossfeed.cluster.router.policy.poison_requests import PoisonDetector
from crossfeed.cluster.router.policy.replica_registry import GroupEntry, ReplicaEntry
from crossfeed.cluster.router.policy.request import Attempt, AttemptStatus, ChildRequest
from crossfeed.cluster.router.policy.request_table import RequestTable
from crossfeed.core.errors import ErrorCode, RequestError

_MAX_RETRIES = 5
# Engines give up on a stalled read sooner. This is for a handoff that stalls in any other way.
_STALLED_HANDOFF_SECONDS = 60.0


class Disconnect(Enum):
    CRASH = auto()
    TIMEOUT = auto()  # frozen or cut off
    GRACEFUL = auto()  # nothing is wrong with the group


class Failover(NamedTuple):
    request_id: str
    kind: str  # "replica" or "transfer"
    cause: str


class FailoverHandler:
    def __init__(self, table: RequestTable, poison: PoisonDetector) -> None:
        self._table, self._poison = table, poison
        self._failovers: list[Failover] = []

    def take(self) -> list[Failover]:
        failovers, self._failovers = self._failovers, []
        return failovers

    def on_group_lost(
        self,
        group: GroupEntry,
        kind: Disconnect,
        lost_first: Collection[ReplicaEntry],
        cause: str,
        now: float,
    ) -> None:
        """Fails over the group's requests. One of `lost_first` was lost before the group's other replicas."""
        affected = {r: r.attempt for r in self._table if r.attempt and r.attempt.uses(group)}
        computing = {}
        for request, attempt in affected.items() if kind is not Disconnect.GRACEFUL else ():
            if (replica := attempt.computing_on) and replica.group is group:
                computing[request] = attempt
            else:
                request.retries += 1
        crashed = lost_first if kind is Disconnect.CRASH else ()
        for request in self._poison.on_group_lost(group, crashed, computing, now) if computing else ():
            message = (
                f"not tried again, since {request.lost_groups} groups were lost while running it ({cause})"
            )
            self._table.end(request, request.check_stop() or RequestError(message, ErrorCode.INTERNAL))
        for request in affected:
            if request.outcome is None:
                self.fail_over(request, "replica", cause, now)

    def retry(self, request: ChildRequest, attempt: Attempt, cause: str, now: float) -> None:
        """Fails over an attempt that failed although its groups live."""
        request.retries += 1
        if request.retries >= _MAX_RETRIES:
            return self._table.end(request, RequestError(cause, ErrorCode.UNAVAILABLE))
        if attempt.prefill:
            request.failed_prefill = attempt.prefill.group.spec.name
        self.fail_over(request, "transfer" if attempt.prefill else "replica", cause, now)

    def check_handoff(self, request: ChildRequest, attempt: Attempt, now: float) -> None:
        if attempt.handoff_at is None:
            return
        # While decode has a queue, it may only be waiting for pages.
        timeout = _STALLED_HANDOFF_SECONDS * (5 if attempt.decode and attempt.decode.load.waiting else 1)
        if now - attempt.handoff_at >= timeout:
            self.retry(request, attempt, "the handoff stalled", now)

    def fail_over(self, request: ChildRequest, kind: str, cause: str, now: float) -> None:
        attempt = request.attempt
        if request.cached_tokens is None and attempt and attempt.status is AttemptStatus.SUBMITTED:
            predicted = len(attempt.prefix.tokens) - attempt.pending_tokens  # what it would have found
            request.cached_tokens = min(predicted, len(request.prompt))
        self._table.withdraw(request)
        if not (request.can_restart or request.check_stop()):
            missing = ", ".join(sorted(request.missing_to_resume))
            message = f"{cause}; the request cannot go on elsewhere, since the engine lacks: {missing}"
            return self._table.end(request, RequestError(message, ErrorCode.UNAVAILABLE))
        request.failovers += 1
        self._failovers.append(Failover(request.request_id, kind, cause))
        self._table.enqueue(request, now)
