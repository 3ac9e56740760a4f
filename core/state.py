"""What a model remembers about a sequence, and where that lies in a page.

A page is contiguous across layers, so that one NIXL descriptor moves a whole run of pages:

    page    = head 0 | head 1 | ... | shared
    segment = each state in turn, as [layers, page_size, width]
"""

from dataclasses import dataclass
from functools import cached_property

ITEM_BYTES = {"float32": 4, "bfloat16": 2}
_ALIGNMENT = 16  # bytes; the widest load that a GPU thread makes


@dataclass(frozen=True)
class PagedState:
    """State that grows with the sequence: `width` values per token, layer and head."""

    name: str
    layers: int
    heads: int | None  # None: shared by all heads
    width: int
    dtype: str


@dataclass(frozen=True)
class PageLayout:
    states: tuple[PagedState, ...]
    page_size: int  # tokens

    @cached_property
    def heads(self) -> int:
        counts = {state.heads for state in self.states if state.heads is not None}
        if len(counts) > 1:
            raise ValueError(f"paged states disagree on the number of heads: {sorted(counts)}")
        return counts.pop() if counts else 0

    @cached_property
    def head_bytes(self) -> int:
        return sum(self._bytes(state) for state in self.states if state.heads is not None)

    @cached_property
    def page_bytes(self) -> int:
        shared = sum(self._bytes(state) for state in self.states if state.heads is None)
        return self.heads * self.head_bytes + shared

    def offset(self, state: PagedState) -> int:
        """Bytes from the start of a page to the state's first head."""
        shared = state.heads is None
        earlier = self.states[: self.states.index(state)]
        within_segment = sum(self._bytes(other) for other in earlier if (other.heads is None) == shared)
        return within_segment + (self.heads * self.head_bytes if shared else 0)

    def _bytes(self, state: PagedState) -> int:
        size = state.layers * self.page_size * state.width * ITEM_BYTES[state.dtype]
        return -(-size // _ALIGNMENT) * _ALIGNMENT
