"""Gathers the Traffic that a router reports."""

from collections import deque
from collections.abc import Iterable

from crossfeed.cluster.router.policy.flight import Flight
from crossfeed.core.protocol.heartbeat import TrafficReport

_MAX_SAMPLES = 100_000  # nobody takes them while the controller is away


class TrafficCounter:
    def __init__(self, now: float) -> None:
        self._begin(now)

    def arrived(self, flight: Flight) -> None:
        self._prompt_tokens.append(len(flight.order.prompt))

    def rejected(self) -> None:
        self._rejected += 1

    def began(self, flight: Flight, now: float) -> None:
        self._cached_tokens.append(flight.cached_tokens or 0)
        self._first_token_seconds.append(now - flight.opened_at)

    def ended(self, flight: Flight) -> None:
        if flight.first_token_at is None:
            return
        self._output_tokens.append(flight.generated)
        if flight.generated > 1:
            seconds = flight.last_token_at - flight.first_token_at
            self._inter_token_seconds.append(seconds / (flight.generated - 1))

    def take(self, active: int, held: Iterable[Flight], now: float) -> TrafficReport:
        held_lengths = [len(flight.order.prompt) + len(flight.answer) for flight in held]
        traffic = TrafficReport(
            seconds=now - self._since,
            prompt_tokens=list(self._prompt_tokens),
            cached_tokens=list(self._cached_tokens),
            output_tokens=list(self._output_tokens),
            first_token_seconds=list(self._first_token_seconds),
            inter_token_seconds=list(self._inter_token_seconds),
            rejected=self._rejected,
            active=active,
            held=len(held_lengths),
            held_tokens=sum(held_lengths),
        )
        self._begin(now)
        return traffic

    def _begin(self, now: float) -> None:
        self._since = now
        self._rejected = 0
        self._prompt_tokens: deque[int] = deque(maxlen=_MAX_SAMPLES)
        self._cached_tokens: deque[int] = deque(maxlen=_MAX_SAMPLES)
        self._output_tokens: deque[int] = deque(maxlen=_MAX_SAMPLES)
        self._first_token_seconds: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self._inter_token_seconds: deque[float] = deque(maxlen=_MAX_SAMPLES)
