"""One step's tokens, as the model sees them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class StateKey(NamedTuple):
    """Names one layer's KV cache or ring buffer."""

    name: str
    layer: int  # among the rank's layers that have this state


class Span(NamedTuple):
    """A sequence's tokens in a batch."""

    offset: int  # in the batch
    length: int
    slot: int
    position: int  # of the first token, in its sequence


@dataclass(frozen=True)
class Batch:
    """A step's decode tokens, followed by its prefill chunks. Index tensors are int32.

    Drafts follow their sequence's one token, and each counts as a one-token sequence of the same slot.
    A CUDA graph replays a batch with other contents, so what differs between decode steps is only in
    tensors. Padding is a one-token sequence at position 0, in a slot that maps to a scratch page.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: each token's row in `page_table`
    decodes: int  # how many one-token sequences there are
    chunks: tuple[Span, ...]
    chunk_table: Tensor  # [len(chunks), 4]: `chunks`, on the device
    page_table: Tensor  # [slots, pages of the longest context]
    # Paged: [pages, heads, entries in a page, width]. Ring buffers: [slots, length, width]. Only rows are dense.
    state: Mapping[StateKey, Tensor]
    num_tokens_across_dp: tuple[int, ...]  # the number of tokens on each DP rank of the group
    # A CP rank has one in every `stride` of a chunk's tokens. A layer that has stored its entries in a cache
    # then calls `exchange` on it, which all-gathers the other CP ranks' entries.
    stride: int = 1
    exchange: Callable[[Tensor], None] = lambda cache: None

    def context(self, span: Span) -> int:
        """The context length of the span's last token."""
        return span.position + (span.length - 1) * self.stride + 1

    def spans(self) -> Iterator[Span]:
        """Yields every sequence. This synchronizes with the device, so it is only for reference implementations."""
        slots, positions = self.slots[: self.decodes].tolist(), self.positions[: self.decodes].tolist()
        first = 0
        for end in range(1, self.decodes + 1):
            following = slots[end - 1], positions[end - 1] + self.stride
            if end == self.decodes or (slots[end], positions[end]) != following:
                yield Span(first, end - first, slots[first], positions[first])
                first = end
        yield from self.chunks


def chunk_table(chunks: Sequence[Span], like: Tensor) -> Tensor:
    """Builds the `chunk_table` of a part of a batch, on the device of the whole batch's table, `like`."""
    if not chunks:  # as in every graph, where nothing may be copied from the host
        return like[:0]
    return torch.tensor(chunks, dtype=like.dtype, pin_memory=like.is_cuda).to(like.device, non_blocking=True)
