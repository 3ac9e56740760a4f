"""The time that this process has been blocked in collectives, which a rank reports with its step time."""

import time


class Stopwatch:
    """Adds up the time spent in its `with` blocks. It reads only the host's clock, and is not reentrant."""

    def __init__(self) -> None:
        self.seconds = self._start = 0.0

    def __enter__(self) -> None:
        self._start = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self.seconds += time.monotonic() - self._start


# On a GPU most collectives block only the stream, and their wait is part of the wait for the device.
PEER_WAIT = Stopwatch()
