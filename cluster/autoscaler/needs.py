"""Turns what has been observed into each role's need, by the deployment's policy."""

from collections.abc import Mapping, Sequence

from crossfeed.cluster.autoscaler.costs import CostFit
from crossfeed.cluster.autoscaler.demand import Demand, TrafficLog
from crossfeed.cluster.autoscaler.gauges import Gauges
from crossfeed.cluster.autoscaler.members import Member, Need, ReplicaSize
from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES, Machine, Outlook, decode_need, prefill_need
from crossfeed.cluster.autoscaler.target import target_need
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.autoscaling import Hold
from crossfeed.core.layout import Layout
from crossfeed.core.roles import GroupState, Role

_SOME = 1e-3  # of a group: any traffic at all needs one
_MOST_MARGIN = 1.5
_FEWEST_LATENCIES = 20


class Needs:
    def __init__(self) -> None:
        self.traffic = TrafficLog()
        self.gauges = Gauges()
        self.fits: dict[Layout, CostFit] = {}
        self.sizes: dict[Layout, ReplicaSize] = {}
        self._margins = dict.fromkeys(Role, 1.0)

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
        outlook = Outlook(demand, policy.targets, start_seconds)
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
                need = self._with_margin(role, need, own, outlook, splits, elapsed / window)
            else:
                hold = getattr(policy, role).hold if policy.policy == "target" else Hold()
                replicas = sum(member.layout.replicas for member in own if member.state is GroupState.READY)
                seen = self.gauges.mean(role, min(window, 60))
                need = target_need(role, hold, seen, demand.held, replicas, layout, layouts)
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

    def _with_margin(
        self, role: Role, need: Need, own: Sequence[Member], outlook: Outlook, splits: bool, windows: float
    ) -> Need:
        """Corrects the model by the latencies: adds to a size that it thought enough, while targets are missed."""
        first, between = self.traffic.latencies(outlook.demand.seconds / 5)
        watched = [(between, outlook.targets.itl_p95)] * (role is Role.DECODE)
        watched += [(first, outlook.targets.ttft_p95)] * ((role is Role.PREFILL) == splits)
        misses = max(
            (
                float((seen > target).mean())
                for seen, target in watched
                if target and len(seen) >= _FEWEST_LATENCIES
            ),
            default=0.0,
        )
        margin = self._margins[role]
        ready = sum(need.worth[member.layout] for member in own if member.state is GroupState.READY)
        if misses <= ALLOWED_MISSES / 2 or need.warnings:
            margin -= 0.1 * windows
        elif misses > ALLOWED_MISSES and need.groups * margin <= ready:
            margin += 0.5 * windows
        margin = self._margins[role] = min(max(margin, 1), _MOST_MARGIN)
        if margin < 1.01:
            return need
        if margin == _MOST_MARGIN and misses > ALLOWED_MISSES:
            warning = f"{misses:.0%} of requests miss their target, though {role} has more than its load should need"
            need = need._replace(warnings=(*need.warnings, warning))
        return need._replace(
            groups=need.groups * margin, reason=f"{need.reason}, plus {margin - 1:.0%} for missed targets"
        )


def _at_the_extremes(role: Role, need: Need, demand: Demand, deployment: Deployment) -> Need:
    if demand.idle:
        return need._replace(groups=0.0, reason="no requests")
    if role is Role.PREFILL and deployment.router.remote_prefill == "never":
        return need._replace(groups=0.0, reason="router.remote_prefill is never")
    return need._replace(groups=max(need.groups, _SOME))
