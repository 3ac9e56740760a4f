"""What a model remembers about a sequence, and where that lies in memory.

A page is contiguous across layers, so that one NIXL descriptor moves a whole run of pages. Likewise, all of a
sequence's ring states are one block:

    page    = head 0 | head 1 | ... | shared
    segment = each paged state in turn, as [layers, entries, width]
    ring    = each ring state in turn, as [layers, length, width]
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from crossfeed.core.errors import SetupError

ITEM_BYTES = {"float32": 4, "bfloat16": 2}
_ALIGNMENT = 16  # bytes; the widest load that a GPU thread makes
_USUAL_PAGE_SIZE = 32


@dataclass(frozen=True)
class PagedState:
    """State that grows with the sequence: `width` values per entry, layer and head."""

    name: str
    layers: int
    heads: int | None  # None: shared by all heads
    width: int
    dtype: str
    tokens_per_entry: int = 1


@dataclass(frozen=True)
class RingState:
    """State of a fixed size: `width` values for each of the last `length` positions, at position % length."""

    name: str
    layers: int
    length: int
    width: int
    dtype: str


State = PagedState | RingState


def choose_page_size(states: Iterable[State], asked: int | None) -> int:
    """A page holds whole entries of every state."""
    multiple = math.lcm(*(state.tokens_per_entry for state in states if isinstance(state, PagedState)))
    if asked and asked % multiple:
        raise SetupError(f"cache.page_size is {asked}, but this model needs a multiple of {multiple}")
    return asked or math.lcm(multiple, _USUAL_PAGE_SIZE)


@dataclass(frozen=True)
class StateLayout:
    states: tuple[State, ...]
    page_size: int  # tokens

    @cached_property
    def heads(self) -> int:
        counts = {state.heads for state in self.states if isinstance(state, PagedState) and state.heads}
        if len(counts) > 1:
            raise ValueError(f"paged states disagree on the number of heads: {sorted(counts)}")
        return counts.pop() if counts else 0

    @cached_property
    def head_bytes(self) -> int:
        return self._bytes(self.states, "head")

    @cached_property
    def page_bytes(self) -> int:
        return self.heads * self.head_bytes + self._bytes(self.states, "shared")

    @cached_property
    def ring_bytes(self) -> int:
        return self._bytes(self.states, "ring")

    def rows(self, state: State) -> int:
        """How many entries one layer has, in a page or in a ring."""
        return state.length if isinstance(state, RingState) else self.page_size // state.tokens_per_entry

    def offset(self, state: State) -> int:
        """Bytes from the start of a page, or of a ring, to the state's first head."""
        segment = _segment(state)
        before = self._bytes(self.states[: self.states.index(state)], segment)
        return before + (self.heads * self.head_bytes if segment == "shared" else 0)

    def _bytes(self, states: Iterable[State], segment: str) -> int:
        sizes = (
            s.layers * self.rows(s) * s.width * ITEM_BYTES[s.dtype] for s in states if _segment(s) == segment
        )
        return sum(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)


def _segment(state: State) -> str:
    return "ring" if isinstance(state, RingState) else "head" if state.heads else "shared"
