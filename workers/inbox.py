"""The queue of calls into an engine's thread."""

import queue
import time
from collections.abc import Callable


class Inbox:
    """Calls that other threads leave for the engine's thread to run between steps."""

    def __init__(self) -> None:
        self._calls: queue.Queue[Callable[[], None]] = queue.Queue()
        self.put = self._calls.put

    def run_waiting(self) -> None:
        for _ in range(self._calls.qsize()):
            self._calls.get()()

    def run_next(self, deadline: float | None) -> None:
        """Runs the next call, unless none comes by `deadline`, a `time.monotonic()`."""
        try:
            call = self._calls.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return
        call()
