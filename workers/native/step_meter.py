"""Times the steps, for the controller."""

import time
from collections import deque
from contextlib import suppress

from crossfeed.core.protocol.heartbeat import Heartbeat, StepCost

_MAX_COSTS = 512  # between two pulses; older ones are dropped
_LONG_CHUNK = 256  # tokens; a shorter step's time says little of a long prompt's


class StepMeter:
    """The step thread writes, and any thread reads. Each write is one assignment, so neither needs a lock."""

    def __init__(self) -> None:
        self._busy: tuple[float, bool] | None = None  # since when, and whether it waits for peers
        self._costs: deque[StepCost] = deque(maxlen=_MAX_COSTS)
        self._period_start = 0.0
        self._long_tokens = self._long_seconds = 0.0  # sums in which older steps count for less
        self._drafts = self._accepted = 0.0  # likewise

    @property
    def prefill_tokens_per_second(self) -> int:
        return round(self._long_tokens / self._long_seconds) if self._long_seconds else 0

    def wait_for_peers(self) -> None:
        self._mark(waits=True)

    def begin(self) -> None:
        self._mark(waits=False)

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
        """A step has ended. It is charged from the end of the one before, or of a rest."""
        start, self._period_start = self._period_start, time.monotonic()
        if prefill_tokens or decodes:
            seconds = self._period_start - start
            if drafts and not prefill_tokens:
                seconds /= 1 + self._acceptance(drafts, accepted) * drafts / decodes
            self._costs.append(
                StepCost(seconds, prefill_tokens, decodes, context_tokens, prefill_pairs, busiest)
            )
            if prefill_tokens >= _LONG_CHUNK:
                self._long_tokens = 0.9 * self._long_tokens + prefill_tokens
                self._long_seconds = 0.9 * self._long_seconds + seconds

    def pulse(self) -> Heartbeat:
        costs = []
        with suppress(IndexError):
            while True:
                costs.append(self._costs.popleft())
        if (busy := self._busy) is None:
            return Heartbeat(step_costs=costs)
        return Heartbeat(step_seconds=time.monotonic() - busy[0], waits_for_peers=busy[1], step_costs=costs)

    def _acceptance(self, drafts: int, accepted: int) -> float:
        """Over recent steps. Dividing by each step's own luck would overstate the mean time of a token."""
        self._drafts = 0.95 * self._drafts + drafts
        self._accepted = 0.95 * self._accepted + accepted
        return self._accepted / self._drafts

    def _mark(self, waits: bool) -> None:
        now = time.monotonic()
        if self._busy is None:
            self._period_start = now
        self._busy = (now, waits)
