"""Simulated time, and the step loop of the replicas that step together."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from crossfeed.cluster.autoscaler.costs import StepModel
from crossfeed.cluster.simulator.replica import SimulatedReplica
from crossfeed.core.protocol.heartbeat import StepCost
from crossfeed.core.scheduler.sequence import ScheduledBatch


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def call_at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (time, next(self._order), action))

    def advance(self) -> None:
        self.now, _, action = heapq.heappop(self._due)
        action()


_MAX_RUN_STEPS = 64  # steps, over which the contexts are taken as constant

_Shape = tuple[int, int, int, int]  # the arguments of StepModel.seconds


class StepLoop:
    """Steps that only decode are taken as one run, which is cut short if a command comes."""

    def __init__(
        self,
        clock: Clock,
        replicas: Sequence[SimulatedReplica],
        costs: StepModel,
        report: Callable[[SimulatedReplica], None],
    ) -> None:
        self.replicas = replicas
        self._clock, self._costs, self._report = clock, costs, report
        self._batches: list[ScheduledBatch] = []  # of a single step in progress
        self._steps = 0  # in progress; 0 while it sleeps
        self._began = self._step_seconds = 0.0
        self._timer = math.inf

    def wake(self, at: float) -> None:
        """Makes the loop read its inboxes at the first end of a step from `at` on."""
        if self._steps:
            self._steps = min(self._steps, max(math.ceil((at - self._began) / self._step_seconds), 1))
            at = max(self._began + self._steps * self._step_seconds, self._clock.now)
        if at < self._timer:
            self._timer = at
            self._clock.call_at(at, partial(self._on_timer, at))

    def _on_timer(self, at: float) -> None:
        if at != self._timer:
            return
        self._timer = -math.inf  # what the reports bring back is read in this same turn
        if self._batches:
            for replica, plan in zip(self.replicas, self._batches, strict=True):
                replica.commit(plan)
        elif self._steps:
            for replica in self.replicas:
                replica.scheduler.skip_steps(self._steps)
        self._batches, self._steps = [], 0
        for replica in self.replicas:
            self._report(replica)
        next_pull = min([replica.prepare(at) for replica in self.replicas])
        self._begin(at)
        for replica in self.replicas:
            if replica.scheduler.events:
                self._report(replica)
        self._timer = math.inf
        self.wake(at if any(replica.inbox for replica in self.replicas) else min(next_pull, self._end))

    @property
    def _end(self) -> float:
        return self._began + self._steps * self._step_seconds if self._steps else math.inf

    def _begin(self, now: float) -> None:
        steady = [r.scheduler.steady_steps(1 if r.draining else _MAX_RUN_STEPS) for r in self.replicas]
        steps = min(steady)[0]
        if steps:
            shapes = [(0, 0, decodes, context + decodes * (steps // 2)) for _, decodes, context in steady]
        else:
            self._batches = [replica.scheduler.plan() for replica in self.replicas]
            shapes = list(map(_shape, self._batches))
        times = [self._costs.seconds(*shape) if shape[0] or shape[2] else 0.0 for shape in shapes]
        if not (seconds := max(times)):
            self._batches = []
            return
        self._began, self._steps, self._step_seconds = now, steps or 1, max(seconds, 1e-6)
        busiest = times.index(seconds)
        prompt_tokens, pairs, decodes, context = shapes[busiest]
        self.replicas[busiest].step_costs.append(StepCost(seconds, prompt_tokens, decodes, context, pairs))


def _shape(plan: ScheduledBatch) -> _Shape:
    pairs = sum([work.length * (work.position + work.length // 2) for work in plan.chunks])
    decodes = len(plan.decodes)
    return plan.tokens - decodes, pairs, decodes, sum([work.position for work in plan.decodes]) + decodes
