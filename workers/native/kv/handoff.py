"""How a prompt's pages pass from prefill to decode.

    prefill                               decode
    after each chunk   -- offer -->       reads the pages that it lacks
                       <-- release --     once the last read has ended
    frees the pages    -- held -->        only now computes from them

The last exchange proves that prefill did not reuse the pages, after a cancel, while they were being read.
The router relays the messages. Any of them may be repeated, and a cancel ends either side at any point.
Nothing here has a thread, a clock or a tensor.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.kv_cache.transfer_plan import check_same_format
from crossfeed.core.protocol.request import KVTransferMessage, Transferred
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.sequence import Sequence, SequenceStatus
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.native.kv.pulls import Pull, Pulls


@dataclass
class _Export:
    sequence: Sequence
    offered: int = 0  # pages


class KVSender:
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

    def confirm_release(self, request_id: int) -> KVTransferMessage:
        """Safe on any thread, so that decode need not wait for prefill's step to end."""
        held = self._exports.pop(request_id, None) is not None
        return KVTransferMessage(request_id, pb.Handoff(held=held).SerializeToString())

    def offer_computed_pages(self, sequence: Sequence) -> None:
        request_id, page_size = sequence.request.id, self._scheduler.limits.page_size
        if sequence.status is SequenceStatus.CLOSED:  # its first token was its last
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
        self._scheduler.events.append(
            KVTransferMessage(request_id, pb.Handoff(offer=offer).SerializeToString())
        )


@dataclass
class _Import:
    sequence: Sequence
    pull: Pull
    source_pages: list[int] = field(default_factory=list)
    first_token: int | None = None
    source_ring: int | None = None  # from the last offer, until a read covers it
    next_page: int = 0  # the first that no read has covered
    released: bool = False


class KVReceiver:
    """Decode's side."""

    def __init__(self, scheduler: Scheduler, transfer_format: Mapping[str, str], pulls: Pulls) -> None:
        self._scheduler = scheduler
        self._format = transfer_format
        self._pulls = pulls
        self._imports: dict[int, _Import] = {}

    def add(self, sequence: Sequence) -> None:
        request_id = sequence.request.id
        self._imports[request_id] = _Import(sequence, Pull(partial(self._fail, request_id)))

    def forget(self, request_id: int) -> None:
        """Must come before the request is closed."""
        if (entry := self._imports.pop(request_id, None)) is not None:
            sequence = entry.sequence
            sequence.pins += 1
            self._pulls.drop(entry.pull, len(sequence.pages), partial(self._scheduler.unpin, sequence))

    def on_offer(self, request_id: int, offer: pb.Offer) -> None:
        entry = self._imports.get(request_id)
        if entry is None or offer.first_index < len(entry.source_pages) or entry.first_token is not None:
            return
        if offer.first_index > len(entry.source_pages):
            return self._fail(request_id, "an offer of pages from prefill was lost")
        if offer.HasField("origin"):
            try:
                check_same_format(offer.origin.format, self._format)
            except RequestError as error:
                return self._fail(request_id, str(error), error.code)
            entry.pull.origin = offer.origin
            if self._pulls.is_stalled(entry.pull):
                return self._fail(request_id, "an earlier one from this prefill is still stalled")
        entry.source_pages += offer.pages
        if offer.HasField("first_token"):
            entry.first_token = offer.first_token
            entry.source_ring = offer.ring if self._scheduler.limits.rings else None

    def on_confirmation(self, request_id: int, held: bool) -> None:
        entry = self._imports.get(request_id)
        if entry is None or not entry.released or entry.first_token is None:
            return
        if not held:
            return self._fail(request_id, "prefill freed the pages before they were read")
        self.forget(request_id)
        self._scheduler.resume(entry.sequence, entry.first_token)
        self._scheduler.events.append(Transferred(request_id, entry.pull.byte_count, entry.pull.seconds))

    def advance(self, now: float) -> None:
        """After a plan. Once a sequence's reads have ended, starts those for all that has been offered since."""
        for request_id, entry in self._imports.items():
            sequence, end = entry.sequence, len(entry.source_pages)
            if sequence.status is not SequenceStatus.PULLING or entry.pull.reads or entry.released:
                continue
            start = max(entry.next_page, sequence.start // self._scheduler.limits.page_size)
            rings = None if entry.source_ring is None else (entry.source_ring, sequence.slot)
            entry.next_page, entry.source_ring = end, None
            if start < end or rings:
                self._pulls.read(
                    entry.pull, entry.source_pages[start:], sequence.pages[start:end], rings, now
                )
            elif entry.first_token is not None:
                entry.released = True
                self._pulls.wait(entry.pull, now)
                release = pb.Handoff(release=True).SerializeToString()
                self._scheduler.events.append(KVTransferMessage(request_id, release))

    def _fail(self, request_id: int, trouble: str, code: ErrorCode = ErrorCode.UNAVAILABLE) -> None:
        self.forget(request_id)
        self._scheduler.fail(request_id, RequestError(f"the KV transfer failed: {trouble}", code))
