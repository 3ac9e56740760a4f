"""A read of KV pages, and its result. The engine core imports this, so it imports no torch."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from crossfeed.proto.handoff_pb2 import Origin


class ReadResult(NamedTuple):
    byte_count: int
    seconds: float
    error: str | None = None

    @classmethod
    def failed(cls, error: Exception) -> "ReadResult":
        return cls(0, 0.0, f"{type(error).__name__}: {error}")


OnEnd = Callable[[ReadResult], None]


class Read(NamedTuple):
    """Pages to read from another replica. It cannot be cancelled, and may write its targets until `on_end`."""

    origin: Origin
    source_pages: Sequence[int]
    target_pages: Sequence[int]
    rings: tuple[int, int] | None  # the source's ring buffer and the target's
    on_end: OnEnd
    guard: int = 0  # which the driver checks, once every rank has read its part


def after_all(parts: int, on_end: OnEnd) -> OnEnd:
    """Returns a callback for each concurrent part, on any thread. `on_end` waits for all, even if some fail."""
    results: list[ReadResult] = []
    ended = count(1)  # `next` is atomic

    def on_part_end(result: ReadResult) -> None:
        results.append(result)
        if next(ended) == parts:
            byte_counts, seconds, errors = zip(*results, strict=True)
            on_end(ReadResult(sum(byte_counts), max(seconds), next(filter(None, errors), None)))

    if not parts:
        on_end(ReadResult(0, 0.0))
    return on_part_end
