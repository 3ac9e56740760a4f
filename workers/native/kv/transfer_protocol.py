"""The KV transfer between two replicas: prefill's handoff to decode, and the fetch of a peer's cached prefix.

    sender                                     receiver
                             <-- fetch --      for a peer's prefix only, when the request's turn comes
    holds the pages          -- offer -->      reads them over NIXL; prefill offers more after each chunk
    frees the pages          <-- release --    once the last read has ended, it computes from them, or caches them

There is no lease. A read succeeds only if the sender's guard word, read after the pages, shows that a cancel has not
freed them (`transfer/guards.py`). The router relays the messages. Any of them may be repeated, and a cancel ends
either side at any point.

A failed handoff fails the request, which the router retries. After a failed fetch the receiver computes the prompt.
Nothing here has a thread, a clock or a tensor.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.kv_cache.tiered_cache import Fill
from crossfeed.core.kv_cache.transfer_plan import check_same_format
from crossfeed.core.protocol.events import KVTransferMessage, Transferred
from crossfeed.core.scheduler.sequence import Sequence, SequenceStatus
from crossfeed.core.scheduler.tiered_scheduler import TieredScheduler
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.transfer.guards import GuardTable
from crossfeed.workers.transfer.reads import Read, ReadResult

log = logging.getLogger(__name__)


@dataclass
class _Outgoing:
    free: Callable[[], None]
    guard: int = 0  # set at the first offer
    offered: int = 0  # pages


class KVSender:
    """Holds pages for another replica to read, until a release or a cancel."""

    def __init__(self, scheduler: TieredScheduler, origin: pb.Origin, guards: GuardTable) -> None:
        self._scheduler = scheduler
        self._origin = origin
        self._guards = guards
        self._transfers: dict[int, _Outgoing] = {}
        self._fetches: dict[int, list[bytes]] = {}  # page hashes, while the pages come back from host memory

    def add_handoff(self, sequence: Sequence) -> None:
        request_id = sequence.request.id
        self._transfers[request_id] = _Outgoing(partial(self._scheduler.close, request_id))

    def on_fetch(self, request_id: int, fetch: pb.PrefixFetch) -> None:
        """Pages are named by their full hashes, which cover the cache salt."""
        if request_id not in self._transfers:
            self._fetches[request_id] = list(fetch.page_hashes)

    def offer_cached_prefixes(self) -> None:
        """Must come before scheduling, which could evict what has just come back from host memory."""
        for request_id, hashes in list(self._fetches.items()):
            if (prefix := self._scheduler.pin_prefix(hashes)) is not None:
                del self._fetches[request_id]
                self._transfers[request_id] = _Outgoing(partial(self._scheduler.cache.unpin_prefix, prefix))
                self._offer(request_id, prefix.pages, last=True, ring=prefix.ring)

    def offer_computed_pages(self, sequence: Sequence) -> None:
        """Offers what a committed prefill chunk has added."""
        request_id, page_size = sequence.request.id, self._scheduler.limits.page_size
        if sequence.status is SequenceStatus.CLOSED:  # its first token was its last
            self.free(request_id)
        if (transfer := self._transfers.get(request_id)) is None:
            return
        if sequence.computed == len(sequence.request.tokens):
            pages = sequence.pages[: -(-sequence.computed // page_size)]
            self._offer(request_id, pages, last=True, ring=sequence.slot, first_token=sequence.tokens[-1])
        elif sequence.computed // page_size > transfer.offered:
            self._offer(request_id, sequence.pages[: sequence.computed // page_size])

    def free(self, request_id: int) -> None:
        """Ends a transfer. Nothing else may free its pages, or its guard word would lie."""
        self._fetches.pop(request_id, None)
        if (transfer := self._transfers.pop(request_id, None)) is not None:
            self._guards.clear(transfer.guard)
            transfer.free()

    def _offer(self, request_id: int, pages: list[int], **last_offer: Any) -> None:
        transfer = self._transfers[request_id]
        start, transfer.offered = transfer.offered, len(pages)
        transfer.guard = transfer.guard or self._guards.set()
        origin = None if start else self._origin
        offer = pb.Offer(
            origin=origin, guard=transfer.guard, pages=pages[start:], first_index=start, **last_offer
        )
        self._scheduler.events.append(_message(request_id, offer=offer))


@dataclass(eq=False)
class _Incoming:
    sequence: Sequence
    fill: Fill | None = None  # where a peer's prefix goes. A handoff goes to the sequence's own pages
    origin: pb.Origin = field(default_factory=pb.Origin)
    guard: int = 0
    source_pages: list[int] = field(default_factory=list)
    last_offer: pb.Offer | None = None
    next_page: int = 0  # the first of `source_pages` that no read has covered
    reads: int = 0  # in flight
    is_last_read: bool = False  # those reads cover the last offer
    byte_count: int = 0
    seconds: float = 0.0

    @property
    def peer(self) -> str:
        return self.origin.ranks[0].agent


class KVReceiver:
    """Reads offered pages, and gives up on a transfer that makes no progress for `timeout` seconds.

    `read` starts a read, whose `on_end` must be called later, on the same thread, with an error unless its guard
    word held. A read cannot be cancelled, so an abandoned transfer's pages are quarantined until its reads end.
    """

    def __init__(
        self,
        scheduler: TieredScheduler,
        transfer_format: Mapping[str, str],
        read: Callable[[Read], None],
        timeout: float,
        pages_per_read: int,
    ) -> None:
        self._scheduler = scheduler
        self._format = transfer_format
        self._read = read
        self._timeout = timeout
        self._pages_per_read = pages_per_read
        self._transfers: dict[int, _Incoming] = {}
        self._deadlines: dict[_Incoming, float] = {}
        self._quarantined: dict[_Incoming, tuple[int, Callable[[], None]]] = {}  # pages, and how to free them
        self._progressed: set[str] = set()  # the peers from which a read has ended since `expire`
        self._stalled: set[str] = set()  # the peers from which none has ended since one timed out
        self.total_bytes = 0
        self.tokens_from_peers = 0

    @property
    def is_reading(self) -> bool:
        return any(transfer.reads for transfer in self._transfers.values())

    def add_handoff(self, sequence: Sequence) -> None:
        self._transfers[sequence.request.id] = _Incoming(sequence)

    def advance(self, now: float) -> None:
        """After scheduling: asks for prefixes, and reads for each transfer that has no read in flight."""
        while self._scheduler.pending_peer_fetches:
            sequence, fill = self._scheduler.pending_peer_fetches.pop()
            transfer = self._transfers[sequence.request.id] = _Incoming(sequence, fill)
            self._deadlines[transfer] = now + self._timeout
            self._send(transfer, fetch=pb.PrefixFetch(page_hashes=fill.hashes[fill.start :]))
        for transfer in self._transfers.values():
            has_pages = transfer.fill or transfer.sequence.status is SequenceStatus.PULLING
            if has_pages and not transfer.reads:
                self._read_offered(transfer)
                if transfer.reads:
                    self._deadlines[transfer] = now + self._timeout

    def on_offer(self, request_id: int, offer: pb.Offer) -> None:
        transfer = self._transfers.get(request_id)
        if transfer is None or transfer.last_offer or offer.first_index < len(transfer.source_pages):
            return
        if offer.first_index > len(transfer.source_pages):
            return self._fail(transfer, "an offer of pages was lost")
        if transfer.fill and not offer.pages:  # the peer has evicted the prefix
            return self._recompute(transfer)
        if offer.HasField("origin"):
            try:
                check_same_format(offer.origin.format, self._format)
            except RequestError as error:
                return self._fail(transfer, str(error), error.code)
            transfer.origin, transfer.guard = offer.origin, offer.guard
            if transfer.peer in self._stalled:  # or quarantined pages could come to fill the pool
                return self._fail(transfer, "an earlier read from this replica is still stalled")
        transfer.source_pages += offer.pages
        if offer.last:
            transfer.last_offer = offer

    def free(self, request_id: int, cache_pages: int = 0) -> None:
        """Ends a transfer, before its request is closed. A prefix's first `cache_pages` join the prefix cache."""
        if (transfer := self._transfers.pop(request_id, None)) is None:
            return
        self._deadlines.pop(transfer, None)
        sequence, fill = transfer.sequence, transfer.fill
        if fill:
            pages, free = len(fill.pages), partial(self._scheduler.cache.end_fill, fill, cache_pages)
        else:
            sequence.pins += 1
            pages, free = len(sequence.pages), partial(self._scheduler.unpin, sequence)
        if not transfer.reads:
            return free()
        self._quarantined[transfer] = pages, free
        self._scheduler.quarantined_pages += pages

    def deadline(self) -> float | None:
        """When `expire` is next due."""
        return min(self._deadlines.values(), default=None)

    def expire(self, now: float) -> None:
        """Fails the transfers that have stalled. A queue on a busy link is no stall."""
        for transfer, deadline in list(self._deadlines.items()):
            if transfer.reads and transfer.peer in self._progressed:
                self._deadlines[transfer] = now + self._timeout
            elif now >= deadline:
                if transfer.reads:
                    self._stalled.add(transfer.peer)
                self._fail(transfer, f"no progress for {self._timeout:g} s")
        self._progressed.clear()

    def _read_offered(self, transfer: _Incoming) -> None:
        """Reads what is new in several pieces, whose ends show that a long transfer is not stalled."""
        sequence, fill, start = transfer.sequence, transfer.fill, transfer.next_page
        if fill:
            pages, ring = fill.pages[fill.start :], fill.ring
        else:  # decode skips what its own prefix cache has
            pages, ring = sequence.pages, sequence.slot
            start = max(start, sequence.start // self._scheduler.limits.page_size)
        sources, targets = transfer.source_pages[start:], pages[start : len(transfer.source_pages)]
        last, rings = transfer.last_offer, None
        if last and ring is not None and self._scheduler.limits.rings:
            rings = last.ring, ring
        transfer.next_page, transfer.is_last_read = len(transfer.source_pages), last is not None
        on_end, size = partial(self._on_read_end, transfer, transfer.seconds), self._pages_per_read
        starts = range(0, max(len(sources), transfer.is_last_read), size)  # the last read may be empty
        transfer.reads = len(starts)
        for at in starts:
            piece = slice(at, at + size)
            self._read(
                Read(
                    transfer.origin,
                    sources[piece],
                    targets[piece],
                    rings if at == starts[-1] else None,
                    on_end,
                    transfer.guard,
                )
            )

    def _on_read_end(self, transfer: _Incoming, seconds_before: float, result: ReadResult) -> None:
        self.total_bytes += result.byte_count
        transfer.byte_count += result.byte_count
        transfer.seconds = max(transfer.seconds, seconds_before + result.seconds)
        transfer.reads -= 1
        self._stalled.discard(transfer.peer)
        if not result.error:
            self._progressed.add(transfer.peer)
        if transfer in self._quarantined:
            if not transfer.reads:
                pages, free = self._quarantined.pop(transfer)
                self._scheduler.quarantined_pages -= pages
                free()
        elif result.error:
            self._fail(transfer, result.error)
        elif not transfer.reads:
            del self._deadlines[transfer]
            if transfer.is_last_read:
                self._finish(transfer)

    def _finish(self, transfer: _Incoming) -> None:
        sequence, request_id = transfer.sequence, transfer.sequence.request.id
        self._send(transfer, release=True)
        if transfer.fill:
            self.tokens_from_peers += len(transfer.source_pages) * self._scheduler.limits.page_size
            self.free(request_id, cache_pages=transfer.fill.start + len(transfer.source_pages))
            self._scheduler.retry(sequence)
        else:
            assert transfer.last_offer
            self.free(request_id)
            self._scheduler.resume(sequence, transfer.last_offer.first_token)
            self._scheduler.events.append(Transferred(request_id, transfer.byte_count, transfer.seconds))

    def _fail(self, transfer: _Incoming, cause: str, code: ErrorCode = ErrorCode.UNAVAILABLE) -> None:
        if transfer.fill:
            log.warning("computing a prefix, since fetching it from a peer failed: %s", cause)
            return self._recompute(transfer)
        request_id = transfer.sequence.request.id
        self.free(request_id)
        self._scheduler.fail(request_id, RequestError(f"the KV transfer failed: {cause}", code))

    def _recompute(self, transfer: _Incoming) -> None:
        self.free(transfer.sequence.request.id)
        self._scheduler.retry(transfer.sequence)
        self._send(transfer, release=True)

    def _send(self, transfer: _Incoming, **payload: Any) -> None:
        self._scheduler.events.append(_message(transfer.sequence.request.id, **payload))


def dispatch_message(message: KVTransferMessage, sender: KVSender, receiver: KVReceiver) -> None:
    request_id, payload = message.request_id, pb.TransferPayload.FromString(message.payload)
    match payload.WhichOneof("kind"):
        case "fetch":
            sender.on_fetch(request_id, payload.fetch)
        case "offer":
            receiver.on_offer(request_id, payload.offer)
        case "release":
            sender.free(request_id)


def _message(request_id: int, **payload: Any) -> KVTransferMessage:
    return KVTransferMessage(
        request_id, pb.TransferPayload(**payload).SerializeToString(), opens="fetch" in payload
    )
