"""What becomes of a request whose attempt fails: nearly always another, from the tokens so far."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from crossfeed.cluster.router.policy.attempts import Attempts
from crossfeed.cluster.router.policy.flight import Attempt, Flight
from crossfeed.cluster.router.policy.poison_requests import Hesitation, blame
from crossfeed.cluster.router.policy.replica_registry import GroupEntry, ReplicaEntry
from crossfeed.cluster.router.policy.roster import Roster
from crossfeed.core.errors import ErrorCode, RequestError

_MAX_SETBACKS = 5
# Engines give up on a stalled read sooner. This is for a handoff that stalls in any other way.
_STALLED_HANDOFF_SECONDS = 60.0


class Disconnect(Enum):
    CRASH = auto()
    SILENCE = auto()  # frozen or cut off
    PARTING = auto()  # nothing is wrong with the group


class Failover(NamedTuple):
    request_id: str
    kind: str  # "replica" or "transfer"
    cause: str


class Recovery:
    def __init__(self, roster: Roster, attempts: Attempts, hesitation: Hesitation) -> None:
        self._roster, self._attempts, self._hesitation = roster, attempts, hesitation
        self.failovers: list[Failover] = []  # until taken

    def evacuate(
        self, group: GroupEntry, loss: Disconnect, first: Collection[ReplicaEntry], cause: str, now: float
    ) -> None:
        """One of `first` was lost before the group's other replicas."""
        there, computed, its_fault = [], {}, loss is not Disconnect.PARTING
        for flight in self._attempts.flights.values():
            if flight.attempt and flight.attempt.is_on(group):
                there.append(flight)
                if (leg := flight.attempt.computing) and leg.replica.group is group:
                    computed[flight] = leg
                elif its_fault:
                    flight.setbacks += 1
        if its_fault and computed:
            self._hesitation.note_loss(group)
        crashed = first if loss is Disconnect.CRASH else ()
        for flight in blame(group, crashed, computed, now) if its_fault else ():
            message = f"not tried again, since {flight.losses} groups were lost while running it ({cause})"
            self._roster.end(flight, flight.complete or RequestError(message, ErrorCode.INTERNAL))
        for flight in there:
            if flight.ending is None:
                self.fail_over(flight, "replica", cause, now)

    def set_back(self, flight: Flight, attempt: Attempt, cause: str, now: float) -> None:
        """The attempt failed, though its groups live."""
        flight.setbacks += 1
        if flight.setbacks >= _MAX_SETBACKS:
            return self._roster.end(flight, RequestError(cause, ErrorCode.UNAVAILABLE))
        if attempt.prefill:
            flight.failed_source = attempt.prefill.replica.group.spec.name
        self.fail_over(flight, "transfer" if attempt.prefill else "replica", cause, now)

    def check_handoff(self, flight: Flight, attempt: Attempt, now: float) -> None:
        if attempt.handed_over_at is None:
            return
        # While decode has a queue, it may only be waiting for pages.
        patience = 5 if attempt.decode and attempt.decode.replica.load.waiting else 1
        if now - attempt.handed_over_at >= patience * _STALLED_HANDOFF_SECONDS:
            self.set_back(flight, attempt, "the handoff stalled", now)

    def fail_over(self, flight: Flight, kind: str, cause: str, now: float) -> None:
        if flight.cached_tokens is None and flight.attempt:  # what it would have found, undisturbed
            flight.cached_tokens = min(flight.attempt.expected_cached, len(flight.order.prompt))
        self._attempts.withdraw(flight)
        if not (flight.can_restart or flight.complete):
            lacks = ", ".join(sorted(flight.lacks))
            message = f"{cause}; the answer cannot go on elsewhere, since the engine lacks: {lacks}"
            return self._roster.end(flight, RequestError(message, ErrorCode.UNAVAILABLE))
        flight.failovers += 1
        self.failovers.append(Failover(flight.order.request_id, kind, cause))
        self._roster.hold(flight, now)
