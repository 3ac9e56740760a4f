"""Gathers the traffic report that a router sends to the autoscaler."""

from collections import deque
from collections.abc import Iterable

from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.core.protocol.heartbeat import TrafficReport

_MAX_SAMPLES = 100_000  # nobody takes them while the controller is away


class TrafficCounter:
    def __init__(self, now: float) -> None:
        self._reset(now)

    def on_arrival(self, request: ChildRequest) -> None:
        self._prompt_tokens.append(len(request.prompt))

    def on_rejection(self) -> None:
        self._rejected += 1

    def on_first_token(self, request: ChildRequest, now: float) -> None:
        self._cached_tokens.append(request.cached_tokens or 0)
        self._first_token_seconds.append(now - request.added_at)

    def on_end(self, request: ChildRequest) -> None:
        if request.first_token_at is None:
            return
        self._output_tokens.append(request.num_generated)
        if request.num_generated > 1:
            seconds = request.last_token_at - request.first_token_at
            self._inter_token_seconds.append(seconds / (request.num_generated - 1))

    def take(self, active: int, queued: Iterable[ChildRequest], now: float) -> TrafficReport:
        queued_lengths = [len(request.prompt) + len(request.output_ids) for request in queued]
        traffic = TrafficReport(
            seconds=now - self._since,
            prompt_tokens=list(self._prompt_tokens),
            cached_tokens=list(self._cached_tokens),
            output_tokens=list(self._output_tokens),
            first_token_seconds=list(self._first_token_seconds),
            inter_token_seconds=list(self._inter_token_seconds),
            rejected=self._rejected,
            active=active,
            held=len(queued_lengths),
            held_tokens=sum(queued_lengths),
        )
        self._reset(now)
        return traffic

    def _reset(self, now: float) -> None:
        self._since = now
        self._rejected = 0
        self._prompt_tokens: deque[int] = deque(maxlen=_MAX_SAMPLES)
        self._cached_tokens: deque[int] = deque(maxlen=_MAX_SAMPLES)
        self._output_tokens: deque[int] = deque(maxlen=_MAX_SAMPLES)
        self._first_token_seconds: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self._inter_token_seconds: deque[float] = deque(maxlen=_MAX_SAMPLES)
