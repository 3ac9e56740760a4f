"""The KV cache's memory layout: the paged state and the ring buffers that a model's layers declare.

A page is contiguous across layers, so that one NIXL descriptor moves a whole run of pages. Likewise, all of a
sequence's ring states are one block:

    page    = head 0 | head 1 | ... | shared
    segment = each paged state in turn, as [layers, entries, width]
    ring    = each ring state in turn, as [layers, length, width]

A rank describes only what it holds: its PP stage's layers, and its TP rank's heads.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from crossfeed.core.errors import SetupError

PACKED = "uint8"  # the bytes of FP8 entries and their scales: see `models.kernels.paged_cache`
ITEM_BYTES = {"float32": 4, "bfloat16": 2, PACKED: 1}
_ALIGNMENT = 16  # bytes; the widest load that a GPU thread makes
_DEFAULT_PAGE_SIZE = 32


@dataclass(frozen=True)
class PagedState:
    """State that grows with the sequence: `width` values per entry, layer and head."""

    name: str
    layers: tuple[int, ...]  # their numbers in the whole model
    heads: int | None  # None: shared by all heads
    width: int
    dtype: str
    tokens_per_entry: int = 1
    first_head: int = 0  # its number in the whole model


@dataclass(frozen=True)
class RingState:
    """State of a fixed size: `width` values for each of the last `length` positions, at position % length."""

    name: str
    layers: tuple[int, ...]
    length: int
    width: int
    dtype: str


State = PagedState | RingState


def choose_page_size(states: Iterable[State], asked: int | None) -> int:
    """Checks or chooses a page size at which a page holds whole entries of every state."""
    multiple = math.lcm(*(state.tokens_per_entry for state in states if isinstance(state, PagedState)))
    if asked and asked % multiple:
        raise SetupError(f"cache.page_size is {asked}, but this model needs a multiple of {multiple}")
    return asked or math.lcm(multiple, _DEFAULT_PAGE_SIZE)


@dataclass(frozen=True)
class StateLayout:
    states: tuple[State, ...]
    page_size: int  # tokens

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "StateLayout":
        def state(keys: dict[str, Any]) -> State:
            keys["layers"] = tuple(keys["layers"])
            return RingState(**keys) if "length" in keys else PagedState(**keys)

        keys = json.loads(text)
        return cls(tuple(map(state, keys["states"])), keys["page_size"])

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
        """A page's size. Never zero, so that a PP stage with only ring buffers can count pages like the others."""
        return self.heads * self.head_bytes + self._bytes(self.states, "shared") or _ALIGNMENT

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

    def layer_bytes(self, state: State) -> int:
        """The bytes of one layer in a page or a ring: of one head, if the state has heads."""
        return self.rows(state) * state.width * ITEM_BYTES[state.dtype]

    def padding(self, state: State) -> int:
        """The unused bytes after the state's last layer."""
        return -len(state.layers) * self.layer_bytes(state) % _ALIGNMENT

    def _bytes(self, states: Iterable[State], segment: str) -> int:
        chosen = (state for state in states if _segment(state) == segment)
        return sum(len(state.layers) * self.layer_bytes(state) + self.padding(state) for state in chosen)


def _segment(state: State) -> str:
    return "ring" if isinstance(state, RingState) else "head" if state.heads else "shared"
