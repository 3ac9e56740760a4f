"""Who owns each page and snapshot in host memory, and which copies to make there.

No step waits for a copy. The pages that the device would evict next are saved ahead of time, and stay usable
meanwhile. A save whose source is reused before it ends is thrown away.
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

Pairs = Sequence[tuple[int, int]]  # a number on the device, and one in host memory


class HostSize(NamedTuple):
    """The same on every rank of a replica."""

    pages: int = 0
    snapshots: int = 0


NO_HOST_TIER = HostSize()


def size_host_tier(byte_count: int, ranks: Sequence[StateLayout]) -> HostSize:
    """What fits in `byte_count` on each of a replica's `ranks`."""
    if not byte_count:
        return NO_HOST_TIER
    pages_each = _TOKENS_PER_SNAPSHOT // ranks[0].page_size
    snapshots = 0
    if any(rank.ring_bytes for rank in ranks):
        share = max(rank.ring_bytes + pages_each * rank.page_bytes for rank in ranks)
        snapshots = max(byte_count // share, 1)
    pages = min((byte_count - snapshots * rank.ring_bytes) // rank.page_bytes for rank in ranks)
    if pages < 1:
        least = max(rank.page_bytes + rank.ring_bytes for rank in ranks)
        raise SetupError(
            f"cache.host_memory ({format_bytes(byte_count)}) is less than one page"
            f"{' and one snapshot' * snapshots} ({least:,} bytes)"
        )
    return HostSize(pages, snapshots)


class Copy(NamedTuple):
    """Every rank makes it, after the steps that were launched before it."""

    to_host: bool
    pages: Pairs
    rings: Pairs
    on_end: Callable[[], None]


class HostSlots(PagePool):
    """For pages, or for snapshots. A slot is held while a copy writes or reads it."""

    def __init__(self, size: int, start_save: Callable[[Pairs, Callable[[], None]], None]) -> None:
        super().__init__(size)
        self.on_change: Callable[[bytes, bool], None] = lambda page_hash, stored: None
        self.saves = 0  # in flight
        self.saving: dict[int, object] = {}  # the sources that are still intact, each with its save
        self._start_save = start_save

    def save(self, sources: Sequence[tuple[int, bytes]]) -> None:
        """At most `available` numbers on the device, with their hashes. The first will be evicted first."""
        slots = {source: self._page_of[name] for source, name in sources if name in self._page_of}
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
        for source, name in sources:
            if self.saving.get(source) is sources:
                del self.saving[source]
                self.publish(slots[source], name)
        self.release([slots[source] for source, _ in reversed(sources)])

    def _announce(self, page_hash: bytes, stored: bool) -> None:
        self.on_change(page_hash, stored)


class SpillingPool(PagePool):
    """The device's pages. In the order of eviction, the cached ones are saved, being saved, or unsaved."""

    def __init__(self, size: int, host: HostSlots) -> None:
        super().__init__(size)
        self._host = host
        self._unsaved: OrderedDict[int, None] = OrderedDict()
        host.on_change = self._announce_in_host

    @property
    def ready(self) -> int:
        """How many pages can be allocated without losing any."""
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

    def _announce(self, page_hash: bytes, stored: bool) -> None:
        if stored or self._host.find(page_hash) is None:
            super()._announce(page_hash, stored)
        else:
            self.changes.append(KVEvent(cache_key(page_hash), CacheTier.HOST))

    def _announce_in_host(self, page_hash: bytes, stored: bool) -> None:
        if page_hash not in self._page_of:
            self.changes.append(KVEvent(cache_key(page_hash), CacheTier.HOST if stored else CacheTier.NONE))
