"""All that `crossfeed simulate` finds. The keys of `as_json` are public."""

from dataclasses import dataclass
from typing import Any

from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.autoscaling import SloTargets
from crossfeed.cluster.simulator.hardware import Hardware
from crossfeed.cluster.simulator.search import Cheapest, Search, with_policy
from crossfeed.cluster.simulator.simulation import Outcome, Simulation, layouts_in_use, percentile
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.errors import SetupError


@dataclass(frozen=True)
class Study:
    trace: Trace
    hardware: Hardware
    outcome: Outcome  # of the deployment as written
    policies: dict[str, Outcome]  # empty unless they were compared
    cheapest: Cheapest | None
    caveats: list[str]

    @property
    def start_seconds(self) -> float:
        return self.outcome.deployment.autoscaling.start_time or self.hardware.start_seconds

    def as_json(self) -> dict[str, Any]:
        result = {"version": 1, **self._summary(self.outcome)}
        result["warnings"] = self.caveats + self.outcome.warnings
        result["costs"] = {"source": self.hardware.source, "description": self.hardware.description}
        result["start_seconds"] = self.start_seconds
        if self.policies:
            result["policies"] = {name: self._summary(outcome) for name, outcome in self.policies.items()}
        if found := self.cheapest:
            result["search"] = {
                "colocated": found.colocated and self._summary(found.colocated),
                "split": found.split and self._summary(found.split),
                "splitting_pays": found.split is not None and found.best is found.split,
                "verdict": found.verdict,
            }
        return result

    def _summary(self, outcome: Outcome) -> dict[str, Any]:
        deployment, layout_keys = (
            outcome.deployment,
            {"groups", "ranks", "tensor_parallel", "pipeline_parallel", "context_parallel"},
        )
        return {
            "policy": deployment.autoscaling.policy,
            "prefill": deployment.prefill.model_dump(include=layout_keys),
            "decode": deployment.decode.model_dump(include=layout_keys),
            "slo_attainment": outcome.slo_attainment,
            "gpu_hours": outcome.gpu_hours,
            "peak_gpus": outcome.peak_gpus,
            "requests": len(outcome.arrivals),
            "failed": outcome.failed,
            "seconds": outcome.seconds,
            "cache_hit_rate": outcome.cached_tokens / sum(r.prompt_tokens for r in self.trace.requests),
            "ttft": _percentiles(outcome.first_token),
            "itl": _percentiles(outcome.inter_token),
            "decisions": [{"time": time, **change._asdict()} for time, change in outcome.decisions],
            "warnings": outcome.warnings,
        }


def study(deployment: Deployment, trace: Trace, hardware: Hardware, compare: bool, search: bool) -> Study:
    has_targets = deployment.autoscaling.targets != SloTargets()
    if (compare or search) and not has_targets:
        raise SetupError(
            "--compare and --search need autoscaling.targets, such as {ttft_p95: 2s, itl_p95: 50ms}"
        )
    outcome = Simulation(deployment, trace, hardware).run()
    policies: dict[str, Outcome] = {}
    for name in ("fixed", "target", "slo") if compare else ():
        if name == deployment.autoscaling.policy:
            policies[name] = outcome
        elif name != "fixed" or deployment.decode.groups:
            policies[name] = Simulation(with_policy(deployment, name), trace, hardware).run()
    cheapest = Search(deployment, trace, hardware).cheapest() if search else None

    layouts = layouts_in_use(outcome.deployment)
    speculates, estimated = deployment.speculation.method != "none", hardware.source == "estimated"
    left_out = {
        "no targets are set, so slo_attainment is the share of requests that were served": not has_targets,
        "a pipeline is simulated with one step in flight": any(layout.pp_size > 1 for layout in layouts),
        "speculation is not simulated: each step yields one token": speculates and estimated,
        "fp8_products is not simulated: GEMMs are costed at the rate of bfloat16": (
            deployment.fp8_products is True and estimated
        ),
        "speculation and fp8_products count only as they were when the profile was measured": (
            (speculates or deployment.fp8_products is True) and not estimated
        ),
        "the scheduler is that of the native engine": deployment.engine != "native",
        "the device is cpu, but the costs are a GPU's; measure yours with `crossfeed profile`": (
            deployment.device == "cpu" and estimated
        ),
    }
    caveats = hardware.caveats(layouts) + [note for note, applies in left_out.items() if applies]
    return Study(trace, hardware, outcome, policies, cheapest, caveats)


def _percentiles(values: Floats) -> dict[str, float | None]:
    return {f"p{rank}": percentile(values, rank / 100) for rank in (50, 90, 95, 99)}
