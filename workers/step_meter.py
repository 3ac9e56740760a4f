"""Times the steps, for the heartbeats that the controller's health check, straggler detection and autoscaler read."""

import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from crossfeed.core.protocol.heartbeat import Heartbeat, StepCost, StepTotals
from crossfeed.models.parallel.peer_wait import PEER_WAIT, Stopwatch
from crossfeed.workers.step_profiler import StepProfiler

T = TypeVar("T")

_MAX_STEPS = 512  # between two heartbeats; older ones are dropped
_MIN_PREFILL_TOKENS = 256  # a shorter step's time says little of a long prompt's


class StepMeter:
    """The step thread writes, and any thread reads. Each write is one assignment, so neither needs a lock."""

    def __init__(self) -> None:
        self.device_wait, self.sampling = Stopwatch(), Stopwatch()
        self.profiler = StepProfiler()
        self._busy: tuple[float, bool] | None = None  # since when, and whether it waits for peers
        self._costs: deque[StepCost] = deque(maxlen=_MAX_STEPS)
        self._steps: deque[StepTotals] = deque(maxlen=_MAX_STEPS)
        self._period_start = self._peer_wait_at_start = 0.0
        self._prefill_tokens = self._prefill_seconds = 0.0  # exponentially decayed sums
        self._drafts = self._accepted = 0.0  # likewise
        self._thread = 0
        self._schedstat: tuple[int, int] | None = None  # at the last heartbeat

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
        prefill_tokens: int = 0,
        decodes: int = 0,
        context_tokens: int = 0,
        prefill_pairs: int = 0,
        busiest: bool = True,
        drafts: int = 0,
        accepted: int = 0,
    ) -> None:
        """Records a step that has ended. Its time runs from the end of the previous step, or of an idle period."""
        now = time.monotonic()
        seconds, peer_wait = now - self._period_start, PEER_WAIT.seconds - self._peer_wait_at_start
        self._steps.append(
            StepTotals(
                steps=1,
                seconds=seconds,
                peer_wait_seconds=peer_wait,
                device_wait_seconds=self.device_wait.seconds,
                sampling_seconds=self.sampling.seconds,
                steps_with_tokens=bool(prefill_tokens or decodes),
                prefill_steps=bool(prefill_tokens),
                prefill_tokens=prefill_tokens,
                prefill_pairs=prefill_pairs,
                decode_tokens=decodes + drafts,
                context_tokens=context_tokens,
                longest_seconds=seconds - peer_wait - self.device_wait.seconds,
            )
        )
        self._start_period(now)
        if prefill_tokens or decodes:
            if drafts and not prefill_tokens:
                seconds /= 1 + self._acceptance(drafts, accepted) * drafts / decodes
            self._costs.append(
                StepCost(seconds, prefill_tokens, decodes, context_tokens, prefill_pairs, busiest)
            )
            if prefill_tokens >= _MIN_PREFILL_TOKENS:
                self._prefill_tokens = 0.9 * self._prefill_tokens + prefill_tokens
                self._prefill_seconds = 0.9 * self._prefill_seconds + seconds
        if self.profiler.after_step():
            self._start_period(time.monotonic())  # starting and stopping it is no step's cost

    def heartbeat(self) -> Heartbeat:
        cpu, run_queue = self._take_schedstat()
        totals = StepTotals.of(_take_all(self._steps))._replace(cpu_seconds=cpu, run_queue_seconds=run_queue)
        heartbeat = Heartbeat(step_costs=_take_all(self._costs), step_totals=totals)
        if (busy := self._busy) is None:
            return heartbeat
        return heartbeat._replace(step_seconds=time.monotonic() - busy[0], waits_for_peers=busy[1])

    def _acceptance(self, drafts: int, accepted: int) -> float:
        """The recent draft acceptance rate. Dividing by each step's own rate would overstate the mean ITL."""
        self._drafts = 0.95 * self._drafts + drafts
        self._accepted = 0.95 * self._accepted + accepted
        return self._accepted / self._drafts

    def _mark(self, waits_for_peers: bool) -> None:
        now = time.monotonic()
        if self._busy is None:
            self._thread = self._thread or threading.get_native_id()
            self._start_period(now)
        self._busy = (now, waits_for_peers)

    def _start_period(self, now: float) -> None:
        self._period_start, self._peer_wait_at_start = now, PEER_WAIT.seconds
        self.device_wait.seconds = self.sampling.seconds = 0.0

    def _take_schedstat(self) -> tuple[float, float]:
        """The step thread's seconds on a core and in the run queue, since the last call. 0 if the kernel has none."""
        try:
            cpu, run_queue = map(
                int, Path(f"/proc/self/task/{self._thread}/schedstat").read_text().split()[:2]
            )
        except OSError:
            return 0.0, 0.0
        before, self._schedstat = self._schedstat or (cpu, run_queue), (cpu, run_queue)
        return (cpu - before[0]) / 1e9, (run_queue - before[1]) / 1e9


def _take_all(queue: deque[T]) -> list[T]:
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(queue.popleft())
    return taken
