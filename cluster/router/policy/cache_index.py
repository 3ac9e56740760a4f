"""A router's index of each replica's prefix cache, and the keys by which a prompt is looked up there."""

from bisect import bisect_left
from collections.abc import Sequence

from crossfeed.core.kv_cache.page_hash import cache_key, page_hashes
from crossfeed.core.protocol.events import KVEvents


class CacheIndex:
    def __init__(self) -> None:
        self.keys: set[int] = set()  # in either tier
        self.in_host: set[int] = set()  # those of them that are not on the device
        self._number = 0

    def apply(self, events: KVEvents) -> bool:
        """Applies the events. False if earlier ones were lost, so the index is inexact until a snapshot."""
        complete = events.snapshot or events.sequence_number == self._number + (not events.empty)
        self._number = events.sequence_number
        if events.snapshot:
            self.keys.clear()
            self.in_host.clear()
        self.keys.difference_update(events.removed)
        self.keys.update(events.stored, events.offloaded)
        if self.in_host:
            self.in_host.difference_update(events.removed, events.stored)
        self.in_host.update(events.offloaded)
        return complete

    def count_pages(self, keys: Sequence[int], known: int = 0) -> int:
        """Counts the leading keys that are cached, from `known` on. Caches evict tails first, so this bisects."""
        cached = self.keys
        if known == len(keys) or keys[known] not in cached:
            return known
        return bisect_left(keys, True, known + 1, key=lambda key: key not in cached)

    def count_in_host(self, keys: Sequence[int], pages: int) -> int:
        """Counts those of the first `pages`, all cached, that are in host memory alone. Tails are offloaded first."""
        if not self.in_host:
            return 0
        return pages - bisect_left(keys, True, 0, pages, key=self.in_host.__contains__)


class Prefix(dict[tuple[int, int], list[int]]):
    """The keys of an attempt's reusable pages, by page size and lookahead. Each list is hashed when first asked for."""

    def __init__(self, tokens: Sequence[int], salt: bytes, reusable: bool = True) -> None:
        self.tokens = tokens
        self._salt = salt
        self._reusable = reusable

    def __missing__(self, paging: tuple[int, int]) -> list[int]:
        # The last token is always computed, since that yields the next. A page may only look ahead to it.
        page_size, lookahead = paging
        tokens = self.tokens[: len(self.tokens) - 1 + lookahead]
        hashes = page_hashes(tokens, page_size, self._salt, lookahead) if page_size and self._reusable else ()
        keys = self[paging] = list(map(cache_key, hashes))
        return keys
