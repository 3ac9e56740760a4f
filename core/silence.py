"""Tells a silent peer from a listener that was not listening."""

TICK_SECONDS = 0.1


class Silence:
    """Counts the time for which its owner's loop ran and heard nothing.

    After a stall, the peer's messages may be waiting unread, so a late tick counts for little more than a
    punctual one.
    """

    def __init__(self) -> None:
        self.seconds = 0.0

    def end(self) -> None:
        self.seconds = 0.0

    def tick(self, elapsed: float) -> float:
        self.seconds += min(elapsed, 3 * TICK_SECONDS)
        return self.seconds
