"""Estimates each role's need from the observed metrics, by the deployment's policy."""

import math
from collections.abc import Mapping, Sequence

from crossfeed.cluster.autoscaler import slo, spill
from crossfeed.cluster.autoscaler.correction import CorrectionFactor
from crossfeed.cluster.autoscaler.costs import CostFit
from crossfeed.cluster.autoscaler.demand import Demand, TrafficLog, forecast
from crossfeed.cluster.autoscaler.gauges import Gauges
from crossfeed.cluster.autoscaler.members import ReplicaSize, RoleNeed, ScalableGroup
from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES, ReplicaModel, SloInputs
from crossfeed.cluster.autoscaler.target import target_need
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.autoscaling import Setpoints
from crossfeed.cluster.deployment.operations import DEFAULT_PREFILL_BACKLOG
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import GroupState, Role

_MIN_NEED = 1e-3  # of a group: any traffic at all needs one group
_BUDGET_FRACTION = 0.9  # the fraction of the error budget to aim for
_MAX_BUDGET_MOVED = 0.5  # of the error budget, from prefill to decode
_MIN_LATENCIES = 10


class NeedEstimator:
    def __init__(self) -> None:
        self.traffic = TrafficLog()
        self.gauges = Gauges()
        self.fits: dict[Layout, CostFit] = {}
        self._sizes: dict[tuple[Role, Layout], ReplicaSize] = {}
        self._corrections = {role: CorrectionFactor(role) for role in Role}
        self._backlog: int | None = None

    def observe_sizes(self, groups: Sequence[ScalableGroup]) -> None:
        """Notes each role's limits. A switched group keeps those it was built with, so the lowest count."""
        sized = [((group.role, group.layout), group.size) for group in groups if group.size]
        for key, size in sorted(sized, key=lambda entry: -_binding_limit(entry[0][0], entry[1])):
            self._sizes[key] = size

    def size(self, role: Role, layout: Layout) -> ReplicaSize:
        """The limits of that layout's groups in `role`, or else of those that could switch to it."""
        return next(self._sizes[each, layout] for each in (role, *Role) if (each, layout) in self._sizes)

    def is_sparse(self, window: float) -> bool:
        """Whether the window has too few requests for their latencies to correct a need."""
        return len(self.traffic.demand(window).arrivals) < _MIN_LATENCIES

    def advised_backlog(self, deployment: Deployment) -> int | None:
        """Returns the routers' `max_prefill_backlog`, or None if the policy does not set it."""
        policy, router = deployment.autoscaling, deployment.router
        follows_targets = policy.policy == "slo" and policy.acts and router.max_prefill_backlog is None
        if not follows_targets or router.remote_prefill != "auto" or not _max_prefill_groups(deployment):
            return None
        if self._backlog is None:  # no costs are fitted yet
            return spill.NO_SPILL if policy.targets.itl_p95 else DEFAULT_PREFILL_BACKLOG
        return self._backlog

    def assess(
        self,
        deployment: Deployment,
        groups: Sequence[ScalableGroup],
        window: float,
        start_seconds: float,
        elapsed: float,
    ) -> dict[Role, RoleNeed]:
        """Returns each role's need. `elapsed` is the time since the last assessment."""
        demand = self.traffic.demand(window)
        layouts = {*(deployment.section(role).layout for role in Role), *(group.layout for group in groups)}
        by_slo = deployment.autoscaling.policy == "slo" and len(demand.arrivals) > 0
        needs: dict[Role, RoleNeed] = {}
        if by_slo:
            inputs = self._slo_inputs(deployment, window, start_seconds)
            disaggregated = any(group.role is Role.PREFILL for group in _ready(groups))
            needs = self._slo_needs(deployment, inputs, layouts, disaggregated, window)
            targets = _target_miss_rates(needs, groups, self._corrections[Role.DECODE])
            if Role.PREFILL in needs:
                needs[Role.PREFILL] = slo.within_budget(needs[Role.PREFILL], targets[Role.PREFILL])
            for role, need in needs.items():
                ready = sum(need.capacity[group.layout] for group in _ready(groups) if group.role is role)
                misses = self._miss_rate(role, inputs, disaggregated, demand.seconds / 5)
                need = self._corrections[role].apply(
                    need, ready, misses, targets[role], elapsed / window, len(demand.arrivals)
                )
                needs[role] = _damp_early(need, ready, demand, window)
        for role in Role:
            if role not in needs:
                need = self._target_need(role, deployment, groups, layouts, demand.held, window)
                unfitted = "too few steps have been measured to fit their cost; " * by_slo
                needs[role] = need._replace(reason=unfitted + need.reason)
        return {role: _clamp(role, needs[role], demand, deployment) for role in Role}

    def _slo_inputs(self, deployment: Deployment, window: float, start_seconds: float) -> SloInputs:
        tokens = deployment.router.with_default_backlog(self.advised_backlog(deployment)).spill_tokens
        return SloInputs(
            *forecast(self.traffic, window, start_seconds),
            deployment.autoscaling.targets,
            start_seconds,
            window,
            math.inf if tokens == spill.NO_SPILL else tokens,
        )

    def _slo_needs(
        self,
        deployment: Deployment,
        inputs: SloInputs,
        layouts: set[Layout],
        disaggregated: bool,
        window: float,
    ) -> dict[Role, RoleNeed]:
        """Returns the needs by the `slo` policy, for the roles whose step costs have been fitted."""
        needs, seen = {}, {role: self.gauges.mean(role, min(window / 10, 10)) for role in Role}
        local_fraction = self.gauges.local_fraction(window, inputs.spill_tokens) if disaggregated else 1.0
        max_groups = _max_prefill_groups(deployment)
        if max_groups and (models := self._replica_models(Role.PREFILL, layouts)):
            need = slo.prefill_need(inputs, seen[Role.PREFILL], deployment.prefill.layout, models)
            needs[Role.PREFILL] = need
            self._backlog = self._backlog_for_targets(
                deployment, inputs, models, need.min_groups > max_groups
            )
            # Prompts that spill are a reason to grow prefill, and count for decode only beyond prefill's max.
            if inputs.spill_tokens < math.inf:
                local_fraction = max(local_fraction, 1 - max_groups / need.min_groups)
        if models := self._replica_models(Role.DECODE, layouts):
            layout = deployment.decode.layout
            needs[Role.DECODE] = slo.decode_need(inputs, seen[Role.DECODE], local_fraction, layout, models)
        return needs

    def _backlog_for_targets(
        self,
        deployment: Deployment,
        inputs: SloInputs,
        models: Mapping[Layout, ReplicaModel],
        exceeds_max: bool,
    ) -> int:
        """If prefill's load exceeds its max, prompts spill even at a cost in ITL: only decode can grow for them."""
        decode = models[layout := deployment.decode.layout]
        if any(known == layout for _, known in self._sizes):
            decode = decode._replace(size=self.size(Role.DECODE, layout))
        if not exceeds_max and spill.spill_misses_itl(inputs.demand, inputs.targets, decode):
            return spill.NO_SPILL
        return spill.backlog_within_ttft(inputs.demand, inputs.targets, models[deployment.prefill.layout])

    def _target_need(
        self,
        role: Role,
        deployment: Deployment,
        groups: Sequence[ScalableGroup],
        layouts: set[Layout],
        held: int,
        window: float,
    ) -> RoleNeed:
        """Returns a role's need by the `target` policy."""
        policy = deployment.autoscaling
        hold = getattr(policy, role).hold if policy.policy == "target" else Setpoints()
        replicas = sum(group.layout.dp_size for group in _ready(groups) if group.role is role)
        seen = self.gauges.mean(role, min(window, 60))
        held *= role is Role.DECODE or deployment.router.remote_prefill == "always"
        return target_need(role, hold, seen, held, replicas, deployment.section(role).layout, layouts)

    def _replica_models(self, role: Role, layouts: set[Layout]) -> Mapping[Layout, ReplicaModel]:
        """Returns each layout's cost model. A layout that has not run this role's steps uses another's model."""
        known = {
            layout: ReplicaModel(costs, self.size(role, layout), fit.largest_batch, fit.saw_peers)
            for layout, fit in self.fits.items()
            if (fit.saw_prompts if role is Role.PREFILL else fit.largest_batch) and (costs := fit.model())
        }
        return (
            {layout: known.get(layout) or next(iter(known.values())) for layout in layouts} if known else {}
        )

    def _miss_rate(self, role: Role, inputs: SloInputs, disaggregated: bool, seconds: float) -> float | None:
        """Returns the fraction of recent requests that missed an SLO because of this role."""
        ttfts, itls = self.traffic.latencies(seconds)
        # TTFT is attributed to decode if it prefills locally, or has a queue.
        decode_first = not disaggregated or self.gauges.mean(Role.DECODE, seconds).waiting >= 1
        # ITL is attributed to prefill if its prompts spill to decode and stall the batches there.
        spills = disaggregated and self.gauges.spilling(2 * seconds, inputs.spill_tokens)
        watched = [
            (ttfts, inputs.targets.ttft_p95, Role.DECODE if decode_first and not spills else Role.PREFILL),
            (itls, inputs.targets.itl_p95, Role.PREFILL if spills else Role.DECODE),
        ]
        rates = [
            (seen > target).mean()
            for seen, target, cause in watched
            if cause is role and target and len(seen) >= _MIN_LATENCIES
        ]
        return float(min(sum(rates), 1)) if rates else None


def _binding_limit(role: Role, size: ReplicaSize) -> int:
    return size.max_step_tokens if role is Role.PREFILL else size.max_running


def _ready(groups: Sequence[ScalableGroup]) -> list[ScalableGroup]:
    return [group for group in groups if group.state is GroupState.READY]


def _max_prefill_groups(deployment: Deployment) -> int:
    return deployment.autoscaling.bounds(Role.PREFILL, deployment.prefill.groups)[-1]


def _target_miss_rates(
    needs: Mapping[Role, RoleNeed], groups: Sequence[ScalableGroup], decode: CorrectionFactor
) -> dict[Role, float]:
    """Returns each role's target miss rate: its unavoidable misses, and a part of the rest by its GPU count."""
    unavoidable = max((need.unavoidable_misses for need in needs.values()), default=0)
    # Once the SLO is out of reach, the other requests get a whole error budget of their own.
    is_lost = unavoidable > ALLOWED_MISSES
    rest = _BUDGET_FRACTION * (
        ALLOWED_MISSES * (1 - unavoidable) if is_lost else ALLOWED_MISSES - unavoidable
    )
    ranks = {role: sum(group.layout.ranks for group in _ready(groups) if group.role is role) for role in Role}
    targets = {
        role: need.unavoidable_misses + rest * ranks[role] / max(sum(ranks.values()), 1)
        for role, need in needs.items()
    }
    if len(targets) == len(Role):
        # Prefill gets what decode leaves. That is less if short outputs miss the ITL target by their handoff.
        excess = min(decode.excess_misses, _MAX_BUDGET_MOVED * ALLOWED_MISSES)
        targets[Role.PREFILL] = max(targets[Role.PREFILL] - excess, 0)
    return targets


def _damp_early(need: RoleNeed, ready: float, demand: Demand, window: float) -> RoleNeed:
    """Damps the need until a full window has been seen: it grows only by the load's lower bound, and shrinks slowly."""
    seen = min(demand.seconds / window, 1) ** 2
    if need.groups < ready:
        return need._replace(groups=ready + seen * (need.groups - ready))
    lower_bound = need.min_groups * (1 - 2 / math.sqrt(len(demand.arrivals)))
    damped = lower_bound + seen * (need.groups - lower_bound)
    return need._replace(groups=min(need.groups, max(ready, damped)))


def _clamp(role: Role, need: RoleNeed, demand: Demand, deployment: Deployment) -> RoleNeed:
    if not (len(demand.arrivals) or demand.active or demand.held):
        return need._replace(groups=0.0, reason="no requests")
    if role is Role.PREFILL and deployment.router.remote_prefill == "never":
        return need._replace(groups=0.0, reason="router.remote_prefill is never")
    return need._replace(groups=max(need.groups, _MIN_NEED))
