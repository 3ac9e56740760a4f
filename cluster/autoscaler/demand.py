"""The routers' recent reports, merged."""

from collections import deque
from itertools import chain
from typing import NamedTuple

import numpy as np

from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.core.traffic import Traffic

SILENCE = 5.0  # seconds without a report, after which its sender counts as unheard


class Demand(NamedTuple):
    """The traffic of one window."""

    seconds: float
    arrivals: Floats  # seconds into the window, rising
    prompt_tokens: Floats  # of each arrival
    hit_share: float  # of prompt tokens
    output_tokens: Floats  # of requests that ended
    active: int
    held: int
    held_tokens: int

    @property
    def idle(self) -> bool:
        return not (len(self.arrivals) or self.active or self.held)


class TrafficLog:
    """Its clock stops while no router reports, so that an outage does not read as a quiet spell."""

    def __init__(self) -> None:
        self.heard_at = -np.inf
        self._clock = 0.0
        self._reports: deque[tuple[float, Traffic, Floats]] = deque()
        self._latest: dict[str, tuple[float, Traffic]] = {}
        self._random = np.random.default_rng(0)

    def add(self, now: float, traffic: Traffic, router: str) -> None:
        gap = now - self.heard_at
        self._clock += gap if 0 <= gap < SILENCE else traffic.seconds
        self.heard_at = now
        # A report has no times of arrival, so they are spread over it at random.
        arrivals = self._clock - traffic.seconds * self._random.random(len(traffic.prompt_tokens))
        self._reports.append((self._clock, traffic, arrivals))
        self._latest[router] = now, traffic

    def forget(self, window: float) -> None:
        while self._reports and self._reports[0][0] <= self._clock - window:
            self._reports.popleft()
        self._latest = {
            name: last for name, last in self._latest.items() if last[0] > self.heard_at - SILENCE
        }

    @property
    def held(self) -> int:
        return sum(traffic.held for _, traffic in self._latest.values())

    def latencies(self, seconds: float) -> tuple[Floats, Floats]:
        """Times to first tokens, and between tokens, of the last so many seconds."""
        recent = [traffic for at, traffic, _ in self._reports if at > self._clock - seconds]
        return (
            np.fromiter(chain.from_iterable(t.first_token_seconds for t in recent), float),
            np.fromiter(chain.from_iterable(t.inter_token_seconds for t in recent), float),
        )

    def demand(self) -> Demand:
        """Needs at least one report."""
        ends, reports, times = zip(*self._reports, strict=True)
        start = ends[0] - reports[0].seconds
        arrivals = np.maximum(np.concatenate(times) - start, 0)
        order = arrivals.argsort()
        prompts = np.fromiter(chain.from_iterable(t.prompt_tokens for t in reports), float)
        cached = np.fromiter(chain.from_iterable(t.cached_tokens for t in reports), float)
        latest = [traffic for _, traffic in self._latest.values()]
        return Demand(
            seconds=max(self._clock - start, 1.0),
            arrivals=arrivals[order],
            prompt_tokens=prompts[order],
            hit_share=min(cached.mean() / max(prompts.mean(), 1), 0.99)
            if len(cached) and len(prompts)
            else 0.0,
            output_tokens=np.fromiter(chain.from_iterable(t.output_tokens for t in reports), float),
            active=sum(traffic.active for traffic in latest),
            held=sum(traffic.held for traffic in latest),
            held_tokens=sum(traffic.held_tokens for traffic in latest),
        )
