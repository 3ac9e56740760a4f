"""How a prompt's pages pass from prefill to decode.

    prefill                               decode
    after each chunk   -- offer -->       reads the pages that it lacks
                       <-- release --     once the last read has ended
    frees the pages    -- held -->        only now computes from them

The last exchange proves that prefill did not reuse the pages, after a cancel, while they were being read.
The router relays the messages. Any of them may be repeated, and a cancel ends either side at any point.
Nothing here has a thread, a clock or a tensor.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.request import Handoff, Transferred
from crossfeed.core.scheduler import Scheduler
from crossfeed.core.sequence import Phase, Sequence
from crossfeed.core.transfer_plan import check_same_format
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.transfer.reads import Read, ReadResult


@dataclass
class _Export:
    sequence: Sequence
    offered: int = 0  # pages


class Exports:
    """Prefill's side."""

    def __init__(self, scheduler: Scheduler, origin: pb.Origin) -> None:
        self._scheduler = scheduler
        self._origin = origin
        self._exports: dict[int, _Export] = {}

    def add(self, sequence: Sequence) -> None:
        self._exports[sequence.request.id] = _Export(sequence)

    def forget(self, request_id: int) -> None:
        """Must come before the pages are freed."""
        self._exports.pop(request_id, None)

    def confirm_release(self, request_id: int) -> Handoff:
        """Safe on any thread, so that decode need not wait for prefill's step to end."""
        held = self._exports.pop(request_id, None) is not None
        return Handoff(request_id, pb.Handoff(held=held).SerializeToString())

    def offer_computed_pages(self, sequence: Sequence) -> None:
        request_id, page_size = sequence.request.id, self._scheduler.limits.page_size
        if sequence.phase is Phase.CLOSED:  # its first token was its last
            self.forget(request_id)
        if (export := self._exports.get(request_id)) is None:
            return
        complete = sequence.computed == len(sequence.request.tokens)
        ready = -(-sequence.computed // page_size) if complete else sequence.computed // page_size
        if ready == export.offered and not complete:
            return
        offer = pb.Offer(
            origin=None if export.offered else self._origin,
            pages=sequence.pages[export.offered : ready],
            first_index=export.offered,
            first_token=sequence.tokens[-1] if complete else None,
            ring=sequence.slot,
        )
        export.offered = ready
        self._scheduler.events.append(Handoff(request_id, pb.Handoff(offer=offer).SerializeToString()))


@dataclass
class _Import:
    sequence: Sequence
    origin: pb.Origin = field(default_factory=pb.Origin)
    source_pages: list[int] = field(default_factory=list)
    first_token: int | None = None
    source_ring: int | None = None  # from the last offer, until a read covers it
    next_page: int = 0  # the first that no read has covered
    released: bool = False
    deadline: float | None = None  # while it waits for reads, or for the confirmation
    byte_count: int = 0
    seconds: float = 0.0

    @property
    def peer(self) -> str:
        return self.origin.ranks[0].agent


class Imports:
    """Decode's side. `read` starts a read, whose `on_end` must be called later, on the same thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        transfer_format: Mapping[str, str],
        read: Callable[[Read], None],
        timeout: float = 10.0,
        pages_per_read: int = 1024,
    ) -> None:
        self._scheduler = scheduler
        self._format = transfer_format
        self._read = read
        self._timeout = timeout
        self._pages_per_read = pages_per_read
        self._imports: dict[int, _Import] = {}
        self._progressed: set[str] = set()  # the peers from which a read has ended since `expire`
        self._stalled: set[str] = set()  # those from which none has ended since one was given up
        self.total_bytes = 0

    def add(self, sequence: Sequence) -> None:
        self._imports[sequence.request.id] = _Import(sequence)

    def forget(self, request_id: int) -> None:
        self._imports.pop(request_id, None)

    def on_offer(self, request_id: int, offer: pb.Offer) -> None:
        pull = self._imports.get(request_id)
        if pull is None or offer.first_index < len(pull.source_pages) or pull.first_token is not None:
            return
        if offer.first_index > len(pull.source_pages):
            return self._fail(request_id, "an offer of pages from prefill was lost")
        if offer.HasField("origin"):
            try:
                check_same_format(offer.origin.format, self._format)
            except RequestError as error:
                return self._fail(request_id, str(error), error.code)
            pull.origin = offer.origin
            if pull.peer in self._stalled:  # or its quarantined pages could come to fill the pool
                return self._fail(request_id, "an earlier KV transfer from this prefill is still stalled")
        pull.source_pages += offer.pages
        if offer.HasField("first_token"):
            pull.first_token = offer.first_token
            pull.source_ring = offer.ring if self._scheduler.limits.rings else None

    def on_confirmation(self, request_id: int, held: bool) -> None:
        pull = self._imports.get(request_id)
        if pull is None or not pull.released or pull.first_token is None:
            return
        if not held:
            return self._fail(request_id, "prefill freed the pages before they were read")
        self.forget(request_id)
        self._scheduler.resume(pull.sequence, pull.first_token)
        self._scheduler.events.append(Transferred(request_id, pull.byte_count, pull.seconds))

    def deadline(self) -> float | None:
        """When `expire` is next due."""
        return min(
            (pull.deadline for pull in self._imports.values() if pull.deadline is not None), default=None
        )

    def expire(self, now: float) -> None:
        """Gives up what has stalled. Its pages stay held until its reads end. A queue on a busy link is no stall."""
        for request_id, pull in list(self._imports.items()):
            if pull.deadline is None:
                continue
            if pull.peer in self._progressed and not pull.released:
                pull.deadline = now + self._timeout
            elif now >= pull.deadline:
                if not pull.released:
                    self._stalled.add(pull.peer)
                self._fail(request_id, f"the KV transfer made no progress for {self._timeout:g} s")
        self._progressed.clear()

    def advance(self, now: float) -> None:
        """Once a sequence's reads have ended, starts those for all that has been offered since."""
        for request_id, pull in self._imports.items():
            sequence = pull.sequence
            if sequence.phase is not Phase.PULLING or sequence.pins or pull.released:
                continue
            reads = self._take_unread(pull)
            sequence.pins += len(reads)
            for read in reads:
                self._read(read)
            if not reads and pull.first_token is not None:
                pull.released = True
                release = pb.Handoff(release=True).SerializeToString()
                self._scheduler.events.append(Handoff(request_id, release))
            pull.deadline = now + self._timeout if reads or pull.released else None

    def _take_unread(self, pull: _Import) -> list[Read]:
        sequence, end = pull.sequence, len(pull.source_pages)
        start = max(pull.next_page, sequence.start // self._scheduler.limits.page_size)
        on_end = partial(self._on_read_end, pull, pull.seconds)
        runs = [
            slice(at, min(at + self._pages_per_read, end)) for at in range(start, end, self._pages_per_read)
        ]
        reads = [Read(pull.origin, pull.source_pages[run], sequence.pages[run], None, on_end) for run in runs]
        if pull.source_ring is not None:
            last = reads.pop() if reads else Read(pull.origin, [], [], None, on_end)
            reads.append(last._replace(rings=(pull.source_ring, sequence.slot)))
        pull.next_page, pull.source_ring = end, None
        return reads

    def _on_read_end(self, pull: _Import, seconds_before: float, result: ReadResult) -> None:
        self.total_bytes += result.byte_count
        pull.byte_count += result.byte_count
        pull.seconds = max(pull.seconds, seconds_before + result.seconds)
        self._stalled.discard(pull.peer)
        if not result.error:
            self._progressed.add(pull.peer)
        elif pull.sequence.phase is Phase.PULLING:
            self._fail(pull.sequence.request.id, f"the KV transfer failed: {result.error}")
        self._scheduler.unpin(pull.sequence)

    def _fail(self, request_id: int, message: str, code: ErrorCode = ErrorCode.UNAVAILABLE) -> None:
        self.forget(request_id)
        self._scheduler.fail(request_id, RequestError(message, code))
