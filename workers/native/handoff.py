"""How a prompt's pages pass from prefill to decode.

    prefill                               decode
    after each chunk   -- offer -->       reads the pages that it lacks
                       <-- release --     once the last read has ended
    frees the pages    -- held -->        only now computes from them

The last exchange proves that prefill did not reuse the pages, after a cancel, while they were being read.
The router relays the messages. Any of them may be repeated, and a cancel ends either side at any point.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.request import Failed, Handoff, Transferred
from crossfeed.core.scheduler import Scheduler
from crossfeed.core.sequence import Phase, Sequence
from crossfeed.core.state import StateLayout
from crossfeed.core.transfer_plan import ByteRange, check_same_format, plan_read
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.transfer.reader import Read, ReadResult


@dataclass
class _Export:
    sequence: Sequence
    offered: int = 0  # pages


class Exports:
    """Prefill's side."""

    def __init__(self, scheduler: Scheduler, source: pb.Source) -> None:
        self._scheduler = scheduler
        self._source = source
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
            source=None if export.offered else self._source,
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
    source: pb.Source = field(default_factory=pb.Source)
    source_pages: list[int] = field(default_factory=list)
    first_token: int | None = None
    source_ring: int | None = None  # from the last offer, until a read covers it
    next_page: int = 0  # the first that no read has covered
    released: bool = False
    byte_count: int = 0
    seconds: float = 0.0


class Imports:
    """Decode's side. `defer` runs a function on the engine's thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        own: pb.Source,
        layout: StateLayout,
        read: Callable[[Read], None],
        defer: Callable[[Callable[[], None]], None],
    ) -> None:
        self._scheduler = scheduler
        self._own = own
        self._layout = layout
        self._read = read
        self._defer = defer
        self._imports: dict[int, _Import] = {}
        self.total_bytes = 0

    def add(self, sequence: Sequence) -> None:
        self._imports[sequence.request.id] = _Import(sequence)

    def forget(self, request_id: int) -> None:
        self._imports.pop(request_id, None)

    def on_offer(self, request_id: int, offer: pb.Offer) -> None:
        pull = self._imports.get(request_id)
        if pull is None or offer.first_index < len(pull.source_pages):
            return
        if offer.first_index > len(pull.source_pages):
            return self._fail(request_id, ErrorCode.UNAVAILABLE, "an offer of pages from prefill was lost")
        if offer.HasField("source"):
            try:
                check_same_format(offer.source.format, self._own.format)
            except RequestError as error:
                return self._fail(request_id, error.code, str(error))
            pull.source = offer.source
        pull.source_pages += offer.pages
        if offer.HasField("first_token"):
            pull.first_token, pull.source_ring = offer.first_token, offer.ring

    def on_confirmation(self, request_id: int, held: bool) -> None:
        pull = self._imports.get(request_id)
        if pull is None or not pull.released or pull.first_token is None:
            return
        if not held:
            return self._fail(
                request_id, ErrorCode.UNAVAILABLE, "prefill freed the pages before they were read"
            )
        self.forget(request_id)
        self._scheduler.resume(pull.sequence, pull.first_token)
        self._scheduler.events.append(Transferred(request_id, pull.byte_count, pull.seconds))

    def advance(self) -> None:
        """Each admitted sequence has one read at a time, which covers all that has been offered since the last."""
        for request_id, pull in self._imports.items():
            sequence = pull.sequence
            if sequence.phase is not Phase.PULLING or sequence.pins or pull.released:
                continue
            if ranges := self._take_unread(pull):
                sequence.pins += 1
                self._read(Read(pull.source, ranges, partial(self._defer_read_end, pull)))
            elif pull.first_token is not None:
                pull.released = True
                self._scheduler.events.append(
                    Handoff(request_id, pb.Handoff(release=True).SerializeToString())
                )

    def _take_unread(self, pull: _Import) -> list[ByteRange]:
        sequence, layout = pull.sequence, self._layout
        pages = slice(max(pull.next_page, sequence.start // layout.page_size), len(pull.source_pages))
        ranges = plan_read(pull.source_pages[pages], sequence.pages[pages], layout.page_bytes)
        if pull.source_ring is not None and layout.ring_bytes:
            source = pull.source.rings_offset + pull.source_ring * layout.ring_bytes
            target = self._own.rings_offset + sequence.slot * layout.ring_bytes
            ranges.append(ByteRange(source, target, layout.ring_bytes))
        pull.next_page, pull.source_ring = pages.stop, None
        return ranges

    def _defer_read_end(self, pull: _Import, result: ReadResult) -> None:
        self._defer(partial(self._on_read_end, pull, result))

    def _on_read_end(self, pull: _Import, result: ReadResult) -> None:
        self.total_bytes += result.byte_count
        pull.byte_count += result.byte_count
        pull.seconds += result.seconds
        if result.error and pull.sequence.phase is Phase.PULLING:
            self._fail(
                pull.sequence.request.id, ErrorCode.UNAVAILABLE, f"the KV transfer failed: {result.error}"
            )
        self._scheduler.unpin(pull.sequence)

    def _fail(self, request_id: int, code: ErrorCode, message: str) -> None:
        self.forget(request_id)
        self._scheduler.close(request_id)
        self._scheduler.events.append(Failed(request_id, code, message))
