"""The routers' recent reports, merged."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.core.protocol.heartbeat import TrafficReport

SILENCE = 5.0  # seconds without a report, after which its sender counts as unheard
MAX_WINDOWS = 6  # that are remembered
_ENOUGH_ARRIVALS = 20_000  # windows older than these would add little but time


class Demand(NamedTuple):
    """The traffic of one span of time."""

    seconds: float
    arrivals: Floats  # seconds into the span, rising
    prompt_tokens: Floats  # of each arrival
    hit_share: float  # of prompt tokens
    endings: Floats  # seconds into the span
    output_tokens: Floats  # of each ending
    active: int
    held: int
    held_tokens: int

    @property
    def idle(self) -> bool:
        return not (len(self.arrivals) or self.active or self.held)


class _Series:
    """Values, each with the time of its report."""

    def __init__(self) -> None:
        self.times, self._values = array("d"), array("d")

    def add(self, time: float, values: Sequence[float]) -> None:
        self.times.extend([time] * len(values))
        self._values.extend(values)

    def forget(self, until: float) -> None:
        if old := bisect_right(self.times, until):
            del self.times[:old], self._values[:old]

    def since(self, time: float) -> Floats:
        return np.frombuffer(self._values[bisect_right(self.times, time) :])


class TrafficLog:
    """Its clock stops while no router reports, so that an outage does not read as a quiet spell."""

    def __init__(self) -> None:
        self.heard_at = -np.inf
        self._clock = 0.0
        self._series = [_Series() for _ in range(8)]
        self._starts, self._arrivals, self._prompts, self._cached = self._series[:4]
        self._endings, self._outputs, self._first_tokens, self._inter_tokens = self._series[4:]
        self._latest: dict[str, tuple[float, TrafficReport]] = {}
        self._random = np.random.default_rng(0)

    def add(self, now: float, traffic: TrafficReport, router: str) -> None:
        gap = now - self.heard_at
        clock = self._clock = self._clock + (gap if 0 <= gap < SILENCE else traffic.seconds)
        self.heard_at = now
        self._latest[router] = now, traffic
        self._starts.add(clock, [clock - traffic.seconds])
        # A report has no times of arrival, so they are spread over it at random.
        spread = self._random.random(len(traffic.prompt_tokens))
        self._arrivals.add(clock, (clock - traffic.seconds * spread).tolist())
        self._prompts.add(clock, traffic.prompt_tokens)
        self._cached.add(clock, traffic.cached_tokens)
        self._endings.add(clock, [clock] * len(traffic.output_tokens))
        self._outputs.add(clock, traffic.output_tokens)
        self._first_tokens.add(clock, traffic.first_token_seconds)
        self._inter_tokens.add(clock, traffic.inter_token_seconds)

    def forget(self, window: float) -> None:
        until, times = self._clock - MAX_WINDOWS * window, self._arrivals.times
        if len(times) > _ENOUGH_ARRIVALS:
            until = max(until, min(times[-_ENOUGH_ARRIVALS], self._clock - window))
        for series in self._series:
            series.forget(until)
        self._latest = {
            name: last for name, last in self._latest.items() if last[0] > self.heard_at - SILENCE
        }

    @property
    def held(self) -> int:
        return sum(traffic.held for _, traffic in self._latest.values())

    def latencies(self, seconds: float) -> tuple[Floats, Floats]:
        """Times to first tokens, and between tokens, of the last so many seconds."""
        since = self._clock - seconds
        return self._first_tokens.since(since), self._inter_tokens.since(since)

    def demand(self, seconds: float) -> Demand:
        """Of the last so many seconds, or of as many as are remembered. Needs at least one report."""
        since = self._clock - seconds
        start = float(self._starts.since(since)[0])
        arrivals = np.maximum(self._arrivals.since(since) - start, 0)
        order = arrivals.argsort()
        prompts, cached = self._prompts.since(since), self._cached.since(since)
        hit_share = cached.mean() / max(prompts.mean(), 1) if len(cached) and len(prompts) else 0.0
        latest = [traffic for _, traffic in self._latest.values()]
        return Demand(
            seconds=max(self._clock - start, 1.0),
            arrivals=arrivals[order],
            prompt_tokens=prompts[order],
            hit_share=min(hit_share, 0.99),
            endings=self._endings.since(since) - start,
            output_tokens=self._outputs.since(since),
            active=sum(traffic.active for traffic in latest),
            held=sum(traffic.held for traffic in latest),
            held_tokens=sum(traffic.held_tokens for traffic in latest),
        )
