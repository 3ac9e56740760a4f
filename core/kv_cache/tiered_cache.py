"""The tiered prefix cache: device memory, then CPU offload.

A step reads only the device. So a prefix found in host memory or on a peer first fills the device's prefix cache,
and is then an ordinary hit there.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import NamedTuple

from crossfeed.core.kv_cache.cpu_offload import Copy, HostPool, HostSize, OffloadingPool
from crossfeed.core.kv_cache.page_pool import PagePool, StateSnapshots


class PrefixHit(NamedTuple):
    """The longest usable cached prefix. For a model with ring buffers it ends at a snapshot."""

    hashes: list[bytes]
    pages: list[int]  # its beginning, on the device
    host_pages: list[int]  # the rest
    host_ring: int | None  # unless the device has the snapshot

    @property
    def on_device(self) -> bool:
        return not self.host_pages and self.host_ring is None

    @property
    def first_missing(self) -> bytes:
        return self.hashes[len(self.pages) if self.host_pages else -1]


class Fill(NamedTuple):
    """A prefix whose pages from `start` on, and whose snapshot, are being written. They are held until `end_fill`."""

    hashes: list[bytes]
    pages: list[int]
    start: int
    ring: int | None


class PinnedPrefix(NamedTuple):
    """A prefix that is pinned for a peer to read."""

    pages: list[int]
    ring: int | None


class TieredSnapshots(StateSnapshots):
    """State snapshots, each offloaded as soon as it is made: there are few, and one step may evict many."""

    def __init__(self, rings: Iterable[int], host: HostPool) -> None:
        super().__init__(rings)
        self.pinned: Counter[int] = Counter()
        self._host = host

    def find(self, page_hash: bytes) -> int | None:
        if page_hash in self._ring_of:
            self._ring_of.move_to_end(page_hash)
        return self._ring_of.get(page_hash)

    def reserve(self, avoided: Container[int] = ()) -> int | None:
        if self._free:
            return self._free.pop()
        for page_hash, ring in self._ring_of.items():
            if not self.pinned[ring] and ring not in avoided:
                self._host.abandon(ring)
                return self._ring_of.pop(page_hash)
        return None

    def publish(self, ring: int, page_hash: bytes) -> None:
        if page_hash not in self._ring_of and self._host.available:
            self._host.save([(ring, page_hash)])
        super().publish(ring, page_hash)


class TieredPrefixCache:
    def __init__(
        self, pages: int, rings: Iterable[int], host: HostSize, unread_snapshots: Callable[[], Container[int]]
    ) -> None:
        """`unread_snapshots` returns the snapshots that a step in flight has yet to restore."""
        self.copies: list[Copy] = []  # for the caller to take
        self.host_pages = HostPool(host.pages, lambda pairs, end: self._copy(Copy(True, pairs, (), end)))
        self.host_rings = HostPool(host.snapshots, lambda pairs, end: self._copy(Copy(True, (), pairs, end)))
        self._offloading = OffloadingPool(pages, self.host_pages) if host.pages else None
        self.pool = self._offloading or PagePool(pages)
        self.snapshots = TieredSnapshots(rings, self.host_rings)
        self.pages_from_host = 0
        self.loading: set[bytes] = set()  # by `PrefixHit.first_missing`
        self._unread_snapshots = unread_snapshots

    def find(self, hashes: list[bytes], with_ring: bool) -> PrefixHit:
        pages = self.pool.find_prefix(hashes)
        host_pages = self.host_pages.find_prefix(hashes[len(pages) :])
        count, host_ring = len(pages) + len(host_pages), None
        if with_ring:
            count, host_ring = self._find_snapshot(hashes[:count])
        return PrefixHit(hashes[:count], pages[:count], host_pages[: max(count - len(pages), 0)], host_ring)

    def save_ahead(self, pages: int) -> None:
        """Offloads until `pages` can be allocated without loss. It overshoots, so that copies are few and long."""
        if self._offloading and not self.host_pages.saves and self._offloading.ready < pages:
            self._offloading.save_until_ready(pages + pages // 8)

    def make_room(self, hit: PrefixHit, new_pages: int, spare_pages: int) -> bool:
        """Offloads what the new pages would evict. False if such a save, or a load of this same hit, must end first.

        It saves `spare_pages` more, for the running sequences to take meanwhile, or there would never be enough.
        """
        if not hit.on_device and hit.first_missing in self.loading:
            return False
        if (pool := self._offloading) is None or pool.ready >= len(hit.pages) + new_pages:
            return True
        pool.share(hit.pages)
        self.host_pages.share(hit.host_pages)
        pool.save_until_ready(new_pages + spare_pages)
        enough = pool.ready >= new_pages
        self.host_pages.release(hit.host_pages)
        pool.release(hit.pages)
        return enough or not self.host_pages.saves

    def reserve_idle_ring(self) -> int | None:
        """Reserves a ring buffer for a fill. Fills are not ordered with steps, so an unread snapshot is spared."""
        return self.snapshots.reserve(self._unread_snapshots())

    def begin_fill(self, hit: PrefixHit, hashes: list[bytes], ring: int | None) -> Fill:
        """Allocates the pages of `hashes` that follow the hit's pages on the device."""
        self.pool.share(hit.pages)
        pages = hit.pages + self.pool.allocate(len(hashes) - len(hit.pages))
        return Fill(hashes, pages, len(hit.pages), ring)

    def end_fill(self, fill: Fill, end: int) -> None:
        """Caches the pages before `end`, and the snapshot that follows them. `end` is 0 if nothing arrived."""
        for index in range(fill.start, end):
            self.pool.publish(fill.pages[index], fill.hashes[index])
        self.pool.release(fill.pages)
        if fill.ring is not None and end:
            self.snapshots.publish(fill.ring, fill.hashes[end - 1])
        elif fill.ring is not None:
            self.snapshots.release(fill.ring)

    def load(self, hit: PrefixHit, on_end: Callable[[], None] = lambda: None) -> Fill | None:
        """Starts copying a hit from host memory to the device. None if no ring buffer is free for its snapshot."""
        ring, rings = None, []
        if hit.host_ring is not None:
            if (ring := self.reserve_idle_ring()) is None:
                return None
            rings = [(ring, hit.host_ring)]
            self.host_rings.share([hit.host_ring])
        self.host_pages.share(hit.host_pages)
        self.loading.add(hit.first_missing)
        fill = self.begin_fill(hit, hit.hashes, ring)
        pages = list(zip(fill.pages[fill.start :], hit.host_pages, strict=True))
        self._copy(Copy(False, pages, rings, partial(self._end_load, hit, fill, on_end)))
        return fill

    def pin_prefix(self, hit: PrefixHit, with_ring: bool) -> PinnedPrefix:
        """Pins a hit, which must be on the device, for a peer to read."""
        self.pool.share(hit.pages)
        ring = self.snapshots.find(hit.hashes[-1]) if with_ring and hit.hashes else None
        if ring is not None:
            self.snapshots.pinned[ring] += 1
        return PinnedPrefix(hit.pages, ring)

    def unpin_prefix(self, pinned: PinnedPrefix) -> None:
        self.pool.release(pinned.pages)
        if pinned.ring is not None:
            self.snapshots.pinned[pinned.ring] -= 1

    def _find_snapshot(self, hashes: list[bytes]) -> tuple[int, int | None]:
        for count in range(len(hashes), 0, -1):
            if (host_ring := self.host_rings.find(hashes[count - 1])) is not None:
                self.host_rings.touch([host_ring])
            if self.snapshots.find(hashes[count - 1]) is not None:
                return count, None
            if host_ring is not None:
                return count, host_ring
        return 0, None

    def _end_load(self, hit: PrefixHit, fill: Fill, on_end: Callable[[], None]) -> None:
        self.loading.discard(hit.first_missing)
        self.pages_from_host += len(hit.host_pages)
        self.host_pages.release(hit.host_pages)
        # The device has these pages now, and saves them again if it must.
        self.host_pages.evict_first(hit.host_pages)
        if hit.host_ring is not None:
            self.host_rings.release([hit.host_ring])
        self.end_fill(fill, len(fill.pages))
        on_end()

    def _copy(self, copy: Copy) -> None:
        self.copies.append(copy)
