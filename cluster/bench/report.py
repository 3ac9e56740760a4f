"""A benchmark's results (throughput, goodput, TTFT, ITL and TPOT), and their report as text, JSON and HTML."""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from crossfeed.cluster import charts
from crossfeed.cluster.bench.run import BenchTiming

_VERSION = 1
_METRICS = {
    "ttft": "time to first token (TTFT)",
    "itl": "between messages (ITL)",
    "time_per_token": "time per token (TPOT)",
    "latency": "whole request",
}
_MAX_ERRORS = 5
_LATE_SECONDS = 0.1
_CHART_STEPS = 60
_SINCE_START = "seconds since the start"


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


_HEADING = ["ms", *(field.name for field in dataclasses.fields(Percentiles))]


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


class BenchReport:
    def __init__(self, settings: dict[str, Any], targets: LatencyTargets, timings: list[BenchTiming]) -> None:
        self._settings = settings
        self._targets = targets
        self._timings = sorted(timings, key=lambda timing: timing.index)
        self.summary = summarize(timings, targets)

    def as_json(self) -> str:
        parts = {"settings": self._settings, "targets": self._targets, "summary": self.summary}
        return json.dumps(
            {"version": _VERSION, **parts, "requests": self._timings}, default=dataclasses.asdict
        )

    def as_text(self) -> str:
        rows = (
            f"{name:<28}" + "".join(f"{cell:>10}" for cell in cells)
            for name, *cells in [_HEADING, *self._rows()]
        )
        return "\n".join([*self._summary_lines(), "", *rows])

    def as_html(self) -> str:
        settings = (
            f"{name.replace('_', ' ')}: {value}"
            for name, value in self._settings.items()
            if value is not None
        )
        return charts.page(
            f"crossfeed bench: {self._settings['model']}",
            *map(charts.paragraph, self._summary_lines()),
            charts.table(_HEADING, self._rows()),
            self._by_request("TTFT", lambda timing: timing.ttft, self._targets.ttft),
            self._by_request("TPOT", time_per_token, self._targets.itl),
            self._throughput(),
            self._open_requests(),
            charts.paragraph(" · ".join(settings)),
        )

    def _summary_lines(self) -> Iterator[str]:
        summary, targets = self.summary, self._targets
        yield f"{summary.succeeded:,} requests succeeded and {summary.failed:,} failed, in {summary.seconds:,.1f} s."
        for error, count in itertools.islice(summary.errors.items(), _MAX_ERRORS):
            yield f"  {count:,} x {error}"
        yield (
            f"Per second: {summary.requests_per_second:,.2f} requests, {summary.output_tokens_per_second:,.1f} output "
            f"tokens, {summary.prompt_tokens_per_second:,.1f} prompt tokens ({summary.cached_share:.0%} cached)."
        )
        yield (
            f"Goodput: {summary.goodput:,.2f} requests a second. {summary.good_share:.1%} had a TTFT within "
            f"{targets.ttft * 1000:g} ms and a TPOT within {targets.itl * 1000:g} ms."
        )
        lateness = max(timing.sent - timing.due for timing in self._timings)
        if self._timings[-1].due and lateness > _LATE_SECONDS:
            yield f"Requests went up to {lateness:.2f} s late, held by --concurrency or a busy client. Times omit that."

    def _rows(self) -> Iterator[list[str]]:
        for name, title in _METRICS.items():
            if percentiles := getattr(self.summary, name):
                yield [title, *(f"{seconds * 1000:,.1f}" for seconds in dataclasses.astuple(percentiles))]

    def _by_request(self, title: str, seconds: Callable[[BenchTiming], float | None], target: float) -> str:
        points = [(each.sent, 1000 * value) for each in self._timings if (value := seconds(each)) is not None]
        series = [charts.Series(title, points, "dots")]
        return charts.chart(
            title, series, x_label=f"sent, {_SINCE_START}", y_label="ms", target=1000 * target
        )

    def _throughput(self) -> str:
        """Charts output throughput, taking a request's tokens to be spread evenly over its messages."""
        edges, tokens = np.linspace(0, self.summary.seconds, _CHART_STEPS + 1), np.zeros(_CHART_STEPS)
        for timing in self._timings:
            if timing.ttft is not None:
                arrivals = np.cumsum([timing.sent + timing.ttft, *timing.itl])
                tokens += np.histogram(arrivals, edges)[0] * timing.output_tokens / len(arrivals)
        rates = (tokens / edges[1]).tolist()
        series = [
            charts.Series("output", list(zip(edges.tolist(), [*rates, rates[-1]], strict=True)), "steps")
        ]
        return charts.chart("Output", series, x_label=_SINCE_START, y_label="tokens a second")

    def _open_requests(self) -> str:
        times = np.linspace(0, self.summary.seconds, 4 * _CHART_STEPS)
        sent = np.sort([timing.sent for timing in self._timings])
        ended = np.sort([timing.sent + timing.latency for timing in self._timings])
        counts = sent.searchsorted(times) - ended.searchsorted(times)
        series = [charts.Series("open", list(zip(times.tolist(), counts.tolist(), strict=True)), "steps")]
        return charts.chart("Open requests", series, x_label=_SINCE_START, y_label="requests")
