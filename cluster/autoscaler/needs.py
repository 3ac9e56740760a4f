"""Turns what has been observed into each role's need, by the deployment's policy."""

import math
from collections.abc import Mapping, Sequence

from crossfeed.cluster.autoscaler.costs import CostFit
from crossfeed.cluster.autoscaler.demand import Demand, TrafficLog
from crossfeed.cluster.autoscaler.gauges import Gauges
from crossfeed.cluster.autoscaler.margin import Margin
from crossfeed.cluster.autoscaler.members import Member, Need, ReplicaSize
from crossfeed.cluster.autoscaler.slo import Machine, Outlook, decode_need, prefill_need
from crossfeed.cluster.autoscaler.target import target_need
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.autoscaling import Hold
from crossfeed.core.layout import Layout
from crossfeed.core.roles import GroupState, Role

_SOME = 1e-3  # of a group: any traffic at all needs one
_AIMED_MISSES = 0.035  # for both roles together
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
        members: Sequence[Member],
        window: float,
        start_seconds: float,
        elapsed: float,
    ) -> dict[Role, Need]:
        """`elapsed` is the time since the last assessment."""
        policy, demand = deployment.autoscaling, self.traffic.demand()
        standard = {role: getattr(deployment, role).layout for role in Role}
        layouts = {*standard.values(), *(member.layout for member in members)}
        spill_tokens = (
            deployment.router.max_prefill_backlog if deployment.router.remote_prefill == "auto" else math.inf
        )
        outlook = Outlook(demand, policy.targets, start_seconds, spill_tokens)
        splits = any(member.role is Role.PREFILL and member.state is GroupState.READY for member in members)
        needs = {}
        for role, layout in standard.items():
            own = [member for member in members if member.role is role]
            machines = self._machines(role, layouts) if policy.policy == "slo" else {}
            if machines and len(demand.arrivals):
                seen = self.gauges.mean(role, min(window / 10, 10))
                if role is Role.PREFILL:
                    need = prefill_need(outlook, seen, layout, machines)
                else:
                    need = decode_need(
                        outlook, seen, self._local_share(window) if splits else 1, layout, machines
                    )
                ready = sum(need.worth[member.layout] for member in own if member.state is GroupState.READY)
                misses, aim = self._misses(role, outlook, splits), _AIMED_MISSES / (1 + splits)
                need = self._margins[role].apply(need, ready, misses, aim, elapsed / window)
                need = _allowing_for_chance(need, ready, demand, window)
            else:
                hold = getattr(policy, role).hold if policy.policy == "target" else Hold()
                replicas = sum(member.layout.replicas for member in own if member.state is GroupState.READY)
                seen = self.gauges.mean(role, min(window, 60))
                held = demand.held * (role is Role.DECODE or deployment.router.remote_prefill == "always")
                need = target_need(role, hold, seen, held, replicas, layout, layouts)
                if policy.policy == "slo" and len(demand.arrivals):
                    need = need._replace(
                        reason=f"too few steps have been measured to fit their cost; {need.reason}"
                    )
            needs[role] = _at_the_extremes(role, need, demand, deployment)
        return needs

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

    def _local_share(self, window: float) -> float:
        local, remote = (
            self.gauges.mean(role, window).prefill_tokens for role in (Role.DECODE, Role.PREFILL)
        )
        return local / (local + remote) if local else 0.0

    def _misses(self, role: Role, outlook: Outlook, splits: bool) -> float | None:
        """The share of recent requests that missed a target through this role."""
        seconds = outlook.demand.seconds / 5
        first, between = self.traffic.latencies(seconds)
        # A first token is decode's to answer for if it computes the prompts, or has no room for more.
        blamed = (
            Role.PREFILL if splits and self.gauges.mean(Role.DECODE, seconds).waiting < 1 else Role.DECODE
        )
        watched = [(between, outlook.targets.itl_p95)] * (role is Role.DECODE)
        watched += [(first, outlook.targets.ttft_p95)] * (role is blamed)
        shares = [
            (seen > target).mean() for seen, target in watched if target and len(seen) >= _FEWEST_LATENCIES
        ]
        return float(min(sum(shares), 1)) if shares else None


def _allowing_for_chance(need: Need, ready: float, demand: Demand, window: float) -> Need:
    """Until a window has been seen, it grows only as far as the load is beyond doubt."""
    certain = need.floor * (1 - 2 / math.sqrt(len(demand.arrivals)))
    seen = min(demand.seconds / window, 1) ** 2
    return need._replace(groups=min(need.groups, max(ready, certain + seen * (need.groups - certain))))


def _at_the_extremes(role: Role, need: Need, demand: Demand, deployment: Deployment) -> Need:
    if demand.idle:
        return need._replace(groups=0.0, reason="no requests")
    if role is Role.PREFILL and deployment.router.remote_prefill == "never":
        return need._replace(groups=0.0, reason="router.remote_prefill is never")
    return need._replace(groups=max(need.groups, _SOME))
