"""Plans a KV transfer: the byte ranges that each rank reads, resharded between any two TP and PP layouts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.kv_cache.state_layout import RingState, StateLayout


class ByteRange(NamedTuple):
    """A contiguous copy. Offsets are from the start of each pool."""

    source: int
    target: int
    length: int


class Match(NamedTuple):
    """What one rank reads from one source rank, for any page and any ring buffer."""

    source: int  # among the ranks of its replica
    source_page_bytes: int
    target_page_bytes: int
    in_page: tuple[ByteRange, ...]  # from the start of each page
    in_ring: tuple[ByteRange, ...]

    def pages(self, source_pages: Sequence[int], target_pages: Sequence[int]) -> list[ByteRange]:
        return join_ranges(
            ByteRange(there * self.source_page_bytes + source, here * self.target_page_bytes + target, length)
            for there, here in zip(source_pages, target_pages, strict=True)
            for source, target, length in self.in_page
        )

    def ring(self, source_start: int, target_start: int) -> list[ByteRange]:
        """The ranges of a ring buffer, given where it begins in each pool."""
        return [ByteRange(source_start + r.source, target_start + r.target, r.length) for r in self.in_ring]


class _Cell(NamedTuple):
    """One head of one layer of a state: the unit that no layout divides. It is the same on every rank."""

    state: str
    layer: int
    head: int | None
    in_ring: bool
    dtype: str
    length: int


class _Location(NamedTuple):
    offset: int
    padding: int  # unused bytes that follow


def match_state(sources: Sequence[StateLayout], target: StateLayout, reader: int = 0) -> list[Match]:
    """Finds each of `target`'s bytes, once, among the ranks of the source replica.

    Replicated state comes from a rank that is read anyway. Otherwise `reader`, the target's rank, selects the
    source, so that the readers spread over the holders.
    """
    for source in sources:
        check_same_format({"page_size": str(source.page_size)}, {"page_size": str(target.page_size)})
    held = [dict(_cells(source)) for source in sources]
    chosen: dict[int, dict[bool, list[ByteRange]]] = defaultdict(lambda: {False: [], True: []})
    # Cells with the fewest holders come first.
    for cell, here in sorted(_cells(target), key=lambda item: item[0].head is None):
        holders = [rank for rank, cells in enumerate(held) if cell in cells]
        if not holders:
            raise RequestError(
                f"prefill does not hold {cell.state} of layer {cell.layer} as decode does", ErrorCode.INTERNAL
            )
        rank = next((rank for rank in holders if rank in chosen), holders[reader % len(holders)])
        there = held[rank][cell]
        length = cell.length + min(there.padding, here.padding)  # with padding, equal layouts give one range
        chosen[rank][cell.in_ring].append(ByteRange(there.offset, here.offset, length))

    def joined(ranges: list[ByteRange]) -> tuple[ByteRange, ...]:
        return tuple(join_ranges(sorted(ranges)))

    return [
        Match(rank, sources[rank].page_bytes, target.page_bytes, joined(ranges[False]), joined(ranges[True]))
        for rank, ranges in sorted(chosen.items())
    ]


def _cells(layout: StateLayout) -> Iterator[tuple[_Cell, _Location]]:
    for state in layout.states:
        start, length, in_ring = layout.offset(state), layout.layer_bytes(state), isinstance(state, RingState)
        heads: Sequence[int | None] = [None]
        if not isinstance(state, RingState) and state.heads:
            heads = range(state.first_head, state.first_head + state.heads)
        for head_index, head in enumerate(heads):
            for index, layer in enumerate(state.layers):
                offset = start + head_index * layout.head_bytes + index * length
                padding = layout.padding(state) if layer == state.layers[-1] else 0
                yield _Cell(state.name, layer, head, in_ring, state.dtype, length), _Location(offset, padding)


def join_ranges(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """Coalesces ranges that are adjacent on both sides, since a NIXL descriptor's cost hardly depends on its size."""
    joined: list[ByteRange] = []
    for new in ranges:
        last = joined[-1] if joined else None
        if last and new.source - last.source == new.target - last.target == last.length:
            joined[-1] = last._replace(length=last.length + new.length)
        else:
            joined.append(new)
    return joined


def check_same_format(source: Mapping[str, str], target: Mapping[str, str]) -> None:
    for field in sorted({*source, *target}):
        if source.get(field) != target.get(field):
            raise RequestError(
                f"prefill and decode differ in {field}: {source.get(field)} and {target.get(field)}",
                ErrorCode.INTERNAL,
            )
