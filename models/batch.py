"""One step's tokens, as the model sees them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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

    A CUDA graph replays a `padded` batch with other contents, so what differs between steps is only in tensors:
    - `decodes` is fixed. Padding fills it up, or the prompts' first tokens, as one-token sequences like drafts.
    - `chunks` is one span, an upper bound for grids and scratch. Only `chunk_table` has the real chunks.
    - Padding is at position 0, in a slot that maps to a scratch page. Past `decodes`, it forms the last chunk.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: each token's row in `page_table`
    decodes: int  # how many one-token sequences there are
    chunks: tuple[Span, ...]
    chunk_table: Tensor  # [chunks, 4]: the spans, on the device. If `padded`, some have a length of 0
    page_table: Tensor  # [slots, pages of the longest context]
    # Paged: [pages, heads, entries in a page, width]. Ring buffers: [slots, length, width]. Only rows are dense.
    state: Mapping[StateKey, Tensor]
    num_tokens_across_dp: tuple[int, ...]  # the number of tokens on each DP rank of the group
    # A CP rank has one in every `stride` of a chunk's tokens. A layer that has stored its entries in a cache
    # then calls `exchange` on it, which all-gathers the other CP ranks' entries.
    stride: int = 1
    exchange: Callable[[Tensor], None] = lambda cache: None
    padded: bool = False
    # An indexer's top-k, while later layers reuse it. `replace` gives a microbatch a list of its own.
    shared_topk: list[Tensor] = field(default_factory=list, init=False)

    def context(self, span: Span) -> int:
        """The context length of the span's last token."""
        return span.position + (span.length - 1) * self.stride + 1

    def block_ends(self, block_size: int, repeats: int = 1) -> "Batch":
        """A batch of each block's last token, `repeats` times. Causal attention from there sees the whole block."""
        token_ids, positions, slots = (
            rows[block_size - 1 :: block_size].repeat_interleave(repeats)
            for rows in (self.token_ids, self.positions, self.slots)
        )
        return replace(
            self,
            token_ids=token_ids,
            positions=positions,
            slots=slots,
            decodes=len(slots),
            chunks=(),
            chunk_table=self.chunk_table[:0],
        )

    def chunk_spans(self) -> list[Span]:
        """The real chunks. This synchronizes with the device, so it is only for reference implementations."""
        return [span for span in map(Span._make, self.chunk_table.tolist()) if span.length]

    def spans(self, decodes_only: bool = False) -> list[Span]:
        """Every sequence's tokens. Like `chunk_spans`, it is only for reference implementations."""
        rows = zip(self.slots[: self.decodes].tolist(), self.positions[: self.decodes].tolist(), strict=True)
        pieces = [Span(offset, 1, slot, position) for offset, (slot, position) in enumerate(rows)]
        spans: list[Span] = []
        for piece in pieces if decodes_only else pieces + self.chunk_spans():
            last = spans[-1] if spans else None
            if last and (piece.slot, piece.position) == (
                last.slot,
                last.position + last.length * self.stride,
            ):
                spans[-1] = last._replace(length=last.length + piece.length)
            else:
                spans.append(piece)
        return spans


def clip_spans(spans: Iterable[Span], start: int, stop: int) -> Iterator[Span]:
    """The parts of the spans that lie in the batch's rows `start` to `stop`."""
    for offset, length, slot, position in spans:
        first, end = max(offset, start), min(offset + length, stop)
        if first < end:
            yield Span(first, end - first, slot, position + first - offset)


def chunk_table(chunks: Sequence[Span], like: Tensor) -> Tensor:
    """Builds the `chunk_table` of a part of a batch, on the device of the whole batch's table, `like`."""
    if not chunks:
        return like[:0]
    return torch.tensor(chunks, dtype=like.dtype, pin_memory=like.is_cuda).to(like.device, non_blocking=True)
