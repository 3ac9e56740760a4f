"""A router's unfinished requests: taking them in, holding them, and ending each exactly once."""

from collections.abc import Set
from itertools import count

from crossfeed.cluster.router.policy.attempts import Attempts
from crossfeed.cluster.router.policy.flight import Flight
from crossfeed.cluster.router.policy.order import ChildRequest
from crossfeed.cluster.router.policy.queue import Queue
from crossfeed.cluster.router.policy.tally import TrafficCounter
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.events import FinishReason
from crossfeed.core.protocol.roles import Capability

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 30.0


class Roster:
    def __init__(self, attempts: Attempts, now: float) -> None:
        self._attempts = attempts
        self._numbers = count()
        self.flights: dict[Flight, None] = {}
        self.changed: dict[Flight, None] = {}  # those with new tokens or an ending, until taken
        self.queue = Queue()
        self.tally = TrafficCounter(now)

    def add(self, order: ChildRequest, capabilities: Set[Capability], now: float) -> Flight:
        """Holds a new flight, or raises RequestError."""
        needs = order.needs_to_start | (order.needs_to_resume if order.answer else set())
        if lacks := ", ".join(sorted(needs - capabilities)):
            message = f"this request needs what the model's engine lacks: {lacks}"
            raise RequestError(message, ErrorCode.FAILED_PRECONDITION)
        flight = Flight(order, next(self._numbers), order.needs_to_resume - capabilities, now)
        self.flights[flight] = None
        self.tally.arrived(flight)
        if not self.expire(flight, now):
            self.hold(flight, now)
        return flight

    def hold(self, flight: Flight, now: float) -> None:
        if reason := flight.complete:
            self.end(flight, reason)
        else:
            self.queue.add(flight, now)

    def expire(self, flight: Flight, now: float) -> bool:
        """Whether its deadline has ended it."""
        if late := flight.order.deadline is not None and now >= flight.order.deadline:
            self.end(flight, RequestError("the request's deadline passed", ErrorCode.DEADLINE_EXCEEDED))
        return late

    def refuse(self, flight: Flight, cause: str, now: float) -> None:
        retry_seconds = min(max(self.queue.longest_wait(now), _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
        self.tally.rejected()
        self.end(flight, RequestError(f"overloaded: {cause}", ErrorCode.RESOURCE_EXHAUSTED, retry_seconds))

    def end(self, flight: Flight, ending: FinishReason | RequestError) -> None:
        self._attempts.withdraw(flight)
        self.queue.remove(flight)
        del self.flights[flight]
        flight.ending = ending
        self.changed[flight] = None
        self.tally.ended(flight)
