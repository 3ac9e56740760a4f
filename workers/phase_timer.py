"""Times the phases of a rank's start, for the controller's log."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class PhaseTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - began

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        taken = dict(self.seconds)
        self.seconds.clear()
        return taken
