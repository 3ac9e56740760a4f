"""Replays a trace through one router, the replicas' schedulers and the autoscaler."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from crossfeed.cluster.autoscaler import Autoscaler
from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.cluster.autoscaler.resize import Change
from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.router.policy.replica_registry import ReplicaRegistry, ServedModel
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.router.policy.router_core import RouterCore
from crossfeed.cluster.simulator.groups import MODEL, SimulatedGroup, SimulatedGroups
from crossfeed.cluster.simulator.hardware import Hardware
from crossfeed.cluster.simulator.paging import Paging
from crossfeed.cluster.simulator.replica import SimulatedReplica
from crossfeed.cluster.simulator.scheduler import TOKEN
from crossfeed.cluster.simulator.step_loop import Clock
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.protocol.roles import Role
from crossfeed.core.protocol.sampling import SamplingParams

_MAX_QUEUE_GROWTH = 0.05  # seconds of TTFT a second, which is the share by which arrivals exceed capacity
_MAX_DAYS = 90  # of a trace: much later, a float is too coarse to order the events within a step


class ClusterSize(NamedTuple):
    """The number of ranks from this time on, whether starting, serving or draining."""

    time: float
    prefill: int
    decode: int


@dataclass
class Outcome:
    """What a simulation found. Each array has a value for each request, which is NaN for one that failed."""

    deployment: Deployment
    arrivals: Floats
    first_token: Floats
    inter_token: Floats  # the mean of its gaps; NaN too for an output of one token
    queued: Floats  # the part of `first_token` before a replica admitted it
    seconds: float = 0.0
    ended: int = 0  # fewer than all, if the run stopped early
    refused: int = 0
    misses: int = 0  # requests that failed, or missed a target
    cached_tokens: int = 0
    sizes: list[ClusterSize] = field(default_factory=list)
    # By time, the share of the KV cache that requests hold.
    kv_use: dict[float, dict[Role, float]] = field(default_factory=dict)
    decisions: list[tuple[float, Change]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def slo_attainment(self) -> float:
        return 1 - self.misses / len(self.arrivals)

    @property
    def miss_rate(self) -> float:
        """Among the requests that ended."""
        return self.misses / max(self.ended, 1)

    def peak_kv_use(self, role: Role) -> float:
        return max(use[role] for use in self.kv_use.values())

    @property
    def meets_targets(self) -> bool:
        return self.misses <= ALLOWED_MISSES * len(self.arrivals) and not self.is_overloaded

    @property
    def is_overloaded(self) -> bool:
        """Whether TTFT still climbs as the trace ends, so that a longer trace would miss any target."""
        quarter = self.arrivals[-1] / 4
        _, *later = np.split(self.first_token, np.searchsorted(self.arrivals, quarter * np.arange(1, 4)))
        medians = np.array([percentile(part, 0.5) for part in later], float)
        rises = np.diff(medians)
        return bool(rises.min() > 0 and rises.mean() > _MAX_QUEUE_GROWTH * quarter)

    @property
    def failed(self) -> int:
        return int(np.isnan(self.first_token).sum())

    @property
    def gpu_hours(self) -> float:
        ends = [size.time for size in self.sizes[1:]] + [self.seconds]
        spans = zip(self.sizes, ends, strict=True)
        return sum((size.prefill + size.decode) * (end - size.time) for size, end in spans) / 3600

    @property
    def peak_gpus(self) -> int:
        return max(size.prefill + size.decode for size in self.sizes)


def percentile(values: Floats, fraction: float) -> float | None:
    known = values[~np.isnan(values)]
    return float(np.quantile(known, fraction)) if len(known) else None


def check_duration(trace: Trace) -> None:
    if (days := trace.requests[-1].time / 86400) > _MAX_DAYS:
        raise SetupError(
            f"the requests span {days:,.1f} days, and the limit is {_MAX_DAYS} days: "
            "raise --speed or --rate, or shorten the traffic"
        )


class Simulation:
    def __init__(self, deployment: Deployment, trace: Trace, hardware: Hardware) -> None:
        # A dry run is how a live cluster tries a policy. Here, trying it means following it.
        policy = deployment.autoscaling.model_copy(update={"dry_run": False})
        self._deployment = deployment = deployment.model_copy(update={"autoscaling": policy})
        self._trace = trace
        self._clock = Clock()
        self._registry = ReplicaRegistry()
        self._router, self._router_settings = RouterCore(self._registry), deployment.router
        self._groups = SimulatedGroups(self._clock, deployment, hardware, Paging.of(trace), self._report)
        self._frontend_seconds = hardware.frontend_seconds
        self._max_context = min(model.size.max_context for model in self._groups.models.values())
        self._autoscaler = Autoscaler(deployment)
        self._autoscaler.observe_start(self._groups.start_seconds)
        self._arrived = self._ended = 0
        self._errors: Counter[str] = Counter()
        self._warnings: dict[str, str] = {}
        arrivals = np.array([request.time for request in trace.requests], float)
        self._outcome = Outcome(
            deployment, arrivals, arrivals * math.nan, arrivals * math.nan, arrivals * math.nan
        )

    def run(self, max_misses: float = math.inf) -> Outcome:
        """Replays the trace. Stops early, with a partial outcome, once more than `max_misses` requests have missed."""
        outcome, clock, requests = self._outcome, self._clock, self._trace.requests
        self._tick()
        clock.call_at(requests[0].time, self._arrive)
        while self._ended < len(requests) and outcome.misses <= max_misses:
            clock.advance()
        outcome.seconds, outcome.ended, outcome.refused = clock.now, self._ended, self._errors.total()
        outcome.warnings = [f"{count:,} failed: {cause}" for cause, count in self._errors.items()]
        if outcome.is_overloaded:
            outcome.warnings.append("the queue keeps growing: requests arrive faster than they are served")
        outcome.warnings += self._warnings.values()
        return outcome

    def _arrive(self) -> None:
        index, requests = self._arrived, self._trace.requests
        self._arrived += 1
        if self._arrived < len(requests):
            self._clock.call_at(requests[self._arrived].time, self._arrive)
        if requests[index].prompt_tokens + requests[index].output_tokens > self._max_context:
            return self._fail(f"longer than the context of {self._max_context:,} tokens")
        prompt = cast(list[int], self._trace.plain_prompt(index))  # routing takes an array too
        sampling = SamplingParams(max_tokens=requests[index].output_tokens)
        self._router.add_request(ChildRequest(MODEL, prompt, sampling, index=index), self._clock.now)
        self._flush()

    def _report(self, replica: SimulatedReplica) -> None:
        if known := self._registry.replicas.get(replica.name):
            update, skipped = replica.take_update()
            for request_id, tokens in skipped:
                if request := self._router.find(request_id):
                    request.output_ids += [TOKEN] * tokens
            self._router.on_update(known, update, self._clock.now)
            self._flush()

    def _flush(self) -> None:
        for known, command in self._router.take_commands():
            replica, step_loop = self._groups.by_name[known.name]
            replica.inbox.append((self._clock.now, command))
            step_loop.wake(self._clock.now)
        for request in self._router.take_changed():
            if request.outcome is not None:
                self._end(request)

    def _end(self, request: ChildRequest) -> None:
        if isinstance(request.outcome, RequestError) or request.first_token_at is None:
            return self._fail(str(request.outcome))
        outcome, targets = self._outcome, self._deployment.autoscaling.targets
        gaps = request.num_generated - 1
        ttft = request.first_token_at - request.added_at + self._frontend_seconds
        outcome.first_token[request.index] = ttft
        itl = (request.last_token_at - request.first_token_at) / gaps if gaps else math.nan
        outcome.inter_token[request.index] = itl
        outcome.queued[request.index] = request.ttft.queue
        outcome.cached_tokens += request.cached_tokens or 0
        outcome.misses += ttft > (targets.ttft_p95 or math.inf) or itl > (targets.itl_p95 or math.inf)
        self._ended += 1

    def _fail(self, cause: str) -> None:
        self._errors[cause] += 1
        self._outcome.misses += 1
        self._ended += 1

    def _tick(self) -> None:
        now = self._clock.now
        settings = self._router_settings
        self._scale(now)
        if changed := self._groups.settle(self._is_empty) or self._router_settings != settings:
            self._publish(now)
        self._router.tick(now)
        self._outcome.kv_use[now] = {role: self._kv_use(role) for role in Role}
        self._flush()
        self._clock.call_at(now + 1 + (0 if changed else self._skip_idle(now)), self._tick)

    def _skip_idle(self, now: float) -> int:
        """Returns how many ticks before the next arrival can be left out."""
        requests = self._trace.requests
        if not self._ended == self._arrived < len(requests):
            return 0
        seconds = max(math.ceil(requests[self._arrived].time - now) - 2, 0)
        if self._deployment.autoscaling.acts:
            seconds = self._autoscaler.skip_idle(self._trace.started + now, seconds)
        self._router.take_traffic(now + seconds)  # so that the next report covers one second
        return seconds

    def _kv_use(self, role: Role) -> float:
        pools = [
            each.scheduler.pool
            for group in self._groups
            if group.role is role
            for each in group.replicas.values()
        ]
        return sum([pool.held / pool.size for pool in pools]) / len(pools) if pools else 0.0

    def _scale(self, now: float) -> None:
        traffic, date = self._router.take_traffic(now), self._trace.started + now
        if not (now and self._deployment.autoscaling.acts):
            return
        self._autoscaler.observe_traffic(date, traffic)
        for group in self._groups:
            for index, replica in enumerate(group.replicas.values()):
                self._autoscaler.observe_heartbeat(date, group.name, index, replica.heartbeat())
        advice = self._autoscaler.advise(date, self._groups.members, self._groups.wanted)
        self._groups.follow(advice)
        self._router_settings = self._deployment.router.with_default_backlog(advice.max_prefill_backlog)
        self._outcome.decisions += [(now, change) for change in advice.changes]
        for warning in advice.status.warnings if advice.status else ():
            self._warnings.setdefault("".join(filter(str.isalpha, warning)), f"at {now:,.0f} s: {warning}")

    def _is_empty(self, group: SimulatedGroup) -> bool:
        return not any(self._registry.replicas[name].requests for name in group.replicas)

    def _publish(self, now: float) -> None:
        specs = [group.spec for group in self._groups]
        self._router.configure(self._router_settings, [ServedModel(id=MODEL)], specs, now)
        for name, known in self._registry.replicas.items():
            if not known.connected:
                self._report(self._groups.by_name[name][0])
        ranks = [
            sum(group.model.layout.ranks for group in self._groups if group.role is role) for role in Role
        ]
        if not self._outcome.sizes or list(self._outcome.sizes[-1][1:]) != ranks:
            self._outcome.sizes.append(ClusterSize(now, *ranks))
