"""Finds the fewest GPUs that meet the targets in a trace's busiest span, then confirms them under autoscaling."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES
from crossfeed.cluster.capacity.candidates import NODES, Candidate, CandidateFinder, Duty
from crossfeed.cluster.capacity.fleet import Fleet
from crossfeed.cluster.capacity.queueing import Latencies, TrafficSummary
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.autoscaling import RoleScaling
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.cluster.simulator.hardware import describe
from crossfeed.cluster.simulator.simulation import Outcome, Simulation, percentile
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.errors import SetupError, format_seconds
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Role

log = logging.getLogger(__name__)

DEFAULT_MAX_GPUS = 256
_SPAN_REQUESTS, _SPAN_SECONDS, _SPAN_OUTPUTS = 2000, 60.0, 4  # the busiest span has at least each of these
_CONFIRMED_REQUESTS = 20_000
_SEARCHED_REQUESTS = 40_000  # simulated in all, after which no further fleet is begun
_FLEETS = 5  # colocated, and as many split
_MAX_GROWTHS = 5
_GIVE_UP = 0.3  # the share of misses at which a trial ends
_HEADROOM = 2  # the autoscaler's maximum, over the planned groups


class Trial(NamedTuple):
    fleet: Fleet
    outcome: Outcome

    @property
    def latencies(self) -> Latencies:
        ttft, itl = (percentile(each, 0.95) for each in (self.outcome.first_token, self.outcome.inter_token))
        return Latencies(math.inf if ttft is None else ttft, itl or 0.0)

    @property
    def misses(self) -> dict[str, int]:
        targets, outcome = self.outcome.deployment.autoscaling.targets, self.outcome
        ttft = int((outcome.first_token > (targets.ttft_p95 or math.inf)).sum())
        itl = int((outcome.inter_token > (targets.itl_p95 or math.inf)).sum())
        return {"TTFT": ttft, "ITL": itl, "refused": outcome.refused}


@dataclass(frozen=True)
class CapacityPlan:
    trace: Trace  # that `result` ran on, if it met the targets
    span: Trace  # that the trials ran on
    result: Trial  # the plan under its autoscaling policy, or else the closest trial
    trials: list[Trial]
    refusals: dict[Layout, str]
    problem: str | None  # which target cannot be met, and what can


class CapacityPlanner:
    """Each variant is a deployment with the targets, and its hardware. Variants differ in speculation."""

    def __init__(self, variants: Sequence[tuple[Deployment, Estimated]], trace: Trace) -> None:
        policy = variants[0][0].autoscaling
        self._variants, self._targets, self._max_gpus = (
            variants,
            policy.targets,
            policy.max_gpus or DEFAULT_MAX_GPUS,
        )
        lifetime = np.mean([request.output_tokens for request in trace.requests]) * (
            self._targets.itl_p95 or 0.05
        )
        served = _within_context(trace, variants[0][1].spec.max_context)
        self._span = served.busiest(_SPAN_REQUESTS, max(_SPAN_SECONDS, _SPAN_OUTPUTS * float(lifetime)))
        self._trace = trace.busiest(max(_CONFIRMED_REQUESTS, len(self._span.requests)), 0)
        self._traffic = TrafficSummary(self._span)
        longest = max(request.prompt_tokens + request.output_tokens for request in served.requests)
        self._finder = CandidateFinder(self._traffic, longest, self._max_gpus)
        self._trials: dict[str, Trial] = {}

    def plan(self) -> CapacityPlan:
        log.info("Sizing layouts for %.3g requests a second", self._traffic.rate)
        candidates = [each for variant in self._variants for each in self._finder.find(*variant)]
        if not any(each.duty == "colocated" for each in candidates):
            widest, cause = max(self._finder.refusals.items(), key=lambda refusal: refusal[0].ep_size)
            node = self._variants[0][1].gpu.per_node
            raise SetupError(
                f"no layout of up to {self._max_gpus} GPUs can be used, where a group fits in a node of {node} GPUs "
                f"or fills up to {NODES[-1]} nodes. With {describe(widest)}: {cause}"
            )
        best: Trial | None = None
        for index, fleet in enumerate(fleets := _promising(candidates)):
            if best and self._simulated_requests > _SEARCHED_REQUESTS and index > 1:
                break
            if best and index == 1 and fleet.gpus <= self._max_gpus:
                self._try(fleet)  # for the report, even if it costs more
            best = self._fewest_groups(fleet, best.fleet.gpus - 1 if best else self._max_gpus) or best
        for fleet in () if best else self._largest(candidates):
            best = self._fewest_groups(fleet, best.fleet.gpus - 1 if best else self._max_gpus) or best

        result = self._confirm(best.fleet) if best else min(self._trials.values(), key=self._distance)
        problem = None if result.outcome.meets_targets else self._explain(result, candidates, fleets)
        trials = sorted(self._trials.values(), key=lambda trial: (trial.fleet.gpus, trial.outcome.misses))
        return CapacityPlan(self._trace, self._span, result, trials, self._finder.refusals, problem)

    @property
    def _simulated_requests(self) -> int:
        return sum(trial.outcome.ended for trial in self._trials.values())

    def _distance(self, trial: Trial) -> tuple[bool, bool, float]:
        return trial.outcome.refused > 0, trial.outcome.is_overloaded, trial.latencies.over(self._targets)

    def _fewest_groups(self, fleet: Fleet, max_gpus: int) -> Trial | None:
        """Starts from the queueing model's numbers, which may be a group too high, or too low."""
        if fleet.gpus > max_gpus:
            smaller = (
                fleet.resized(role, each.groups - 1) for role, each in fleet.roles.items() if each.groups > 1
            )
            if (within := next((other for other in smaller if other.gpus <= max_gpus), None)) is None:
                return None
            fleet = within
        trial, previous = self._try(fleet), None
        for _ in range(_MAX_GROWTHS):
            if trial.outcome.meets_targets or (grown := _grown(trial, previous)).gpus > max_gpus:
                break
            trial, previous = self._try(grown), trial
        if not trial.outcome.meets_targets:
            return None
        for role in fleet.roles:
            failing, step = 0, max(trial.fleet.roles[role].groups // 10, 1)
            while (groups := trial.fleet.roles[role].groups) - failing > 1:
                fewer = max(groups - step, (failing + groups) // 2)
                if (other := self._try(trial.fleet.resized(role, fewer))).outcome.meets_targets:
                    trial, step = other, 2 * step
                else:
                    failing = fewer
        return trial

    def _try(self, fleet: Fleet) -> Trial:
        if (name := str(fleet)) not in self._trials:
            simulation = Simulation(fleet.deployment, self._span, fleet.hardware)
            self._trials[name] = trial = Trial(fleet, simulation.run(_GIVE_UP * len(self._span.requests)))
            log.info(
                "%d GPUs, %s: %s", fleet.gpus, name, "meets" if trial.outcome.meets_targets else "misses"
            )
        return self._trials[name]

    def _largest(self, candidates: list[Candidate]) -> list[Fleet]:
        """The colocated and the split fleet with the lowest latencies that all the GPUs allow."""

        def filling(duty: Duty, gpus: int, like: Candidate | None = None) -> Candidate | None:
            sized = [
                each._replace(groups=groups, score=each.latencies(groups, self._traffic).over(self._targets))
                for each in candidates
                if each.duty == duty
                and (groups := gpus // each.section.ranks)
                and (not like or each.pairs_with(like))
            ]
            return min(sized, key=lambda each: (each.score, -each.gpus), default=None)

        colocated = filling("colocated", self._max_gpus)
        decodes = (filling("decode", self._max_gpus * quarters // 4) for quarters in (1, 2, 3))
        splits = [
            Fleet(decode, prefill)
            for decode in decodes
            if decode and (prefill := filling("prefill", self._max_gpus - decode.gpus, decode))
        ]
        return [
            *([Fleet(colocated)] if colocated else []),
            *sorted(splits, key=lambda fleet: fleet.score)[:1],
        ]

    def _confirm(self, fleet: Fleet) -> Trial:
        """Runs the deployment as it will be written. If that misses, its minimums rise, and then its groups."""
        trough, previous = self._trough_over_peak(), None
        for _ in range(_MAX_GROWTHS):
            log.info("Confirming %s on %d requests, with autoscaling", fleet, len(self._trace.requests))
            trial = Trial(fleet, Simulation(_autoscaled(fleet, trough), self._trace, fleet.hardware).run())
            if trial.outcome.meets_targets:
                break
            if _autoscaled(fleet, 1) == trial.outcome.deployment:
                fleet, previous = _grown(trial, previous), trial
            if fleet.gpus > self._max_gpus:
                break
            trough = 1
        return trial

    def _trough_over_peak(self) -> float:
        times = [request.time for request in self._trace.requests]
        spans = max(int(times[-1] / max(self._span.requests[-1].time, 1)), 1)
        counts = np.histogram(times, spans)[0]
        return float(counts.min() / counts.max())

    def _explain(self, closest: Trial, candidates: list[Candidate], fleets: list[Fleet]) -> str:
        causes = []
        for index, (flag, target, unused) in enumerate(
            (("--ttft", self._targets.ttft_p95, "decode"), ("--itl", self._targets.itl_p95, "prefill"))
        ):
            idle = min(each.idle[index] for each in candidates if each.duty != unused)
            if target and idle > target:
                causes.append(
                    f"{flag} {format_seconds(target)} cannot be met at any size: "
                    f"the quickest layout takes {format_seconds(idle)} when idle."
                )
        if not causes:
            worst = max(closest.misses, key=closest.misses.__getitem__)
            is_late = worst != "refused" and closest.misses[worst]
            what = f"--{worst.lower()} cannot be met" if is_late else "the traffic cannot be served"
            needed = min((fleet.gpus for fleet in fleets), default=0)
            more = f", but may be on about {needed}" * (needed > self._max_gpus)
            causes.append(f"On {self._max_gpus} GPUs {what}{more}.")
        if closest.outcome.refused:
            return " ".join([*causes, f"With {closest.fleet}: {closest.outcome.warnings[0]}."])
        ttft, itl = map(format_seconds, closest.latencies)
        return " ".join(
            [*causes, f"The closest is {closest.fleet}, with a p95 TTFT of {ttft} and ITL of {itl}."]
        )


def _within_context(trace: Trace, context: int) -> Trace:
    """The other requests are refused at any size, so they count as misses but not as load."""
    requests = [each for each in trace.requests if each.prompt_tokens + each.output_tokens <= context]
    if (share := (len(trace.requests) - len(requests)) / len(trace.requests)) > ALLOWED_MISSES:
        raise SetupError(
            f"{100 * share:.3g}% of the requests are longer than the context of {context:,} tokens, "
            "which the model or limits.max_context sets. No layout can serve them"
        )
    return trace._replace(requests=requests)


def _promising(candidates: list[Candidate]) -> list[Fleet]:
    """The cheapest fleets by the queueing model. The best colocated and the best split lead."""

    def cost(fleet: Fleet) -> tuple[int, bool, float]:
        return fleet.gpus, fleet.prefill is not None, fleet.score

    colocated, prefills, decodes = (
        [each for each in candidates if each.duty == duty and each.groups]
        for duty in ("colocated", "prefill", "decode")
    )
    splits = [
        Fleet(decode, prefill) for decode, prefill in product(decodes, prefills) if decode.pairs_with(prefill)
    ]
    kinds = []
    for fleets in (list(map(Fleet, colocated)), splits):
        distinct: dict[Layout, Fleet] = {}  # by the layout that computes prompts, where the model errs most
        for fleet in sorted(fleets, key=cost):
            distinct.setdefault((fleet.prefill or fleet.decode).section.layout, fleet)
        kinds.append(list(distinct.values())[:_FLEETS])
    leaders, others = (
        [fleet for kind in kinds for fleet in kind[part]] for part in (slice(1), slice(1, None))
    )
    return sorted(leaders, key=cost) + sorted(others, key=cost)


def _grown(trial: Trial, previous: Trial | None) -> Fleet:
    """Grows the role that misses most, unless growing it has just failed to help."""
    fleet, role = trial.fleet, Role.DECODE
    if fleet.prefill:
        role = Role.DECODE if trial.misses["ITL"] > trial.misses["TTFT"] else Role.PREFILL
        was_grown = previous and previous.fleet.roles[role].groups < fleet.roles[role].groups
        if previous and was_grown and trial.outcome.miss_rate >= 0.8 * previous.outcome.miss_rate:
            role = next(other for other in Role if other is not role)
    groups = fleet.roles[role].groups
    return fleet.resized(role, groups + max(groups // 6, 1))


def _autoscaled(fleet: Fleet, trough_over_peak: float) -> Deployment:
    deployment = fleet.deployment
    bounds = {
        role.value: RoleScaling(
            min=max(math.ceil(each.groups * trough_over_peak), 1), max=each.groups * _HEADROOM
        )
        for role, each in fleet.roles.items()
    }
    # A group that switched would keep limits that were chosen for its first role.
    keys = {
        "policy": "slo",
        "switch_roles": len({each.section for each in fleet.roles.values()}) == 1,
        **bounds,
    }
    policy = deployment.autoscaling.model_copy(update=keys)
    return deployment.model_copy(update={"autoscaling": policy, "router": fleet.decode.base.router})
