"""A study's results as text, and as one HTML file."""

from collections.abc import Iterator
from typing import get_args

import numpy as np

from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.cluster.charts import Series, chart, page, paragraph, table
from crossfeed.cluster.simulator.hardware import Basis, CostSource
from crossfeed.cluster.simulator.search import flags
from crossfeed.cluster.simulator.simulation import Outcome, percentile
from crossfeed.cluster.simulator.study import Study
from crossfeed.core.errors import format_seconds

_HEADING = (
    "",
    "Within targets",
    "GPU-hours",
    "Peak GPUs",
    "TTFT p50",
    "TTFT p95",
    "ITL p50",
    "ITL p95",
    "Failed",
)
_MAX_DECISIONS = 200


def as_text(study: Study) -> str:
    rows = [_HEADING, *(_row(name, outcome) for name, outcome in _runs(study).items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join(
        [*_setting(study), "", *lines, "", *describe_sources(study.sources), *_findings(study)]
    ).rstrip()


def as_html(study: Study) -> str:
    runs, own = _runs(study), study.outcome
    unit, seconds = (
        ("hours", 3600) if own.seconds > 7200 else ("minutes", 60) if own.seconds > 180 else ("seconds", 1)
    )
    edges = np.linspace(0, max(own.arrivals[-1], 1), min(max(len(own.arrivals) // 40, 2), 100) + 1)
    spans = np.searchsorted(own.arrivals, edges[1:-1])
    times = ((edges[:-1] + edges[1:]) / 2 / seconds).tolist()

    def tail(name: str, values: Floats, scale: float) -> Series:
        tails = [percentile(part, 0.95) for part in np.split(values, spans)]
        return Series(name, [(x, y * scale) for x, y in zip(times, tails, strict=True) if y is not None])

    def ranks(name: str, outcome: Outcome, prefill: bool = True, decode: bool = True) -> Series:
        sizes = [*outcome.sizes, outcome.sizes[-1]._replace(time=outcome.seconds)]
        return Series(
            name, [(s.time / seconds, s.prefill * prefill + s.decode * decode) for s in sizes], "steps"
        )

    rates = [len(part) / edges[1] for part in np.split(own.arrivals, spans)]
    gpus = [ranks(name, outcome) for name, outcome in runs.items()]
    if len(runs) == 1:
        gpus = [ranks("all", own), ranks("prefill", own, decode=False), ranks("decode", own, prefill=False)]
    targets = own.deployment.autoscaling.targets
    ttft = [tail(name, outcome.first_token, 1) for name, outcome in runs.items()]
    itl = [tail(name, outcome.inter_token, 1000) for name, outcome in runs.items()]
    decisions = [
        paragraph(
            f"{time / seconds:,.1f} {unit}: {action}, to {groups} in {role}. {reason[0].upper()}{reason[1:]}."
        )
        for time, (action, role, groups, reason) in own.decisions[:_MAX_DECISIONS]
    ]
    if (more := len(own.decisions) - _MAX_DECISIONS) > 0:
        decisions.append(paragraph(f"The JSON has {more:,} more decisions."))
    return page(
        f"Simulation of {own.deployment.model}",
        *map(paragraph, _setting(study)),
        table(_HEADING, (_row(name, outcome) for name, outcome in runs.items())),
        *map(paragraph, _findings(study)),
        chart(
            "Arrivals",
            [Series("", list(zip(times, rates, strict=True)))],
            x_label=unit,
            y_label="requests a second",
        ),
        chart("GPUs", gpus, x_label=unit, y_label="starting, serving or draining"),
        chart("Time to first token, p95", ttft, x_label=unit, y_label="s", target=targets.ttft_p95),
        chart(
            "Time between tokens, p95",
            itl,
            x_label=unit,
            y_label="ms",
            target=targets.itl_p95 and targets.itl_p95 * 1000,
        ),
        sources_table(study.sources),
        *decisions,
    )


def describe_sources(sources: list[CostSource]) -> list[str]:
    """A line for each basis. Ignored settings are among the warnings."""
    parts = {basis: [source.part for source in sources if source.basis == basis] for basis in get_args(Basis)}
    return [
        f"{basis.capitalize()}: {'; '.join(dict.fromkeys(names))}."
        for basis, names in parts.items()
        if names and basis != "ignored"
    ]


def sources_table(sources: list[CostSource]) -> str:
    return table(("Cost", "Basis", "Detail"), sources, text_columns=3)


def _runs(study: Study) -> dict[str, Outcome]:
    policies = study.policies or {study.outcome.deployment.autoscaling.policy: study.outcome}
    runs = {f"{name} policy": outcome for name, outcome in policies.items()}
    if found := study.cheapest:
        cheapest = {"cheapest colocated": found.colocated, "cheapest split": found.split}
        runs |= {name: outcome for name, outcome in cheapest.items() if outcome}
    return runs


def _row(name: str, outcome: Outcome) -> tuple[str, ...]:
    latencies = [
        percentile(v, fraction)
        for v in (outcome.first_token, outcome.inter_token)
        for fraction in (0.5, 0.95)
    ]
    return (
        name,
        f"{outcome.slo_attainment:.1%}",
        f"{outcome.gpu_hours:,.2f}",
        f"{outcome.peak_gpus:,}",
        *("-" if latency is None else format_seconds(latency) for latency in latencies),
        f"{outcome.failed:,}",
    )


def _setting(study: Study) -> Iterator[str]:
    outcome = study.outcome
    targets = [
        f"{key} {format_seconds(value)}" for key, value in outcome.deployment.autoscaling.targets if value
    ]
    yield (
        f"{len(outcome.arrivals):,} requests over {format_seconds(outcome.arrivals[-1])}, "
        f"on {flags(outcome.deployment)} at first. Targets: {', '.join(targets) or 'none'}."
    )
    yield f"Step costs are {study.hardware.description}. A group starts in {format_seconds(study.start_seconds)}."


def _findings(study: Study) -> Iterator[str]:
    if found := study.cheapest:
        yield found.verdict
        if found.best:
            yield f"The cheapest fixed layout is {flags(found.best.deployment)}"
    yield from (f"Note: {caveat}." for caveat in study.warnings)
    yield from (f"Warning ({name}): {text}." for name, run in _runs(study).items() for text in run.warnings)
