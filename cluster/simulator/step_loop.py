"""Simulated time, and the step loop of the replicas that step together."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from crossfeed.cluster.simulator.hardware import StepTimer
from crossfeed.cluster.simulator.replica import SimulatedReplica
from crossfeed.core.protocol.heartbeat import StepCost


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


_MAX_RUN_STEPS = 64  # over which the contexts are taken as constant
_ROUNDING = 1e-6  # of a step: a command that arrives exactly as a step begins makes the next step's plan


class StepLoop:
    """Steps that only decode are taken as one run, which is cut short if a command comes.

    A replica's scheduler runs only when that replica has something to decide, whatever its peers compute.
    """

    def __init__(
        self,
        clock: Clock,
        replicas: Sequence[SimulatedReplica],
        step_seconds: StepTimer,
        report: Callable[[SimulatedReplica], None],
        async_scheduling: bool,
    ) -> None:
        self.replicas, self._async_scheduling = replicas, async_scheduling
        self._clock, self._timer_of_steps, self._report = clock, step_seconds, report
        self._steps = 0  # in progress; 0 while it sleeps
        self._began = self._step_seconds = 0.0
        self._timer = math.inf

    def wake(self, at: float) -> None:
        """Makes the loop read its inboxes at the first end of a step from `at` on."""
        if self._steps and at < math.inf:
            self._steps = min(self._steps, max(math.ceil((at - self._began) / self._step_seconds), 1))
            at = max(self._began + self._steps * self._step_seconds, self._clock.now)
        if at < self._timer:
            self._timer = at
            self._clock.call_at(at, partial(self._on_timer, at))

    def _on_timer(self, at: float) -> None:
        if at != self._timer:
            return
        self._timer = -math.inf  # what the reports bring back is read in this same turn
        steps, self._steps, replicas = self._steps, 0, self.replicas
        for replica in replicas:
            replica.steps_left -= steps
        ended = [replica for replica in replicas if replica.steps_left <= 0 or replica.draining]
        for replica in ended:
            replica.catch_up()
            self._report(replica)
        is_ahead = steps and self._async_scheduling
        planned_at = at - self._step_seconds * (1 - _ROUNDING) if is_ahead else at
        for replica in replicas:
            if replica.has_commands_by(planned_at) or replica.wakes_at <= at or replica in ended:
                replica.plan(at, planned_at)
                if replica.scheduler.events or replica not in ended:
                    self._report(replica)
        self._begin(at)
        self._timer = math.inf
        due = min([at if replica.inbox else replica.wakes_at for replica in replicas])
        self.wake(min(due, self._began + self._steps * self._step_seconds) if self._steps else due)

    def _begin(self, now: float) -> None:
        if not (busy := [replica for replica in self.replicas if replica.work]):
            return
        steps = min(int(min([replica.steps_left for replica in busy])), _MAX_RUN_STEPS)
        work = [replica.work_over(steps) for replica in busy]
        self._began, self._steps, self._step_seconds = now, steps, max(self._timer_of_steps(work), 1e-6)
        tokens = [each[0] + each[2] for each in work]
        busiest = tokens.index(max(tokens))
        prompt_tokens, pairs, decodes, context = work[busiest]
        busy[busiest].step_costs.append(StepCost(self._step_seconds, prompt_tokens, decodes, context, pairs))
        for peer in self.replicas[
            :2
        ]:  # from such a step the autoscaler learns that replicas wait for each other
            if not peer.step_costs:
                peer.step_costs.append(StepCost(self._step_seconds, 0, 0, 0, busiest=False))
