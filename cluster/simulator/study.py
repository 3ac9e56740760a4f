"""All that `crossfeed simulate` finds. The keys of `as_json` are public."""

from dataclasses import dataclass
from typing import Any

from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.autoscaling import SloTargets
from crossfeed.cluster.deployment.fields import SectionConflict
from crossfeed.cluster.simulator.hardware import (
    ASSUMED_START_SECONDS,
    HOST_BYTES_PER_SECOND,
    CostSource,
    Hardware,
    roles_in_use,
)
from crossfeed.cluster.simulator.search import Cheapest, Search, with_policy
from crossfeed.cluster.simulator.simulation import Outcome, Simulation, percentile
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role


@dataclass(frozen=True)
class Study:
    trace: Trace
    hardware: Hardware
    outcome: Outcome  # of the deployment as written
    policies: dict[str, Outcome]  # empty unless they were compared
    cheapest: Cheapest | None
    sources: list[CostSource]

    @property
    def start_seconds(self) -> float:
        return self.outcome.deployment.autoscaling.start_time or self.hardware.start_seconds

    @property
    def warnings(self) -> list[str]:
        no_targets = self.outcome.deployment.autoscaling.targets == SloTargets()
        notes = [
            "no targets are set, so slo_attainment is the share of requests that were served"
        ] * no_targets
        return notes + [str(source) for source in self.sources if source.basis == "ignored"]

    def as_json(self) -> dict[str, Any]:
        result = {"version": 1, **self._summary(self.outcome)}
        result["warnings"] = self.warnings + self.outcome.warnings
        result["costs"] = {
            "source": self.hardware.source,
            "description": self.hardware.description,
            "parts": [source._asdict() for source in self.sources],
        }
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
            policies[name] = Simulation(_compared(deployment, name), trace, hardware).run()
    cheapest = Search(deployment, trace, hardware).cheapest() if search else None
    return Study(trace, hardware, outcome, policies, cheapest, cost_sources(outcome.deployment, hardware))


def _compared(deployment: Deployment, policy: str) -> Deployment:
    other, layouts = with_policy(deployment, policy), {role.value: deployment.section(role) for role in Role}
    try:
        other.autoscaling.check_fits(layouts, deployment.router.remote_prefill == "always")
    except SectionConflict as error:
        raise SetupError(f"--compare cannot run the {policy} policy: {error.key} {error}") from None
    return other


def cost_sources(deployment: Deployment, hardware: Hardware) -> list[CostSource]:
    """The hardware's sources, and what the simulator itself assumes or leaves out."""
    policy, peer_pull, offloads = (
        deployment.autoscaling,
        deployment.router.peer_pull,
        deployment.cache.host_memory,
    )
    sources = hardware.sources(deployment)
    if offloads:
        sources.append(
            CostSource("CPU offload", "measured", f"{HOST_BYTES_PER_SECOND / 1e9:.0f} GB/s, on one H200")
        )
    if policy.policy != "fixed" and not policy.start_time and hardware.start_seconds == ASSUMED_START_SECONDS:
        sources.append(CostSource("a group's start", "assumed", "5 minutes; set autoscaling.start_time"))
    if policy.policy == "fixed" and policy.schedule:
        sources.append(CostSource("autoscaling.schedule", "ignored", "it needs the target or slo policy"))
    if any(deployment.section(role).pipeline_parallel > 1 for role in roles_in_use(deployment)):
        sources.append(CostSource("pipeline_parallel's overlap", "ignored", "one step is in flight"))
    if peer_pull in ("auto", "always") or (offloads and not peer_pull):
        sources.append(CostSource("router.peer_pull", "ignored", "a prefix that only a peer has is computed"))
    if deployment.engine != "native":
        sources.append(CostSource("engine, engine_args", "ignored", "the native engine stands in for vLLM"))
    return sources


def _percentiles(values: Floats) -> dict[str, float | None]:
    return {f"p{rank}": percentile(values, rank / 100) for rank in (50, 90, 95, 99)}
