"""Other threads leave the step loop functions to run between its steps."""

import queue
import time
from collections.abc import Callable

_BURST_GAP_SECONDS = 0.002
_BURST_SECONDS = 0.01


class Inbox:
    def __init__(self) -> None:
        self._calls: queue.Queue[Callable[[], None]] = queue.Queue()

    def put(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def run_waiting(self) -> None:
        for _ in range(self._calls.qsize()):
            self._calls.get()()

    def run_next(self, deadline: float | None) -> bool:
        """False if none came by `deadline`, a `time.monotonic()`."""
        try:
            call = self._calls.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return False
        call()
        return True

    def run_burst(self, has_room: Callable[[], bool]) -> None:
        """Runs those that follow on each other's heels, for a moment at most."""
        end = time.monotonic() + _BURST_SECONDS
        while has_room() and (now := time.monotonic()) < end:
            if not self.run_next(min(now + _BURST_GAP_SECONDS, end)):
                return
