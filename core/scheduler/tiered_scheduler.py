"""The scheduler with a tiered prefix cache: a request may first fetch its prefix from CPU offload or from a peer.

Such a request reserves its slot and its pages, so that no other overtakes it. When the fetch ends or fails, it frees
them and is admitted again at its old place in the queue, with whatever the device's prefix cache then has.
"""

from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from crossfeed.core.kv_cache.cpu_offload import NO_HOST_TIER, Copy, HostSize
from crossfeed.core.kv_cache.page_pool import PagePool, StateSnapshots
from crossfeed.core.kv_cache.tiered_cache import Fill, PinnedPrefix, PrefixHit, TieredPrefixCache
from crossfeed.core.protocol.request import ReplicaLoad
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.sequence import ScheduledBatch, Sequence, SequenceStatus


class PendingPeerFetch(NamedTuple):
    """A peer prefix fetch for the caller to run. The caller must end the fill, and `retry` the sequence."""

    sequence: Sequence
    fill: Fill


class TieredScheduler(Scheduler):
    def __init__(self, limits: SchedulerLimits, pages: int, host: HostSize = NO_HOST_TIER) -> None:
        self._host = host
        super().__init__(limits, pages)
        self.pending_peer_fetches: list[PendingPeerFetch] = []  # for the caller to take
        self._fetched = False  # since the last step was scheduled
        # The last sequence to start from each snapshot.
        self._restored_by: WeakValueDictionary[int, Sequence] = WeakValueDictionary()
        # Offload ahead to make room for the longest prompt, unless that would keep too much in both tiers.
        self._kept_ready = min(
            limits.max_context // limits.page_size + limits.max_running, -(-host.pages // 4)
        )

    def load(self) -> ReplicaLoad:
        load, host = super().load(), self.cache.host_pages
        if not host.size:
            return load
        return load._replace(
            host_pages_held=host.held,
            host_pages_cached=host.cached,
            host_pages_free=host.free,
            tokens_from_host=self.cache.pages_from_host * self.limits.page_size,
        )

    def plan(self) -> ScheduledBatch:
        batch = super().plan()
        # A save slows a load on the bus, and delays the launch that follows it. It can wait if no request does.
        if self._waiting or not (self.cache.loading or self._fetched):
            self.cache.save_ahead(self._kept_ready)
        self._fetched = False
        return batch

    def take_copies(self) -> list[Copy]:
        """Returns the CPU offload copies to start. Each `on_end` must be called between steps."""
        copies, self.cache.copies = self.cache.copies, []
        return copies

    def retry(self, sequence: Sequence) -> None:
        """Queues a sequence again, once its fetch has ended."""
        if sequence.status is SequenceStatus.FETCHING:
            self._release(sequence)
            self.enqueue(sequence)
            self._fetched = True

    def pin_prefix(self, hashes: list[bytes]) -> PinnedPrefix | None:
        """Pins as much of a prefix as is cached and can be spared, possibly nothing, for a peer to read.

        None means that the caller should ask again when a copy has ended.
        """
        with_ring = bool(self.limits.rings)
        hit, spare = self.cache.find(hashes, with_ring), max(self.pool.available - len(self._running), 0)
        if self.pool.cost(hit.pages, len(hit.host_pages)) > spare:
            hit = self.cache.find(hashes[:spare], with_ring)
        if hit.on_device:
            return self.cache.pin_prefix(hit, with_ring)
        if not self.cache.make_room(hit, len(hit.host_pages), len(self._running)) or self.cache.load(hit):
            return None
        return PinnedPrefix([], None)

    def _build_cache(self, pages: int, rings: range) -> tuple[PagePool, StateSnapshots]:
        self.cache = TieredPrefixCache(pages, rings, self._host, self._unread_snapshots)
        return self.cache.pool, self.cache.snapshots

    def _admit(self, batch: ScheduledBatch, sequence: Sequence) -> bool:
        if self._free_slots and (self._host.pages or sequence.peer_fetch_below):
            hashes = sequence.page_hashes(sequence.reusable // self.limits.page_size, self.limits.page_size)
            hit = self.cache.find(hashes, with_ring=bool(self.limits.rings) and not sequence.pulls)
            if self._shortfall(sequence, hit.pages) > 0:
                return False
            if not self.cache.make_room(hit, self._new_pages(sequence, hit.pages), len(self._running)):
                return False
            if fill := self._fetch(sequence, hit, hashes):
                self.pool.share(fill.pages)
                sequence.pages = fill.pages + self.pool.allocate(self._new_pages(sequence, fill.pages))
                sequence.slot, sequence.status = self._free_slots.pop(), SequenceStatus.FETCHING
                return True
        if not super()._admit(batch, sequence):
            return False
        sequence.peer_fetch_below = 0  # after a preemption the router no longer relays a peer fetch
        if batch.restores and batch.restores[-1].sequence is sequence:
            self._restored_by[batch.restores[-1].ring] = sequence
        return True

    def _unread_snapshots(self) -> set[int]:
        """The snapshots that a step in flight has yet to restore."""
        return {ring for ring, s in self._restored_by.items() if s.pins and s.computed == s.start}

    def _fetch(self, sequence: Sequence, hit: PrefixHit, hashes: list[bytes]) -> Fill | None:
        if not hit.on_device:
            return self.cache.load(hit, partial(self.retry, sequence))
        if len(hit.pages) >= min(sequence.peer_fetch_below / self.limits.page_size, len(hashes)):
            return None
        sequence.peer_fetch_below = 0  # one try
        ring = self.cache.reserve_idle_ring() if self.limits.rings else None
        if self.limits.rings and ring is None:
            return None
        fill = self.cache.begin_fill(hit, hashes, ring)
        self.pending_peer_fetches.append(PendingPeerFetch(sequence, fill))
        return fill
