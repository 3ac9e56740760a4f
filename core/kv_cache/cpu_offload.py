"""CPU offload of the prefix cache: which pages and snapshots are in host memory, and which copies to make.

No step waits for a copy. The pages that the device would evict next are saved ahead of time, and stay usable
meanwhile. A save whose source is reused before it ends is discarded.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from crossfeed.core.errors import SetupError, format_bytes
from crossfeed.core.kv_cache.page_hash import cache_key
from crossfeed.core.kv_cache.page_pool import PagePool
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.protocol.request import CacheTier, KVEvent

_TOKENS_PER_SNAPSHOT = 2048  # half the interval, since each prompt also leaves one near its end

Pairs = Sequence[tuple[int, int]]  # an index on the device, and one in host memory


class HostSize(NamedTuple):
    """The capacity of CPU offload, which is the same on every rank of a replica."""

    pages: int = 0
    snapshots: int = 0


NO_HOST_TIER = HostSize()


def size_host_tier(byte_count: int, ranks: Sequence[StateLayout]) -> HostSize:
    """Splits `byte_count` between pages and snapshots, so that they fit on each of a replica's `ranks`."""
    if not byte_count:
        return NO_HOST_TIER
    pages_each = _TOKENS_PER_SNAPSHOT // ranks[0].page_size
    snapshots = 0
    if any(rank.ring_bytes for rank in ranks):
        snapshot_bytes = max(rank.ring_bytes + pages_each * rank.page_bytes for rank in ranks)
        snapshots = max(byte_count // snapshot_bytes, 1)
    pages = min((byte_count - snapshots * rank.ring_bytes) // rank.page_bytes for rank in ranks)
    if pages < 1:
        minimum = max(rank.page_bytes + rank.ring_bytes for rank in ranks)
        raise SetupError(
            f"cache.host_memory ({format_bytes(byte_count)}) is less than one page"
            f"{' and one snapshot' * snapshots} ({minimum:,} bytes)"
        )
    return HostSize(pages, snapshots)


class Copy(NamedTuple):
    """A copy between the device and host memory. Every rank makes it, after the steps launched before it."""

    to_host: bool
    pages: Pairs
    rings: Pairs
    on_end: Callable[[], None]


class HostPool(PagePool):
    """Host memory's slots for pages, or for snapshots. A slot is held while a copy writes or reads it."""

    def __init__(self, size: int, start_save: Callable[[Pairs, Callable[[], None]], None]) -> None:
        super().__init__(size)
        self.on_change: Callable[[bytes, bool], None] = lambda page_hash, stored: None
        self.saves = 0  # in flight
        self.saving: dict[int, object] = {}  # the sources that are still intact, each with its save
        self._start_save = start_save

    def save(self, sources: Sequence[tuple[int, bytes]]) -> None:
        """Offloads at most `available` device indices, given with their hashes. The first will be evicted first."""
        slots = {
            source: self._page_of[page_hash] for source, page_hash in sources if page_hash in self._page_of
        }
        self.share(list(slots.values()))
        missing = sorted(source for source, _ in sources if source not in slots)
        pairs = list(zip(missing, self.allocate(len(missing)), strict=True))
        slots.update(pairs)
        self.saving.update(dict.fromkeys(slots, sources))
        self.saves += 1
        self._start_save(pairs, partial(self._end_save, sources, slots))

    def abandon(self, source: int) -> None:
        self.saving.pop(source, None)

    def touch(self, slots: list[int]) -> None:
        self.share(slots)
        self.release(slots)

    def evict_first(self, slots: list[int]) -> None:
        for slot in slots:
            if slot in self._cached:
                self._cached.move_to_end(slot, last=False)

    def _end_save(self, sources: Sequence[tuple[int, bytes]], slots: dict[int, int]) -> None:
        self.saves -= 1
        for source, page_hash in sources:
            if self.saving.get(source) is sources:
                del self.saving[source]
                self.publish(slots[source], page_hash)
        self.release([slots[source] for source, _ in reversed(sources)])

    def _emit_event(self, page_hash: bytes, stored: bool) -> None:
        self.on_change(page_hash, stored)


class OffloadingPool(PagePool):
    """The device's page pool under CPU offload. In eviction order, cached pages are saved, being saved, or unsaved."""

    def __init__(self, size: int, host: HostPool) -> None:
        super().__init__(size)
        self._host = host
        self._unsaved: OrderedDict[int, None] = OrderedDict()
        host.on_change = self._emit_host_event

    @property
    def ready(self) -> int:
        """How many pages can be allocated without evicting an unsaved page."""
        return self.available - len(self._unsaved) - len(self._host.saving)

    def save_until_ready(self, pages: int) -> None:
        count = min(pages - self.available + len(self._unsaved), len(self._unsaved), self._host.available)
        if count > 0:
            coldest = [self._unsaved.popitem(last=False)[0] for _ in range(count)]
            self._host.save([(page, self._hash_of[page]) for page in coldest])

    def share(self, pages: list[int]) -> None:
        super().share(pages)
        for page in pages:
            self._reclaim(page)

    def release(self, pages: list[int]) -> None:
        super().release(pages)
        self._unsaved.update((page, None) for page in reversed(pages) if page in self._cached)

    def _take(self) -> int:
        self._reclaim(page := super()._take())
        return page

    def _reclaim(self, page: int) -> None:
        self._unsaved.pop(page, None)
        self._host.abandon(page)

    def _emit_event(self, page_hash: bytes, stored: bool) -> None:
        if stored or self._host.find(page_hash) is None:
            super()._emit_event(page_hash, stored)
        else:
            self.changes.append(KVEvent(cache_key(page_hash), CacheTier.HOST))

    def _emit_host_event(self, page_hash: bytes, stored: bool) -> None:
        if page_hash not in self._page_of:
            self.changes.append(KVEvent(cache_key(page_hash), CacheTier.HOST if stored else CacheTier.NONE))
