"""The queue of calls into an engine's thread."""

import queue
import time
from collections.abc import Callable

# A burst of requests ends at the first such gap, and lasts so long at most, which bounds what it adds to TTFT.
_BURST_GAP_SECONDS = 0.002
_MAX_BURST_SECONDS = 0.01


class Inbox:
    """Calls that other threads leave for the engine's thread to run between steps."""

    def __init__(self) -> None:
        self._calls: queue.Queue[Callable[[], None]] = queue.Queue()
        self.put = self._calls.put

    def run_waiting(self) -> None:
        for _ in range(self._calls.qsize()):
            self._calls.get()()

    def run_next(self, deadline: float | None) -> bool:
        """Waits for a call and runs it. False if none came by `deadline`, a `time.monotonic()`."""
        try:
            call = self._calls.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return False
        call()
        return True

    def run_burst(self, has_room: Callable[[], bool]) -> None:
        """Runs calls for as long as they arrive in quick succession."""
        end = time.monotonic() + _MAX_BURST_SECONDS
        while has_room() and (now := time.monotonic()) < end:
            if not self.run_next(min(now + _BURST_GAP_SECONDS, end)):
                return
