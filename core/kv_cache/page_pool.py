"""The prefix cache on the device: reference-counted pages with LRU eviction, and state snapshots."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable

from crossfeed.core.kv_cache.page_hash import cache_key
from crossfeed.core.protocol.request import CacheTier, KVEvent


class PagePool:
    """Allocates pages. A page is free, held by sequences, or cached: unreferenced, but still found by its hash."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.changes: list[KVEvent] = []  # for the caller to take
        self._first_unused = 0
        self._returned: list[int] = []  # a heap: low pages first keeps runs contiguous, for transfers
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - self._first_unused + len(self._returned)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - self.held

    def find(self, page_hash: bytes) -> int | None:
        return self._page_of.get(page_hash)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        pages = []
        for page_hash in hashes:
            if (page := self._page_of.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def cost(self, prefix: list[int], new_pages: int) -> int:
        """By how much `available` falls if the prefix is shared and the new pages are allocated."""
        return new_pages + sum(page in self._cached for page in prefix)

    def share(self, pages: list[int]) -> None:
        """Takes a reference to each page."""
        for page in pages:
            self._cached.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def allocate(self, count: int) -> list[int]:
        assert count <= self.available
        pages = sorted(self._take() for _ in range(count))
        self._holders.update(dict.fromkeys(pages, 1))
        return pages

    def publish(self, page: int, page_hash: bytes) -> None:
        """Adds a full page to the prefix cache. Of two pages with equal contents, the first stays."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash
            self._emit_event(page_hash, stored=True)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a sequence's tail is evicted before the prefix that it needs
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._hash_of:
                self._cached[page] = None
            else:
                heapq.heappush(self._returned, page)

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        if self._first_unused < self.size:
            self._first_unused += 1
            return self._first_unused - 1
        page, _ = self._cached.popitem(last=False)
        page_hash = self._hash_of.pop(page)
        del self._page_of[page_hash]
        self._emit_event(page_hash, stored=False)
        return page

    def _emit_event(self, page_hash: bytes, stored: bool) -> None:
        self.changes.append(KVEvent(cache_key(page_hash), CacheTier.DEVICE if stored else CacheTier.NONE))


class StateSnapshots:
    """An LRU cache of ring buffer copies, each under the hash of the page at whose end it was taken."""

    def __init__(self, rings: Iterable[int]) -> None:
        self._free = list(rings)
        self._ring_of: OrderedDict[bytes, int] = OrderedDict()  # next to be evicted first

    def find_latest(self, page_hashes: list[bytes]) -> tuple[int, int | None]:
        """How many of the pages precede the latest snapshot among them, and its ring."""
        for count in range(len(page_hashes), 0, -1):
            if (page_hash := page_hashes[count - 1]) in self._ring_of:
                self._ring_of.move_to_end(page_hash)
                return count, self._ring_of[page_hash]
        return 0, None

    def reserve(self) -> int | None:
        """A ring buffer to copy into, which must then be published or released."""
        if self._free:
            return self._free.pop()
        return self._ring_of.popitem(last=False)[1] if self._ring_of else None

    def publish(self, ring: int, page_hash: bytes) -> None:
        if self._ring_of.setdefault(page_hash, ring) != ring:
            self.release(ring)

    def release(self, ring: int) -> None:
        self._free.append(ring)
