"""Times the steps, for the heartbeats that the controller's health check and autoscaler read."""

import time
from collections import deque
from contextlib import suppress

from crossfeed.core.protocol.heartbeat import Heartbeat, StepCost

_MAX_COSTS = 512  # between two heartbeats; older ones are dropped
_MIN_PREFILL_TOKENS = 256  # a shorter step's time says little of a long prompt's


class StepMeter:
    """The step thread writes, and any thread reads. Each write is one assignment, so neither needs a lock."""

    def __init__(self) -> None:
        self._busy: tuple[float, bool] | None = None  # since when, and whether it waits for peers
        self._costs: deque[StepCost] = deque(maxlen=_MAX_COSTS)
        self._period_start = 0.0
        self._prefill_tokens = self._prefill_seconds = 0.0  # exponentially decayed sums
        self._drafts = self._accepted = 0.0  # likewise

    @property
    def prefill_tokens_per_second(self) -> int:
        return round(self._prefill_tokens / self._prefill_seconds) if self._prefill_seconds else 0

    def wait_for_peers(self) -> None:
        self._mark(waits_for_peers=True)

    def begin(self) -> None:
        self._mark(waits_for_peers=False)

    def rest(self) -> None:
        self._busy = None

    def record(
        self,
        prefill_tokens: int,
        decodes: int,
        context_tokens: int,
        prefill_pairs: int = 0,
        busiest: bool = True,
        drafts: int = 0,
        accepted: int = 0,
    ) -> None:
        """Records a step that has ended. Its time runs from the end of the previous step, or of an idle period."""
        start, self._period_start = self._period_start, time.monotonic()
        if prefill_tokens or decodes:
            seconds = self._period_start - start
            if drafts and not prefill_tokens:
                seconds /= 1 + self._acceptance(drafts, accepted) * drafts / decodes
            self._costs.append(
                StepCost(seconds, prefill_tokens, decodes, context_tokens, prefill_pairs, busiest)
            )
            if prefill_tokens >= _MIN_PREFILL_TOKENS:
                self._prefill_tokens = 0.9 * self._prefill_tokens + prefill_tokens
                self._prefill_seconds = 0.9 * self._prefill_seconds + seconds

    def heartbeat(self) -> Heartbeat:
        costs = []
        with suppress(IndexError):
            while True:
                costs.append(self._costs.popleft())
        if (busy := self._busy) is None:
            return Heartbeat(step_costs=costs)
        return Heartbeat(step_seconds=time.monotonic() - busy[0], waits_for_peers=busy[1], step_costs=costs)

    def _acceptance(self, drafts: int, accepted: int) -> float:
        """The recent draft acceptance rate. Dividing by each step's own rate would overstate the mean ITL."""
        self._drafts = 0.95 * self._drafts + drafts
        self._accepted = 0.95 * self._accepted + accepted
        return self._accepted / self._drafts

    def _mark(self, waits_for_peers: bool) -> None:
        now = time.monotonic()
        if self._busy is None:
            self._period_start = now
        self._busy = (now, waits_for_peers)
