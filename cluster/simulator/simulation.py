"""Replays a trace through one router, the replicas' schedulers and the autoscaler."""

import math
from collections import Counter
from typing import cast

import numpy as np

from crossfeed.cluster.autoscaler import Autoscaler
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.router.policy.flight import Flight
from crossfeed.cluster.router.policy.order import ChildRequest
from crossfeed.cluster.router.policy.router_core import RouterCore
from crossfeed.cluster.simulator.clock import Clock
from crossfeed.cluster.simulator.groups import MODEL, SimulatedGroup, SimulatedGroups
from crossfeed.cluster.simulator.hardware import Hardware
from crossfeed.cluster.simulator.outcome import Outcome, Size
from crossfeed.cluster.simulator.replica import SimulatedReplica
from crossfeed.cluster.simulator.scheduler import TOKEN
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.errors import RequestError
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Capability, Role
from crossfeed.core.protocol.sampling import SamplingParams


def layouts_in_use(deployment: Deployment) -> list[Layout]:
    policy, prefill = deployment.autoscaling, deployment.prefill
    splits = prefill.groups or (policy.acts and policy.bounds(Role.PREFILL, 0)[-1])
    return list(dict.fromkeys([deployment.decode.layout, *[prefill.layout] * bool(splits)]))


class Simulation:
    def __init__(self, deployment: Deployment, trace: Trace, hardware: Hardware) -> None:
        # A dry run is how a live cluster tries a policy. Here, trying it means following it.
        policy = deployment.autoscaling.model_copy(update={"dry_run": False})
        self._deployment = deployment = deployment.model_copy(update={"autoscaling": policy})
        self._trace = trace
        self._max_context = min(hardware.profile(layout).max_context for layout in layouts_in_use(deployment))
        self._clock = Clock()
        self._router = RouterCore()
        self._groups = SimulatedGroups(self._clock, deployment, hardware, self._report)
        self._autoscaler = Autoscaler(deployment)
        self._autoscaler.observe_start(self._groups.start_seconds)
        self._flights: dict[int, Flight] = {}  # by their place in the trace, which is also their seed
        self._arrived = self._ended = 0
        self._errors: Counter[str] = Counter()
        self._warnings: dict[str, str] = {}
        arrivals = np.array([request.time for request in trace.requests], float)
        self._outcome = Outcome(deployment, arrivals, arrivals * math.nan, arrivals * math.nan)

    def run(self, max_misses: float = math.inf) -> Outcome:
        """Stops early, with a partial outcome, once more than `max_misses` requests have missed."""
        outcome, clock, requests = self._outcome, self._clock, self._trace.requests
        self._tick()
        clock.call_at(requests[0].time, self._arrive)
        while self._ended < len(requests) and outcome.misses <= max_misses:
            clock.advance()
        outcome.seconds = clock.now
        outcome.warnings = [f"{count:,} failed: {cause}" for cause, count in self._errors.items()]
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
        order = ChildRequest(
            MODEL, prompt, SamplingParams(max_tokens=requests[index].output_tokens, seed=index)
        )
        try:
            self._flights[index] = self._router.open(order, self._clock.now)
        except RequestError as error:
            self._fail(str(error))
        self._carry_out()

    def _report(self, replica: SimulatedReplica) -> None:
        if known := self._router.fleet.replicas.get(replica.name):
            bulletin, skipped = replica.bulletin()
            for request, tokens in skipped:
                flight = self._flights.get(request.sampling.seed)
                if flight and flight.attempt and flight.attempt.id == request.id:
                    flight.answer += [TOKEN] * tokens
            self._router.hear(known, bulletin, self._clock.now)
            self._carry_out()

    def _carry_out(self) -> None:
        for known, command in self._router.take_commands():
            replica, stepper = self._groups.by_name[known.name]
            replica.inbox.append(command)
            stepper.wake(self._clock.now)
        for flight in self._router.take_changed():
            if flight.ending is not None:
                self._end(flight)

    def _end(self, flight: Flight) -> None:
        del self._flights[index := flight.order.sampling.seed]
        if isinstance(flight.ending, RequestError) or flight.first_token_at is None:
            return self._fail(str(flight.ending))
        outcome, targets = self._outcome, self._deployment.autoscaling.targets
        gaps = flight.generated - 1
        first = outcome.first_token[index] = flight.first_token_at - flight.opened_at
        between = (flight.last_token_at - flight.first_token_at) / gaps if gaps else math.nan
        outcome.inter_token[index] = between
        outcome.cached_tokens += flight.cached_tokens or 0
        outcome.misses += first > (targets.ttft_p95 or math.inf) or between > (targets.itl_p95 or math.inf)
        self._ended += 1

    def _fail(self, cause: str) -> None:
        self._errors[cause] += 1
        self._outcome.misses += 1
        self._ended += 1

    def _tick(self) -> None:
        now = self._clock.now
        self._clock.call_at(now + 1, self._tick)
        self._scale(now)
        if self._groups.settle(self._is_empty):
            self._publish(now)
        self._router.tick(now)
        self._carry_out()

    def _scale(self, now: float) -> None:
        traffic, date = self._router.take_traffic(now), self._trace.started + now
        if not (now and self._deployment.autoscaling.acts):
            return
        self._autoscaler.observe_traffic(date, traffic)
        for group in self._groups:
            for index, replica in enumerate(group.replicas.values()):
                self._autoscaler.observe_heartbeat(date, group.name, index, replica.pulse())
        advice = self._autoscaler.advise(date, self._groups.members, self._groups.wanted)
        self._groups.follow(advice)
        self._outcome.decisions += [(now, change) for change in advice.changes]
        for warning in advice.status.warnings if advice.status else ():
            self._warnings.setdefault("".join(filter(str.isalpha, warning)), f"at {now:,.0f} s: {warning}")

    def _is_empty(self, group: SimulatedGroup) -> bool:
        return not any(self._router.fleet.replicas[name].requests for name in group.replicas)

    def _publish(self, now: float) -> None:
        specs = [group.spec for group in self._groups]
        self._router.configure(self._deployment.router, {MODEL: set(Capability)}, specs, now)
        for name, known in self._router.fleet.replicas.items():
            if not known.connected:
                self._report(self._groups.by_name[name][0])
        ranks = [sum(group.profile.ranks for group in self._groups if group.role is role) for role in Role]
        if not self._outcome.sizes or list(self._outcome.sizes[-1][1:]) != ranks:
            self._outcome.sizes.append(Size(now, *ranks))
