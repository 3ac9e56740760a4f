"""What the controller and the simulator talk to."""

import logging
import math
import statistics
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from crossfeed.cluster.autoscaler.costs import CostFit
from crossfeed.cluster.autoscaler.demand import SILENCE
from crossfeed.cluster.autoscaler.members import Need, ScalableGroup
from crossfeed.cluster.autoscaler.needs import Needs
from crossfeed.cluster.autoscaler.profile import LayoutProfile, Profile
from crossfeed.cluster.autoscaler.resize import Change, Resize, Steadiness
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.heartbeat import Heartbeat, TrafficReport
from crossfeed.core.protocol.roles import Role
from crossfeed.proto.admin_pb2 import AutoscalingStatus, ScalingDecision

log = logging.getLogger(__name__)

_STEPS_PER_PULSE = 4  # a sample, so that a thousand ranks do not swamp the controller
_ASSESSMENTS_PER_WINDOW = 40
_ASSUMED_START = 60.0  # seconds, until one has been measured
_COSTLY_KEYS = attrgetter("model", "engine", "dtype", "cache.dtype", "fp8_products", "speculation")


class Advice(NamedTuple):
    """Under `fixed`, and in a dry run, it asks for no change."""

    groups: Mapping[Role, int]  # once the switches are done
    switches: Sequence[tuple[str, Role]] = ()
    drains: Sequence[str] = ()  # the groups to give up, where a role shrinks
    status: AutoscalingStatus | None = None
    changes: Sequence[Change] = ()


class Autoscaler:
    """Times are seconds since 1970, since minimums may depend on the time of day."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._needs, self._past = Needs(), Steadiness()
        self._layouts: dict[str, Layout] = {}
        self._starts: deque[float] = deque(maxlen=5)
        self._assessed: Mapping[Role, Need] = {}
        self._assessed_at = self._began = math.inf
        self._advised: list[tuple[str, Role, int]] = []
        self._decisions: deque[ScalingDecision] = deque(maxlen=20)
        self._counts: Counter[str] = Counter()
        self._warned: set[str] = set()

    def configure(self, deployment: Deployment) -> None:
        """Takes a new policy. The fitted costs stay, unless the steps will be different ones."""
        if _COSTLY_KEYS(deployment) != _COSTLY_KEYS(self._deployment):
            self._needs.fits.clear()
        if deployment != self._deployment:
            self._deployment, self._assessed = deployment, {}
            self._past.interrupt()

    def observe_traffic(self, now: float, traffic: TrafficReport, router: str = "") -> None:
        self._needs.traffic.add(now, traffic, router)

    def observe_heartbeat(self, now: float, group: str, replica: int, pulse: Heartbeat) -> None:
        """Takes the pulses of each replica's first rank."""
        self._needs.gauges.add(now, group, replica, pulse)
        if pulse.step_costs and (layout := self._layouts.get(group)):
            if layout not in self._needs.fits:
                self._needs.fits[layout] = CostFit()
            stride = math.ceil(len(pulse.step_costs) / _STEPS_PER_PULSE)
            self._needs.fits[layout].add(now, pulse.step_costs[::stride])

    def observe_start(self, seconds: float) -> None:
        """From asking for a group to its being ready."""
        self._starts.append(seconds)

    def advise(self, now: float, members: Sequence[ScalableGroup], wanted: Mapping[Role, int]) -> Advice:
        """`members` are oldest first, and `wanted` is what the controller aims for now."""
        policy, traffic = self._deployment.autoscaling, self._needs.traffic
        self._layouts = {member.name: member.layout for member in members if member.size}
        self._needs.sizes |= {member.layout: member.size for member in members if member.size}
        self._began = min(self._began, now)
        traffic.forget(self._window)
        if policy.policy == "fixed":
            return Advice(wanted)

        unheard = self._needs.gauges.sample(now, members, self._window)
        routers_heard = now - traffic.heard_at <= SILENCE
        resize = Resize(now, self._deployment, members, wanted, self._start_seconds)
        serving = list(Role) if self._deployment.router.remote_prefill == "always" else [Role.DECODE]
        resize.keep_bounds(serving if routers_heard and traffic.held else ())
        if unheard or not routers_heard:
            self._past.interrupt()
            self._assessed = {}
            reason = (
                f"holding the size: no metrics from {', '.join(unheard) if routers_heard else 'any router'}"
            )
            warnings = [reason] if now - self._began > SILENCE else []
        else:
            needs = self._assess(now, members)
            resize.follow(needs, self._past, self._window)
            reason = "; ".join(
                f"{role} needs {need.groups:.1f} groups: {need.reason}"
                for role, need in needs.items()
                if role is Role.DECODE or policy.bounds(role, self._deployment.prefill.groups)[-1]
            )
            warnings = [*dict.fromkeys(w for need in needs.values() for w in need.warnings), *resize.warnings]

        self._record(now, resize.changes, warnings)
        status = AutoscalingStatus(
            policy=policy.policy,
            dry_run=policy.dry_run,
            prefill_groups=resize.groups[Role.PREFILL],
            decode_groups=resize.groups[Role.DECODE],
            reason=reason,
            decisions=self._decisions,
            decision_counts=self._counts,
            warnings=warnings,
        )
        if policy.dry_run:
            return Advice(wanted, status=status)
        return Advice(resize.groups, resize.switches, resize.drains, status, resize.changes)

    def profile(self, kv_bytes_per_token: float, link_bytes_per_second: float | None) -> Profile:
        """What has been measured, for the simulator. Raises SetupError if that is too little."""
        fits = self._needs.fits
        layouts = [
            LayoutProfile.of(layout, self._needs.sizes[layout], costs, fit.saw_peers, fit)
            for layout, fit in fits.items()
            if (costs := fit.model(fresh=True))
        ]
        if not layouts:
            raise SetupError("too few steps have been measured; send the cluster some requests first")
        return Profile(
            model=self._deployment.model,
            start_seconds=statistics.median(self._starts) if self._starts else None,
            kv_bytes_per_token=kv_bytes_per_token,
            link_bytes_per_second=link_bytes_per_second or None,
            layouts=layouts,
        )

    @property
    def _start_seconds(self) -> float:
        measured = statistics.median(self._starts) if self._starts else _ASSUMED_START
        return self._deployment.autoscaling.start_time or max(measured, 1.0)

    @property
    def _window(self) -> float:
        policy = self._deployment.autoscaling
        return policy.window or (min(max(self._start_seconds, 60), 900) if policy.policy == "slo" else 60)

    def _assess(self, now: float, members: Sequence[ScalableGroup]) -> Mapping[Role, Need]:
        policy, elapsed = self._deployment.autoscaling, now - self._assessed_at if self._assessed else 0.0
        if not self._assessed or not 0 <= elapsed < self._window / _ASSESSMENTS_PER_WINDOW:
            self._assessed = self._needs.assess(
                self._deployment, members, self._window, self._start_seconds, elapsed
            )
            self._assessed_at = now
            self._past.note(now, self._assessed, max(policy.grow.after, policy.shrink.after))
        return self._assessed

    def _record(self, now: float, changes: Sequence[Change], warnings: Sequence[str]) -> None:
        """Advice that is not followed comes again every round, but is one decision."""
        prefix = "autoscaler (dry run)" if self._deployment.autoscaling.dry_run else "autoscaler"
        for action, role, groups, reason in changes:
            if (action, role, groups) not in self._advised:
                log.info("%s: %s, to %d %s groups: %s", prefix, action, groups, role, reason)
                self._decisions.append(
                    ScalingDecision(time=now, action=action, role=role, groups=groups, reason=reason)
                )
                self._counts[action] += 1
        self._advised = [change[:3] for change in changes]
        kinds = {"".join(filter(str.isalpha, warning)): warning for warning in warnings}  # their figures vary
        for kind in kinds.keys() - self._warned:
            log.warning("%s: %s", prefix, kinds[kind])
        self._warned = set(kinds)
