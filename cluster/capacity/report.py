"""A capacity plan as text, JSON and HTML. The JSON's keys are public."""

import math
from typing import Any

import numpy as np

from crossfeed.cluster.capacity.planner import CapacityPlan, Trial
from crossfeed.cluster.capacity.queueing import TrafficSummary
from crossfeed.cluster.charts import Series, bars, chart, code, page, paragraph, subheading, table
from crossfeed.cluster.simulator.hardware import CostSource, describe
from crossfeed.cluster.simulator.report import describe_sources, sources_table
from crossfeed.cluster.simulator.study import cost_sources
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.errors import format_seconds
from crossfeed.core.protocol.roles import Role

_HEADING = "Layout", "Result", "GPUs", "TTFT p95", "ITL p95", "Tokens/s a GPU", "Peak KV use"
_CHART_RANGE = 4  # of the target; slower layouts are drawn at that height
_KV_POINTS = 200


def describe_traffic(trace: Trace) -> str:
    prompt, output = np.mean([request[1:3] for request in trace.requests], axis=0)
    count, seconds = len(trace.requests), max(trace.requests[-1].time, 1)
    return (
        f"{count:,} requests over {format_seconds(seconds)}, {count / seconds:.3g} a second, "
        f"with means of {prompt:,.0f} tokens in and {output:,.0f} out"
    )


def summary(plan: CapacityPlan) -> str:
    if plan.problem:
        return plan.problem
    fleet, outcome = plan.result
    ttft, itl = map(format_seconds, plan.result.latencies)
    text = (
        f"{fleet.gpus} x {fleet.hardware.gpu.name}: {fleet}. Simulated with autoscaling, {outcome.slo_attainment:.1%} "
        f"of requests meet the targets, with a p95 TTFT of {ttft} and ITL of {itl}."
    ) + f" The policy grew to {outcome.peak_gpus} GPUs." * (outcome.peak_gpus > fleet.gpus)
    return f"{text} {outcome.warnings[0]}." if outcome.refused else text


def notes(plan: CapacityPlan) -> list[str]:
    return [f"Note: {source}." for source in _sources(plan) if source.basis == "ignored"]


def as_text(plan: CapacityPlan) -> str:
    rows = [_HEADING[2:] + _HEADING[:2]] + [row[2:] + row[:2] for row in _rows(plan)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row[:-2], widths)) + f"  {row[-2]}: {row[-1]}" for row in rows]
    ending = [] if plan.problem else ["", summary(plan)]
    return "\n".join([_span(plan), "", *lines, "", *describe_sources(_sources(plan)), *notes(plan), *ending])


def as_json(plan: CapacityPlan, values: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "version": 1,
        "meets_targets": plan.problem is None,
        "summary": summary(plan),
        "values": values,
        "result": _figures(plan.result, plan.trace),
        "first_token": _first_token(plan),
        "prefill_step": _prefill_step(plan),
        "trials": [_figures(trial, plan.span) for trial in plan.trials],
        "unusable": [{"layout": describe(layout), "reason": why} for layout, why in plan.refusals.items()],
        "costs": [source._asdict() for source in _sources(plan)],
    }


def as_html(plan: CapacityPlan, values_text: str | None) -> str:
    fleet, outcome = plan.result
    targets, charts = outcome.deployment.autoscaling.targets, []
    kinds = {
        f"{kind}, {verdict}": [
            trial
            for trial in plan.trials
            if (bool(trial.fleet.prefill), trial.outcome.meets_targets)
            == (kind == "split", verdict == "meets")
        ]
        for verdict in ("meets", "misses")
        for kind in ("colocated", "split")
    }
    for index, (name, target) in enumerate((("TTFT", targets.ttft_p95), ("ITL", targets.itl_p95))):
        top = _CHART_RANGE * (target or math.inf)
        series = [
            Series(
                kind,
                [(trial.fleet.gpus, 1000 * min(trial.latencies[index], top)) for trial in trials],
                "dots",
            )
            for kind, trials in kinds.items()
            if trials
        ]
        label = "ms" + f", cut off at {_CHART_RANGE} times the target" * any(
            t.latencies[index] > top for t in plan.trials
        )
        charts.append(
            chart(f"{name} p95", series, x_label="GPUs", y_label=label, target=target and 1000 * target)
        )
    stride = len(outcome.kv_use) // _KV_POINTS + 1
    kv_use = [
        Series(
            each.duty,
            [(second / 60, 100 * use[role]) for second, use in list(outcome.kv_use.items())[::stride]],
        )
        for role, each in fleet.roles.items()
    ]
    sizes = [*outcome.sizes, outcome.sizes[-1]._replace(time=outcome.seconds)]
    gpus = [Series("", [(size.time / 60, size.prefill + size.decode) for size in sizes], "steps")]
    waits = {
        f"{who}: {part}": seconds
        for who, parts in _first_token(plan).items()
        for part, seconds in parts.items()
    }
    unusable = [(describe(layout), why) for layout, why in plan.refusals.items()]
    return page(
        f"Plan for {outcome.deployment.model}",
        paragraph(summary(plan)),
        *([code(values_text)] if values_text else []),
        subheading("Layouts tried"),
        paragraph(_span(plan)),
        *charts,
        table(_HEADING, _rows(plan), text_columns=2),
        subheading("The closest layout" if plan.problem else "The planned layout"),
        bars("Where a first token's time goes", {name: 1000 * value for name, value in waits.items()}, "ms"),
        bars(
            "A step with one long prompt",
            {name: 1000 * value for name, value in _prefill_step(plan).items()},
            "ms",
        ),
        chart("KV use", kv_use, x_label="minutes", y_label="% held by requests"),
        chart("GPUs", gpus, x_label="minutes", y_label="starting, serving or draining"),
        subheading("Where the costs come from"),
        sources_table(_sources(plan)),
        *(
            [subheading("Layouts that cannot be used"), table(("Layout", "Reason"), unusable, 2)]
            if unusable
            else []
        ),
    )


def _span(plan: CapacityPlan) -> str:
    targets = plan.result.outcome.deployment.autoscaling.targets
    wanted = " and ".join(f"{key} {format_seconds(value)}" for key, value in targets if value)
    return f"Sized for {wanted} in the busiest span: {describe_traffic(plan.span)}."


def _sources(plan: CapacityPlan) -> list[CostSource]:
    return cost_sources(plan.result.outcome.deployment, plan.result.fleet.hardware)


def _verdict(trial: Trial) -> str:
    outcome = trial.outcome
    if outcome.meets_targets:
        return f"meets, {outcome.slo_attainment:.1%}"
    misses = [
        f"{count / outcome.ended:.0%} {'are refused' if name == 'refused' else f'miss {name}'}"
        for name, count in trial.misses.items()
        if count >= outcome.ended / 200
    ]
    if outcome.is_overloaded and not misses:
        misses.append("the queue keeps growing")
    if full := [each.duty for role, each in trial.fleet.roles.items() if outcome.peak_kv_use(role) > 0.9]:
        misses.append(f"KV is full in {' and '.join(full)}")
    return ", ".join(misses)


def _figures(trial: Trial, trace: Trace) -> dict[str, Any]:
    outcome, (ttft, itl) = trial.outcome, trial.latencies
    served = (
        request for request, ttft in zip(trace.requests, outcome.first_token, strict=False) if ttft >= 0
    )
    tokens = sum(request.prompt_tokens + request.output_tokens for request in served)
    return {
        "layout": str(trial.fleet),
        "gpus": trial.fleet.gpus,
        "meets_targets": outcome.meets_targets,
        "verdict": _verdict(trial),
        "slo_attainment": 1 - outcome.miss_rate,
        "ttft_p95": ttft if ttft < math.inf else None,
        "itl_p95": itl,
        "tokens_per_gpu_second": tokens / max(outcome.gpu_hours * 3600, 1e-9),
        "peak_kv_use": {role.value: outcome.peak_kv_use(role) for role in trial.fleet.roles},
    }


def _rows(plan: CapacityPlan) -> list[tuple[str, ...]]:
    return [
        (
            each["layout"],
            each["verdict"],
            str(each["gpus"]),
            *(format_seconds(each[key]) if each[key] else "-" for key in ("ttft_p95", "itl_p95")),
            f"{each['tokens_per_gpu_second']:,.0f}",
            f"{each['peak_kv_use']['decode']:.0%}",
        )
        for each in (_figures(trial, plan.span) for trial in plan.trials)
    ]


def _first_token(plan: CapacityPlan) -> dict[str, dict[str, float]]:
    """Mean seconds before admission, and from then to the first token."""
    outcome = plan.result.outcome
    served = ~np.isnan(outcome.first_token)
    chosen = {"all": served, "slowest 5%": served & (outcome.first_token >= plan.result.latencies.ttft)}
    return {
        name: {
            "queue": float(outcome.queued[rows].mean()),
            "prefill": float((outcome.first_token - outcome.queued)[rows].mean()),
        }
        for name, rows in chosen.items()
        if rows.any()
    }


def _prefill_step(plan: CapacityPlan) -> dict[str, float]:
    """The seconds of an otherwise idle step with a chunk of the 95th percentile prompt."""
    fleet, prompt = plan.result.fleet, TrafficSummary(plan.span).long_prompt
    role = Role.PREFILL if fleet.prefill else Role.DECODE
    tokens = min(prompt, fleet.roles[role].model.size.max_step_tokens)
    steps = fleet.hardware.step_estimator(plan.result.outcome.deployment, role)
    return steps.parts([(tokens, tokens * (prompt // 2), 0, 0)])._asdict()
