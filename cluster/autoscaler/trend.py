"""The traffic to plan for. A size that followed one window would shrink in a lull, and then be short for a start."""

import math
from typing import NamedTuple

import numpy as np

from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.cluster.autoscaler.demand import MAX_WINDOWS, Demand, TrafficLog

_BINS = 10  # in a window
_BLOCK_BINS = 5  # that are tested together for a change
_CHANCE = 3.5  # standard errors, beyond which the traffic has changed
_TRIFLE = 0.03  # a change of this share is none, however certain
_MEDIAN_SQUARE = 0.91  # of the difference of two normal draws, in their variance
_MAX_GROWTH = 1.5  # that a trend may foretell, over the last window's rate


class Forecast(NamedTuple):
    demand: Demand  # the requests of a steady spell, with their bursts, but at the rate to plan for
    growth: float  # of that rate over the present one


def forecast(log: TrafficLog, window: float, lead: float) -> Forecast:
    """For now or for `lead` seconds on, whichever is busier. Needs an arrival in the last window."""
    demand, counts = _steady_spell(log, window)
    edges = np.linspace(0, demand.seconds, len(counts) + 1)
    level, slope, doubt = _line(counts)
    # A slope that chance could explain is dropped, and one well beyond that is taken nearly whole.
    slope = slope - (2 * doubt) ** 2 / slope if abs(slope) > 2 * doubt else 0.0
    last = float(counts[-_BINS:].mean())
    present, ahead = (
        min(max(level + slope * bins, last / _MAX_GROWTH), max(last * _MAX_GROWTH, level))
        for bins in (len(counts) / 2, len(counts) / 2 + lead / edges[1])
    )
    planned = max(present, ahead, level / len(counts))
    expected = np.maximum(level + slope * _centred(len(counts)), level / 4)
    stretched = np.append(0, expected.cumsum() / expected.mean()) * edges[1] * level / planned
    arrivals = np.interp(demand.arrivals, edges, stretched)
    return Forecast(
        demand._replace(seconds=float(stretched[-1]), arrivals=arrivals), ahead / present if present else 1.0
    )


def _steady_spell(log: TrafficLog, window: float) -> tuple[Demand, Floats]:
    """The most windows in which the rate kept to a line and the lengths stayed alike, and their arrivals by bin."""
    windows = MAX_WINDOWS
    while True:
        demand = log.demand(windows * window)
        windows = max(min(windows, round(demand.seconds / window)), 1)
        counts = _totals(demand.arrivals, demand.seconds, windows * _BINS)
        blocks = len(counts) // _BLOCK_BINS
        if windows == 1 or (
            _keeps_to_a_line(counts)
            and _stay_alike(demand.prompt_tokens, demand.arrivals, demand.seconds, blocks)
            and _stay_alike(demand.output_tokens, demand.endings, demand.seconds, blocks)
        ):
            return demand, counts
        windows -= 1


def _keeps_to_a_line(counts: Floats) -> bool:
    level, slope, _ = _line(counts)
    expected = (level + slope * _centred(len(counts))).reshape(-1, _BLOCK_BINS).sum(axis=1)
    seen = counts.reshape(-1, _BLOCK_BINS).sum(axis=1)
    # Clumped requests vary more than Poisson's. The median difference of neighbours shows that, but not a step.
    clumping = max(float(np.median(np.diff(counts) ** 2)) / (_MEDIAN_SQUARE * level), 1)
    chance = np.sqrt(clumping * np.maximum(expected, 1))
    return bool((np.abs(seen - expected) <= _CHANCE * chance + _TRIFLE * expected).all())


def _stay_alike(lengths: Floats, times: Floats, seconds: float, blocks: int) -> bool:
    if not len(lengths):
        return True
    counts, mean = _totals(times, seconds, blocks), lengths.mean()
    surplus = _totals(times, seconds, blocks, lengths) - counts * mean
    return bool(
        (np.abs(surplus) <= _CHANCE * lengths.std() * np.sqrt(counts) + _TRIFLE * mean * counts).all()
    )


def _line(counts: Floats) -> tuple[float, float, float]:
    """Its level in the middle, its slope for a bin, and the slope's standard error."""
    bins, level = _centred(len(counts)), float(counts.mean())
    slope = float(bins @ counts / (bins @ bins))
    scatter = max(((counts - level - slope * bins) ** 2).sum() / (len(counts) - 2), level)
    return level, slope, math.sqrt(scatter / (bins @ bins))


def _totals(times: Floats, seconds: float, bins: int, amounts: Floats | None = None) -> Floats:
    places = np.clip((times * (bins / seconds)).astype(int), 0, bins - 1)
    return np.bincount(places, amounts, bins).astype(float)


def _centred(bins: int) -> Floats:
    return np.arange(bins, dtype=float) - (bins - 1) / 2
