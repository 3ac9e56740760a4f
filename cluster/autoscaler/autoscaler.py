"""The autoscaler's interface to the controller and the simulator."""

import logging
import math
import statistics
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from crossfeed.cluster.autoscaler.costs import CostFit
from crossfeed.cluster.autoscaler.demand import STALE_SECONDS
from crossfeed.cluster.autoscaler.estimator import NeedEstimator
from crossfeed.cluster.autoscaler.members import ReplicaSize, RoleNeed, ScalableGroup
from crossfeed.cluster.autoscaler.profile import LayoutProfile, Profile
from crossfeed.cluster.autoscaler.resize import Change, ResizePlan, ScalingHistory, cooldown_seconds
from crossfeed.cluster.autoscaler.spill import describe_spill
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.heartbeat import Heartbeat, TrafficReport
from crossfeed.core.protocol.roles import Role
from crossfeed.proto.admin_pb2 import AutoscalingStatus, ScalingDecision

log = logging.getLogger(__name__)

_STEPS_PER_HEARTBEAT = 4  # steps are sampled, so that a thousand ranks do not swamp the controller
_ASSESSMENTS_PER_WINDOW = 40
_DEFAULT_START_SECONDS = 60.0  # until a startup has been measured
_REWARN_SECONDS = 600.0  # for which a warning must have been absent to be logged again
_STEP_COST_KEYS = attrgetter("model", "engine", "dtype", "cache.dtype", "fp8_products", "speculation")


class Advice(NamedTuple):
    """The autoscaler's recommendation. Under `fixed`, and in a dry run, it asks for no change."""

    groups: Mapping[Role, int]  # once the switches are done
    switches: Sequence[tuple[str, Role]] = ()
    drains: Sequence[str] = ()  # the groups to drain, where a role shrinks
    status: AutoscalingStatus | None = None
    changes: Sequence[Change] = ()
    max_prefill_backlog: int | None = None  # for the routers, if the deployment leaves it to the policy


class Autoscaler:
    """Decides each role's number of groups. Times are Unix times, since minimums may depend on the time of day."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._estimator, self._history = NeedEstimator(), ScalingHistory()
        self._layouts: dict[str, Layout] = {}
        self._start_times: deque[float] = deque(maxlen=5)
        self._assessed: Mapping[Role, RoleNeed] = {}
        self._assessed_at = self._began = math.inf
        self._is_at_rest = False
        self._advised: list[tuple[str, Role, int]] = []
        self._decisions: deque[ScalingDecision] = deque(maxlen=20)
        self._counts: Counter[str] = Counter()
        self._warned_at: dict[str, float] = {}  # when each kind of warning last held

    def configure(self, deployment: Deployment) -> None:
        """Takes a new deployment. The fitted step costs stay, unless a key that affects them has changed."""
        if _STEP_COST_KEYS(deployment) != _STEP_COST_KEYS(self._deployment):
            self._estimator.fits.clear()
        if deployment != self._deployment:
            self._deployment, self._assessed = deployment, {}
            self._history.reset()

    def observe_traffic(self, now: float, traffic: TrafficReport, router: str = "") -> None:
        self._estimator.traffic.add(now, traffic, router)

    def observe_heartbeat(self, now: float, group: str, replica: int, heartbeat: Heartbeat) -> None:
        """Records the heartbeat of a replica's driver rank."""
        self._estimator.gauges.add(now, group, replica, heartbeat)
        if heartbeat.step_costs and (layout := self._layouts.get(group)):
            if layout not in self._estimator.fits:
                self._estimator.fits[layout] = CostFit()
            stride = math.ceil(len(heartbeat.step_costs) / _STEPS_PER_HEARTBEAT)
            self._estimator.fits[layout].add(now, heartbeat.step_costs[::stride])

    def observe_start(self, seconds: float) -> None:
        """Records a group's startup time, from its creation until it was ready."""
        self._start_times.append(seconds)

    def advise(self, now: float, groups: Sequence[ScalableGroup], wanted: Mapping[Role, int]) -> Advice:
        """Returns the advice. `groups` are oldest first, and `wanted` are the desired counts."""
        policy, traffic = self._deployment.autoscaling, self._estimator.traffic
        self._layouts = {group.name: group.layout for group in groups if group.size}
        self._estimator.observe_sizes(groups)
        self._began = min(self._began, now)
        traffic.trim(self._window)
        if policy.policy == "fixed":
            return Advice(wanted)

        stale = self._estimator.gauges.sample(now, groups, self._window)
        routers_report = now - traffic.reported_at <= STALE_SECONDS
        plan = ResizePlan(now, self._deployment, groups, wanted, self._start_seconds)
        serving = list(Role) if self._deployment.router.remote_prefill == "always" else [Role.DECODE]
        plan.enforce_bounds(serving if routers_report and traffic.held else ())
        if stale or not routers_report:
            self._history.reset()
            self._assessed = {}
            reason = (
                f"holding the size: no metrics from {', '.join(stale) if routers_report else 'any router'}"
            )
            warnings = [reason] if now - self._began > STALE_SECONDS else []
        else:
            needs = self._assess(now, groups)
            plan.follow(needs, self._history, self._window)
            self._is_at_rest = plan.is_at_rest(needs)
            reason = "; ".join(
                f"{role} needs {need.groups:.1f} groups: {need.reason}"
                for role, need in needs.items()
                if role is Role.DECODE or policy.bounds(role, self._deployment.prefill.groups)[-1]
            )
            warnings = [*dict.fromkeys(w for need in needs.values() for w in need.warnings), *plan.warnings]

        if (backlog := self._estimator.advised_backlog(self._deployment)) is not None:
            reason += f"; {describe_spill(backlog)}"
        self._record(now, plan.changes, warnings)
        status = AutoscalingStatus(
            policy=policy.policy,
            dry_run=policy.dry_run,
            prefill_groups=plan.groups[Role.PREFILL],
            decode_groups=plan.groups[Role.DECODE],
            reason=reason,
            decisions=self._decisions,
            decision_counts=self._counts,
            warnings=warnings,
        )
        if policy.dry_run:
            return Advice(wanted, status=status)
        return Advice(plan.groups, plan.switches, plan.drains, status, plan.changes, backlog)

    def skip_idle(self, now: float, seconds: int) -> int:
        """For the simulator: passes up to `seconds` without requests, if no advice could change. Returns how many.

        It goes from one assessment to just before another, so that later ones keep their times.
        """
        estimator, window = self._estimator, self._window
        period = math.ceil(window / _ASSESSMENTS_PER_WINDOW)
        seconds -= (seconds + 1) % period
        if seconds <= 0 or now != self._assessed_at or not (self._is_at_rest and estimator.is_sparse(window)):
            return 0
        estimator.traffic.add_idle(seconds, window)
        estimator.gauges.add_idle(now, seconds, window)
        return seconds

    def _profiled_size(self, layout: Layout) -> ReplicaSize:
        """A profile has one size for a layout: decode's, with prefill's token budget."""
        budget = self._estimator.size(Role.PREFILL, layout).max_step_tokens
        return self._estimator.size(Role.DECODE, layout)._replace(max_step_tokens=budget)

    def profile(self, kv_bytes_per_token: float, link_bytes_per_second: float | None) -> Profile:
        """Returns the measured costs, for the simulator. Raises SetupError if too few steps have been measured."""
        fits = self._estimator.fits
        layouts = [
            LayoutProfile.of(layout, self._profiled_size(layout), costs, fit.saw_peers, fit)
            for layout, fit in fits.items()
            if (costs := fit.model(fresh=True))
        ]
        if not layouts:
            raise SetupError("too few steps have been measured; send the cluster some requests first")
        return Profile(
            model=self._deployment.model,
            start_seconds=statistics.median(self._start_times) if self._start_times else None,
            kv_bytes_per_token=kv_bytes_per_token,
            link_bytes_per_second=link_bytes_per_second or None,
            layouts=layouts,
        )

    @property
    def _start_seconds(self) -> float:
        measured = statistics.median(self._start_times) if self._start_times else _DEFAULT_START_SECONDS
        return self._deployment.autoscaling.start_time or max(measured, 1.0)

    @property
    def _window(self) -> float:
        policy = self._deployment.autoscaling
        return policy.window or (min(max(self._start_seconds, 60), 900) if policy.policy == "slo" else 60)

    def _assess(self, now: float, groups: Sequence[ScalableGroup]) -> Mapping[Role, RoleNeed]:
        policy, elapsed = self._deployment.autoscaling, now - self._assessed_at if self._assessed else 0.0
        if not self._assessed or not 0 <= elapsed < self._window / _ASSESSMENTS_PER_WINDOW:
            self._assessed = self._estimator.assess(
                self._deployment, groups, self._window, self._start_seconds, elapsed
            )
            self._assessed_at = now
            keep = (
                policy.grow.after,
                policy.shrink.after,
                cooldown_seconds(policy.shrink, self._start_seconds),
            )
            self._history.record_needs(now, self._assessed, max(keep))
        return self._assessed

    def _record(self, now: float, changes: Sequence[Change], warnings: Sequence[str]) -> None:
        """Logs new decisions and warnings. Advice that is not followed repeats every round, but is one decision."""
        prefix = "autoscaler (dry run)" if self._deployment.autoscaling.dry_run else "autoscaler"
        for action, role, count, reason in changes:
            if (action, role, count) not in self._advised:
                log.info("%s: %s, to %d %s groups: %s", prefix, action, count, role, reason)
                self._decisions.append(
                    ScalingDecision(time=now, action=action, role=role, groups=count, reason=reason)
                )
                self._counts[action] += 1
        self._advised = [change[:3] for change in changes]
        kinds = {"".join(filter(str.isalpha, warning)): warning for warning in warnings}  # their figures vary
        for kind, warning in kinds.items():
            if kind not in self._warned_at:
                log.warning("%s: %s", prefix, warning)
        since = now - max(_REWARN_SECONDS, self._window)
        self._warned_at = {kind: at for kind, at in self._warned_at.items() if at > since}
        self._warned_at |= dict.fromkeys(kinds, now)
