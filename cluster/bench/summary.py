"""A benchmark's metrics: throughput, goodput, and percentiles of TTFT, ITL and TPOT."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crossfeed.cluster.bench.run import BenchTiming


@dataclass(frozen=True)
class LatencyTargets:
    ttft: float
    itl: float

    def met_by(self, timing: BenchTiming) -> bool:
        if timing.error is not None or timing.ttft is None:
            return False
        return timing.ttft <= self.ttft and (time_per_token(timing) or 0) <= self.itl


@dataclass(frozen=True)
class Percentiles:
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True)
class BenchSummary:
    """Rates and times of the requests that succeeded. A metric with no samples is None."""

    seconds: float
    succeeded: int
    failed: int
    errors: dict[str, int]
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    cached_share: float
    goodput: float  # requests a second that met both targets
    good_share: float  # of all requests, those that failed too
    ttft: Percentiles | None
    itl: Percentiles | None
    time_per_token: Percentiles | None
    latency: Percentiles | None


def time_per_token(timing: BenchTiming) -> float | None:
    """Time per output token (TPOT). Unlike ITL, it does not depend on how many tokens a message has."""
    if timing.ttft is None or timing.output_tokens < 2:
        return None
    return (timing.latency - timing.ttft) / (timing.output_tokens - 1)


def summarize(timings: Sequence[BenchTiming], targets: LatencyTargets) -> BenchSummary:
    done = [timing for timing in timings if timing.error is None]
    seconds = max(timing.sent + timing.latency for timing in timings)
    prompt_tokens = sum(timing.prompt_tokens for timing in done)
    good = sum(map(targets.met_by, timings))
    return BenchSummary(
        seconds=seconds,
        succeeded=len(done),
        failed=len(timings) - len(done),
        errors=dict(Counter(timing.error for timing in timings if timing.error is not None).most_common()),
        requests_per_second=len(done) / seconds,
        prompt_tokens_per_second=prompt_tokens / seconds,
        output_tokens_per_second=sum(timing.output_tokens for timing in done) / seconds,
        cached_share=sum(timing.cached_tokens for timing in done) / max(prompt_tokens, 1),
        goodput=good / seconds,
        good_share=good / len(timings),
        ttft=_percentiles([timing.ttft for timing in done]),
        itl=_percentiles([gap for timing in done for gap in timing.itl]),
        time_per_token=_percentiles([time_per_token(timing) for timing in done]),
        latency=_percentiles([timing.latency for timing in done]),
    )


def _percentiles(values: Sequence[float | None]) -> Percentiles | None:
    known = np.array([value for value in values if value is not None])
    if not known.size:
        return None
    return Percentiles(float(known.mean()), *np.percentile(known, [50, 90, 95, 99, 100]).tolist())
