"""Demand: the routers' recent traffic, and its forecast by a trend over the last stationary windows."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.core.protocol.heartbeat import TrafficReport

STALE_SECONDS = 5.0  # without a report, after which a router's or a group's metrics are stale
_MAX_WINDOWS = 12  # of history. Prompt lengths have a heavy tail, so a shorter span's mean is mostly noise
_ENOUGH_ARRIVALS = 20_000  # windows older than these would add little but CPU time
_BINS = 10  # in a window
_BLOCK_BINS = 5  # that are tested together for a change
_Z_THRESHOLD = 3.5  # standard errors, beyond which the traffic has changed
_SLOPE_Z_THRESHOLD = 2.0  # lower, since to overlook a rise costs misses
_TOLERANCE = 0.03  # a smaller relative change is ignored, however significant
_MEDIAN_SQUARE = 0.91  # of the difference of two normal draws, in units of their variance
_MAX_GROWTH = 1.5  # that a trend may predict, over the last window's rate


class Demand(NamedTuple):
    """The traffic of one span of time."""

    seconds: float
    arrivals: Floats  # seconds into the span, rising
    prompt_tokens: Floats  # of each arrival
    cache_hit_rate: float  # of prompt tokens
    endings: Floats  # seconds into the span
    output_tokens: Floats  # of each ending
    active: int
    held: int
    held_tokens: int


class _TimeSeries:
    """A time series: values, each with the time of its report."""

    def __init__(self) -> None:
        self.times, self._values = array("d"), array("d")

    def add(self, time: float, values: Sequence[float]) -> None:
        self.times.extend([time] * len(values))
        self._values.extend(values)

    def extend(self, times: Floats, values: Floats) -> None:
        self.times.extend(times.tolist())
        self._values.extend(values.tolist())

    def trim(self, until: float) -> None:
        if old := bisect_right(self.times, until):
            del self.times[:old], self._values[:old]

    def since(self, time: float) -> Floats:
        return np.frombuffer(self._values[bisect_right(self.times, time) :])


class TrafficLog:
    """Merges the routers' reports. Its clock stops while none reports, so that an outage does not look like no load."""

    def __init__(self) -> None:
        self.reported_at = -np.inf
        self._clock = 0.0
        self._series = [_TimeSeries() for _ in range(8)]
        self._starts, self._arrivals, self._prompts, self._cached = self._series[:4]
        self._endings, self._outputs, self._first_tokens, self._inter_tokens = self._series[4:]
        self._latest: dict[str, tuple[float, TrafficReport]] = {}
        self._random = np.random.default_rng(0)

    def add(self, now: float, traffic: TrafficReport, router: str) -> None:
        gap = now - self.reported_at
        clock = self._clock = self._clock + (gap if 0 <= gap < STALE_SECONDS else traffic.seconds)
        self.reported_at = now
        self._latest[router] = now, traffic
        self._starts.add(clock, [clock - traffic.seconds])
        # A report has no times of arrival, so they are spread over it at random.
        offsets = self._random.random(len(traffic.prompt_tokens))
        self._arrivals.add(clock, (clock - traffic.seconds * offsets).tolist())
        self._prompts.add(clock, traffic.prompt_tokens)
        self._cached.add(clock, traffic.cached_tokens)
        self._endings.add(clock, [clock] * len(traffic.output_tokens))
        self._outputs.add(clock, traffic.output_tokens)
        self._first_tokens.add(clock, traffic.first_token_seconds)
        self._inter_tokens.add(clock, traffic.inter_token_seconds)

    def add_idle(self, seconds: int, window: float) -> None:
        """Equals an empty report each second, less those that `trim` would drop."""
        self._clock += seconds
        self.reported_at += seconds
        ends = self._clock - np.arange(min(seconds, _MAX_WINDOWS * window))[::-1]
        self._starts.extend(ends, ends - 1)

    def trim(self, window: float) -> None:
        until, times = self._clock - _MAX_WINDOWS * window, self._arrivals.times
        if len(times) > _ENOUGH_ARRIVALS:
            until = max(until, min(times[-_ENOUGH_ARRIVALS], self._clock - window))
        for series in self._series:
            series.trim(until)
        self._latest = {
            name: last for name, last in self._latest.items() if last[0] > self.reported_at - STALE_SECONDS
        }

    @property
    def held(self) -> int:
        return sum(traffic.held for _, traffic in self._latest.values())

    def latencies(self, seconds: float) -> tuple[Floats, Floats]:
        """Returns the TTFTs and ITLs of the last `seconds`."""
        since = self._clock - seconds
        return self._first_tokens.since(since), self._inter_tokens.since(since)

    def demand(self, seconds: float) -> Demand:
        """Returns the traffic of the last `seconds`, or of as many as are kept. Needs at least one report."""
        since = self._clock - seconds
        start = float(self._starts.since(since)[0])
        arrivals = np.maximum(self._arrivals.since(since) - start, 0)
        by_time = arrivals.argsort()
        prompts, cached = self._prompts.since(since), self._cached.since(since)
        cache_hit_rate = cached.mean() / max(prompts.mean(), 1) if len(cached) and len(prompts) else 0.0
        latest = [traffic for _, traffic in self._latest.values()]
        return Demand(
            seconds=max(self._clock - start, 1.0),
            arrivals=arrivals[by_time],
            prompt_tokens=prompts[by_time],
            cache_hit_rate=min(cache_hit_rate, 0.99),
            endings=self._endings.since(since) - start,
            output_tokens=self._outputs.since(since),
            active=sum(traffic.active for traffic in latest),
            held=sum(traffic.held for traffic in latest),
            held_tokens=sum(traffic.held_tokens for traffic in latest),
        )


class DemandForecast(NamedTuple):
    demand: Demand  # the requests of a stationary span, with their bursts, rescaled to the rate to plan for
    growth: float  # of that rate over the present one


def forecast(log: TrafficLog, window: float, lead: float) -> DemandForecast:
    """Forecasts the demand now or `lead` seconds ahead, whichever is higher. Needs an arrival in the last window."""
    demand, counts = _stationary_span(log, window)
    edges = np.linspace(0, demand.seconds, len(counts) + 1)
    trend, level, last = _significant_trend(counts), float(counts.mean()), float(counts[-_BINS:].mean())
    present, ahead = (
        min(max(float(trend(at)), last / _MAX_GROWTH), max(last * _MAX_GROWTH, level))
        for at in (1, 1 + 2 * lead / demand.seconds)
    )
    planned = max(present, ahead, level / len(counts))
    expected = np.maximum(trend(_centres(len(counts))), level / 4)
    stretched = np.append(0, expected.cumsum() / expected.mean()) * edges[1] * level / planned
    arrivals = np.interp(demand.arrivals, edges, stretched)
    growth = ahead / present if present else 1.0
    return DemandForecast(demand._replace(seconds=float(stretched[-1]), arrivals=arrivals), growth)


def _stationary_span(log: TrafficLog, window: float) -> tuple[Demand, Floats]:
    """Returns the longest span with a linear rate and stable lengths, and its arrivals by bin."""
    windows = _MAX_WINDOWS
    while True:
        demand = log.demand(windows * window)
        windows = max(min(windows, round(demand.seconds / window)), 1)
        counts = _histogram(demand.arrivals, demand.seconds, windows * _BINS)
        blocks = len(counts) // _BLOCK_BINS
        if windows == 1 or (
            _is_linear(counts)
            and _is_stable(demand.prompt_tokens, demand.arrivals, demand.seconds, blocks)
            and _is_stable(demand.output_tokens, demand.endings, demand.seconds, blocks)
        ):
            return demand, counts
        windows = windows * 2 // 3


def _is_linear(counts: Floats) -> bool:
    level, centres = counts.mean(), _centres(len(counts))
    slope = centres @ counts / (centres @ centres)
    expected = (level + slope * centres).reshape(-1, _BLOCK_BINS).sum(axis=1)
    seen = counts.reshape(-1, _BLOCK_BINS).sum(axis=1)
    # Bursty arrivals are overdispersed. The median difference of neighbours shows that, but not a step change.
    dispersion = max(float(np.median(np.diff(counts) ** 2)) / (_MEDIAN_SQUARE * level), 1)
    std = np.sqrt(dispersion * np.maximum(expected, 1))
    return bool((np.abs(seen - expected) <= _Z_THRESHOLD * std + _TOLERANCE * expected).all())


def _is_stable(lengths: Floats, times: Floats, seconds: float, blocks: int) -> bool:
    if not len(lengths):
        return True
    counts, mean = _histogram(times, seconds, blocks), lengths.mean()
    residual = _histogram(times, seconds, blocks, lengths) - counts * mean
    return bool(
        (
            np.abs(residual) <= _Z_THRESHOLD * lengths.std() * np.sqrt(counts) + _TOLERANCE * mean * counts
        ).all()
    )


def _significant_trend(counts: Floats) -> legendre.Legendre:
    """Fits a level, a slope and a curvature. Without the last, the trend would go on rising after a peak."""
    terms = legendre.legvander(_centres(len(counts)), 2)[:, 1:]
    level, squares = counts.mean(), (terms**2).sum(axis=0)
    fitted = (counts - level) @ terms / squares  # the terms are orthogonal
    variance = max(((counts - level - terms @ fitted) ** 2).sum() / (len(counts) - 3), level)
    fitted[1] = min(fitted[1], 0)  # an upward curvature would turn a burst into a steep forecast
    # Shrinkage: a term within its threshold is dropped, and a much larger one is kept nearly whole.
    noise = np.square([_SLOPE_Z_THRESHOLD, _Z_THRESHOLD]) * variance / squares
    return legendre.Legendre([level, *(fitted * (1 - noise / np.maximum(fitted**2, noise)))])


def _histogram(times: Floats, seconds: float, bins: int, amounts: Floats | None = None) -> Floats:
    indices = np.clip((times * (bins / seconds)).astype(int), 0, bins - 1)
    return np.bincount(indices, amounts, bins).astype(float)


def _centres(bins: int) -> Floats:
    """The bins' centres, on a span from -1 to 1."""
    return np.linspace(1 / bins - 1, 1 - 1 / bins, bins, dtype=np.float64)
