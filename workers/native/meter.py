"""Times the steps, for the controller."""

import time
from collections import deque

from crossfeed.core.pulse import Pulse, StepCost
from crossfeed.core.sequence import Plan

_MOST_COSTS = 512  # between two pulses; older ones are dropped


class StepMeter:
    """The step thread writes, and any thread reads. Each write is one assignment, so neither needs a lock."""

    def __init__(self) -> None:
        self._busy: tuple[float, bool] | None = None  # since when, and whether it waits for peers
        self._costs: deque[StepCost] = deque(maxlen=_MOST_COSTS)
        self._last_end = 0.0

    def wait_for_peers(self) -> None:
        self._busy = (time.monotonic(), True)

    def begin(self) -> float:
        now = time.monotonic()
        self._busy = (now, False)
        return now

    def rest(self) -> None:
        self._busy = None

    def record(self, plan: Plan, began: float) -> None:
        """A step that was queued behind another is charged from that one's end."""
        began, self._last_end = max(began, self._last_end), time.monotonic()
        if plan.tokens:
            decodes = len(plan.decodes)
            context = sum(work.position for work in plan.decodes) + decodes
            self._costs.append(StepCost(self._last_end - began, plan.tokens - decodes, decodes, context))

    def pulse(self) -> Pulse:
        costs = []
        try:
            while True:
                costs.append(self._costs.popleft())
        except IndexError:
            pass
        if (busy := self._busy) is None:
            return Pulse(step_costs=costs)
        return Pulse(step_seconds=time.monotonic() - busy[0], waits_for_peers=busy[1], step_costs=costs)
