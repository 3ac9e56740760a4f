"""Copies of sequences' rings, by the hash of the prefix that they follow.

Rings are overwritten as a sequence grows, so a prefix hit can end only where a copy was kept. Copies are made
and read by steps, in the order of the steps, so one can be evicted without regard to steps in flight.
"""

from collections import OrderedDict
from collections.abc import Iterable


class Snapshots:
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
        """A ring to copy into, which must then be published or given back."""
        if self._free:
            return self._free.pop()
        return self._ring_of.popitem(last=False)[1] if self._ring_of else None

    def publish(self, ring: int, page_hash: bytes) -> None:
        if self._ring_of.setdefault(page_hash, ring) != ring:
            self.give_back(ring)

    def give_back(self, ring: int) -> None:
        self._free.append(ring)
