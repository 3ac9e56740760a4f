"""Turns what has been observed into each role's need, by the deployment's policy."""

import math
from collections.abc import Mapping, Sequence

from crossfeed.cluster.autoscaler.costs import CostFit
from crossfeed.cluster.autoscaler.demand import Demand, TrafficLog
from crossfeed.cluster.autoscaler.gauges import Gauges
from crossfeed.cluster.autoscaler.margin import Margin
from crossfeed.cluster.autoscaler.members import Need, ReplicaSize, ScalableGroup
from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES, Machine, Outlook, decode_need, prefill_need
from crossfeed.cluster.autoscaler.target import target_need
from crossfeed.cluster.autoscaler.trend import Forecast, forecast
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.autoscaling import Hold
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import GroupState, Role

_SOME = 1e-3  # of a group: any traffic at all needs one
_AIM = 0.8  # of the misses that the targets allow
_FEWEST_LATENCIES = 10


class Needs:
    def __init__(self) -> None:
        self.traffic = TrafficLog()
        self.gauges = Gauges()
        self.fits: dict[Layout, CostFit] = {}
        self.sizes: dict[Layout, ReplicaSize] = {}
        self._margins = {role: Margin() for role in Role}

    def assess(
        self,
        deployment: Deployment,
        members: Sequence[ScalableGroup],
        window: float,
        start_seconds: float,
        elapsed: float,
    ) -> dict[Role, Need]:
        """`elapsed` is the time since the last assessment."""
        demand = self.traffic.demand(window)
        layouts = {*(getattr(deployment, role).layout for role in Role), *(m.layout for m in members)}
        by_slo = deployment.autoscaling.policy == "slo" and len(demand.arrivals) > 0
        needs: dict[Role, Need] = {}
        if by_slo:
            outlook = _outlook(deployment, forecast(self.traffic, window, start_seconds), start_seconds)
            splits = any(member.role is Role.PREFILL for member in _ready(members))
            needs = self._modelled(deployment, outlook, layouts, splits, window)
            aims = _aimed_misses(needs, members)
            for role, need in needs.items():
                ready = sum(need.worth[member.layout] for member in _ready(members) if member.role is role)
                misses = self._misses(role, outlook, splits, demand.seconds / 5)
                need = self._margins[role].apply(need, ready, misses, aims[role], elapsed / window)
                needs[role] = _allowing_for_chance(need, ready, demand, window)
        for role in Role:
            if role not in needs:
                need = self._gauged(role, deployment, members, layouts, demand.held, window)
                unfitted = "too few steps have been measured to fit their cost; " * by_slo
                needs[role] = need._replace(reason=unfitted + need.reason)
        return {role: _at_the_extremes(role, needs[role], demand, deployment) for role in Role}

    def _modelled(
        self, deployment: Deployment, outlook: Outlook, layouts: set[Layout], splits: bool, window: float
    ) -> dict[Role, Need]:
        """By the `slo` policy, for the roles whose steps have been measured."""
        needs, seen = {}, {role: self.gauges.mean(role, min(window / 10, 10)) for role in Role}
        local_share = self.gauges.local_share(window, outlook.spill_tokens) if splits else 1.0
        most = deployment.autoscaling.bounds(Role.PREFILL, deployment.prefill.groups)[-1]
        if most and (machines := self._machines(Role.PREFILL, layouts)):
            need = prefill_need(outlook, seen[Role.PREFILL], deployment.prefill.layout, machines)
            needs[Role.PREFILL] = need
            # Prompts that spill are a reason to grow prefill, and count for decode only beyond prefill's max.
            if outlook.spill_tokens < math.inf:
                local_share = max(local_share, 1 - most / need.floor)
        if machines := self._machines(Role.DECODE, layouts):
            layout = deployment.decode.layout
            needs[Role.DECODE] = decode_need(outlook, seen[Role.DECODE], local_share, layout, machines)
        return needs

    def _gauged(
        self,
        role: Role,
        deployment: Deployment,
        members: Sequence[ScalableGroup],
        layouts: set[Layout],
        held: int,
        window: float,
    ) -> Need:
        """By the `target` policy."""
        policy = deployment.autoscaling
        hold = getattr(policy, role).hold if policy.policy == "target" else Hold()
        replicas = sum(member.layout.dp_size for member in _ready(members) if member.role is role)
        seen = self.gauges.mean(role, min(window, 60))
        held *= role is Role.DECODE or deployment.router.remote_prefill == "always"
        return target_need(role, hold, seen, held, replicas, getattr(deployment, role).layout, layouts)

    def _machines(self, role: Role, layouts: set[Layout]) -> Mapping[Layout, Machine]:
        """A layout that has not done this role's work yet is taken to be like one that has."""
        known = {
            layout: Machine(costs, self.sizes[layout], fit.largest_batch)
            for layout, fit in self.fits.items()
            if (fit.saw_prompts if role is Role.PREFILL else fit.largest_batch) and (costs := fit.model())
        }
        return (
            {layout: known.get(layout) or next(iter(known.values())) for layout in layouts} if known else {}
        )

    def _misses(self, role: Role, outlook: Outlook, splits: bool, seconds: float) -> float | None:
        """The share of recent requests that missed a target through this role."""
        first, between = self.traffic.latencies(seconds)
        # A first token is decode's to answer for if it computes the prompts, or has no room for more.
        decode_first = not splits or self.gauges.mean(Role.DECODE, seconds).waiting >= 1
        # Slow answers are prefill's, if its prompts spill and stall them.
        spills = splits and self.gauges.spilling(2 * seconds, outlook.spill_tokens)
        watched = [
            (first, outlook.targets.ttft_p95, Role.DECODE if decode_first and not spills else Role.PREFILL),
            (between, outlook.targets.itl_p95, Role.PREFILL if spills else Role.DECODE),
        ]
        shares = [
            (seen > target).mean()
            for seen, target, blamed in watched
            if blamed is role and target and len(seen) >= _FEWEST_LATENCIES
        ]
        return float(min(sum(shares), 1)) if shares else None


def _ready(members: Sequence[ScalableGroup]) -> list[ScalableGroup]:
    return [member for member in members if member.state is GroupState.READY]


def _outlook(deployment: Deployment, expected: Forecast, start_seconds: float) -> Outlook:
    router = deployment.router
    spill_tokens = router.max_prefill_backlog if router.remote_prefill == "auto" else math.inf
    return Outlook(*expected, deployment.autoscaling.targets, start_seconds, spill_tokens)


def _aimed_misses(needs: Mapping[Role, Need], members: Sequence[ScalableGroup]) -> dict[Role, float]:
    """What no size can help, and a part of the rest by the role's share of the GPUs, which its margin costs."""
    rest = _AIM * max(ALLOWED_MISSES - max((need.hopeless for need in needs.values()), default=0), 0)
    ranks = {role: sum(m.layout.ranks for m in _ready(members) if m.role is role) for role in Role}
    return {
        role: need.hopeless + rest * ranks[role] / max(sum(ranks.values()), 1) for role, need in needs.items()
    }


def _allowing_for_chance(need: Need, ready: float, demand: Demand, window: float) -> Need:
    """Until a window has been seen, it grows only as far as the load is beyond doubt, and is slow to spare a group."""
    seen = min(demand.seconds / window, 1) ** 2
    if need.groups < ready:
        return need._replace(groups=ready + seen * (need.groups - ready))
    certain = need.floor * (1 - 2 / math.sqrt(len(demand.arrivals)))
    return need._replace(groups=min(need.groups, max(ready, certain + seen * (need.groups - certain))))


def _at_the_extremes(role: Role, need: Need, demand: Demand, deployment: Deployment) -> Need:
    if demand.idle:
        return need._replace(groups=0.0, reason="no requests")
    if role is Role.PREFILL and deployment.router.remote_prefill == "never":
        return need._replace(groups=0.0, reason="router.remote_prefill is never")
    return need._replace(groups=max(need.groups, _SOME))
