"""Context parallelism: each strand takes its share of a step's tokens through the layers."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.batch import Batch, Span, chunk_table
from crossfeed.models.model import Network
from crossfeed.models.parallel.parallel_state import CPGroup


def in_strands(network: Network, strands: CPGroup) -> Network:
    """The result takes and returns all of the step's tokens, as `network` would."""
    return network if strands.size == 1 else _InStrands(network, strands)


class _InStrands:
    def __init__(self, network: Network, strands: CPGroup) -> None:
        self._network, self._strands = network, strands
        self.residual_shape, self.logits = network.residual_shape, network.logits

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        strands = self._strands
        own_residual = None if residual is None else strands.own_rows(residual)
        output = self._network.hidden_states(_own_batch(batch, strands), own_residual)
        return strands.gather(output).transpose(0, 1).flatten(0, 1)[: len(batch.positions)]


def _own_batch(batch: Batch, strands: CPGroup) -> Batch:
    """Padding gives every strand as many tokens, so that none sits out an exchange, and shapes suit a graph."""
    positions, chunks = strands.own_rows(batch.positions), tuple(_own_chunks(batch, strands))
    return replace(
        batch,
        token_ids=strands.own_rows(batch.token_ids),
        positions=positions,
        slots=strands.own_rows(batch.slots, PADDING_SLOT),
        decodes=chunks[0].offset if chunks else len(positions),
        chunks=chunks,
        chunk_table=chunk_table(chunks, batch.chunk_table),
        num_tokens_across_dp=strands.spread(batch.num_tokens_across_dp),
        stride=strands.size,
        exchange=_exchange(batch, strands),
    )


def _own_chunks(batch: Batch, strands: CPGroup) -> Iterator[Span]:
    """Padding comes last, and so is a chunk in a batch that has any."""
    tokens, count = len(batch.positions), strands.size
    for offset, length, slot, position in batch.chunks:
        if own := range((strands.rank - offset) % count, length, count):
            yield Span((offset + own.start) // count, len(own), slot, position + own.start)
    if batch.chunks and 0 < tokens % count <= strands.rank:
        yield Span(tokens // count, 1, PADDING_SLOT, 0)


def _exchange(batch: Batch, strands: CPGroup) -> Callable[[Tensor], None]:
    """Entries travel as they are stored, so every strand comes to hold the same bytes."""
    slots, positions = strands.deal(batch.slots, PADDING_SLOT), strands.deal(batch.positions)
    page_size = next(iter(batch.state.values())).shape[2]
    pages, rows = batch.page_table[slots, positions // page_size].long(), (positions % page_size).long()

    def exchange(cache: Tensor) -> None:
        entries = cache[:, 0].view(torch.uint8)
        entries[pages, rows] = strands.gather(entries[pages[strands.rank], rows[strands.rank]])

    return exchange
