"""What a simulation found."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.cluster.autoscaler.resize import Change
from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES
from crossfeed.cluster.deployment import Deployment


class Size(NamedTuple):
    """Ranks from this time on, whether starting, serving or draining."""

    time: float
    prefill: int
    decode: int


@dataclass
class Outcome:
    """Each array has a value for each request, which is NaN for one that failed."""

    deployment: Deployment
    arrivals: Floats
    first_token: Floats
    inter_token: Floats  # the mean of its gaps; NaN too for an answer of one token
    seconds: float = 0.0
    misses: int = 0  # requests that failed, or missed a target
    cached_tokens: int = 0
    sizes: list[Size] = field(default_factory=list)
    decisions: list[tuple[float, Change]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def slo_attainment(self) -> float:
        return 1 - self.misses / len(self.arrivals)

    @property
    def meets_targets(self) -> bool:
        return self.misses <= ALLOWED_MISSES * len(self.arrivals)

    @property
    def failed(self) -> int:
        return int(np.isnan(self.first_token).sum())

    @property
    def gpu_hours(self) -> float:
        ends = [size.time for size in self.sizes[1:]] + [self.seconds]
        spans = zip(self.sizes, ends, strict=True)
        return sum((size.prefill + size.decode) * (end - size.time) for size, end in spans) / 3600

    @property
    def peak_gpus(self) -> int:
        return max(size.prefill + size.decode for size in self.sizes)


def percentile(values: Floats, share: float) -> float | None:
    known = values[~np.isnan(values)]
    return float(np.quantile(known, share)) if len(known) else None
