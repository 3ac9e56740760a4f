"""The reading side of a handoff or of a loan: its reads, its deadline, and what is left when it is given up.

A read cannot be cancelled, so the pages of one that is given up are quarantined until it ends.
Nothing here has a thread, a clock or a tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.transfer.reads import Read, ReadResult


@dataclass(eq=False)
class Pull:
    """One request's state, on its way from one peer."""

    on_failure: Callable[[str], None]  # it must `drop` the pull
    origin: pb.Origin = field(default_factory=pb.Origin)
    reads: int = 0  # in flight
    byte_count: int = 0
    seconds: float = 0.0

    @property
    def peer(self) -> str:
        return self.origin.ranks[0].agent


class Pulls:
    """A replica's. `read` starts a read, whose `on_end` must be called later, on the same thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        read: Callable[[Read], None],
        timeout: float = 10.0,
        pages_per_read: int = 1024,
    ) -> None:
        self._scheduler = scheduler
        self._read = read
        self._timeout = timeout
        self._pages_per_read = pages_per_read
        self._deadlines: dict[Pull, float] = {}
        self._quarantined: dict[Pull, tuple[int, Callable[[], None]]] = {}  # as given to `drop`
        self._progressed: set[str] = set()  # the peers from which a read has ended since `expire`
        self._stalled: set[str] = set()  # those from which none has ended since one timed out
        self.total_bytes = 0

    def is_stalled(self, pull: Pull) -> bool:
        """No more is to be read from such a peer, or quarantined pages could come to fill the pool."""
        return pull.peer in self._stalled

    def read(
        self,
        pull: Pull,
        sources: Sequence[int],
        targets: Sequence[int],
        rings: tuple[int, int] | None,
        now: float,
    ) -> None:
        """Once its earlier reads have ended. In pieces, whose ends show that a long transfer is not stalled."""
        on_end, step = partial(self._on_read_end, pull, pull.seconds), self._pages_per_read
        starts = range(0, max(len(sources), 1), step)
        pull.reads = len(starts)
        self.wait(pull, now)
        for at in starts:
            run = slice(at, at + step)
            self._read(
                Read(pull.origin, sources[run], targets[run], rings if at == starts[-1] else None, on_end)
            )

    def wait(self, pull: Pull, now: float) -> None:
        """It fails unless the peer is heard from in time."""
        self._deadlines[pull] = now + self._timeout

    def drop(self, pull: Pull, pages: int, free: Callable[[], None]) -> None:
        """Ends a pull that holds so many pages. `free` is called as soon as no read can write to them."""
        self._deadlines.pop(pull, None)
        if not pull.reads:
            return free()
        self._quarantined[pull] = pages, free
        self._scheduler.quarantined_pages += pages

    def deadline(self) -> float | None:
        """When `expire` is next due."""
        return min(self._deadlines.values(), default=None)

    def expire(self, now: float) -> None:
        """Fails what has stalled. A queue on a busy link is no stall."""
        for pull, deadline in list(self._deadlines.items()):
            if pull.reads and pull.peer in self._progressed:
                self.wait(pull, now)
            elif now >= deadline:
                if pull.reads:
                    self._stalled.add(pull.peer)
                pull.on_failure(f"no progress for {self._timeout:g} s")
        self._progressed.clear()

    def _on_read_end(self, pull: Pull, seconds_before: float, result: ReadResult) -> None:
        self.total_bytes += result.byte_count
        pull.byte_count += result.byte_count
        pull.seconds = max(pull.seconds, seconds_before + result.seconds)
        pull.reads -= 1
        self._stalled.discard(pull.peer)
        if not result.error:
            self._progressed.add(pull.peer)
        if pull in self._quarantined:
            if not pull.reads:
                pages, free = self._quarantined.pop(pull)
                self._scheduler.quarantined_pages -= pages
                free()
        elif result.error:
            pull.on_failure(result.error)
        elif not pull.reads:
            del self._deadlines[pull]
