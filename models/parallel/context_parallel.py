"""Context parallelism (CP): each CP rank runs the layers on its own part of a step's tokens."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.batch import Batch, Span, chunk_table
from crossfeed.models.model import Network
from crossfeed.models.parallel.parallel_state import CPGroup


def with_cp(network: Network, cp: CPGroup) -> Network:
    """Wraps a network for CP. The wrapper takes and returns all of the step's tokens, as `network` would."""
    return network if cp.size == 1 else CPNetwork(network, cp)


class CPNetwork:
    def __init__(self, network: Network, cp: CPGroup) -> None:
        self._network, self._cp = network, cp
        self.residual_shape, self.logits = network.residual_shape, network.logits

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        assert not (batch.padded and batch.chunks), "the host splits chunks, so a CUDA graph has none"
        cp = self._cp
        own_residual = None if residual is None else cp.local_rows(residual)
        output = self._network.hidden_states(_local_batch(batch, cp), own_residual)
        return cp.all_gather(output).transpose(0, 1).flatten(0, 1)[: len(batch.positions)]


def _local_batch(batch: Batch, cp: CPGroup) -> Batch:
    """This CP rank's batch, padded to the others' size, so that it joins every collective and suits a CUDA graph."""
    positions, chunks = cp.local_rows(batch.positions), tuple(_local_chunks(batch, cp))
    return replace(
        batch,
        token_ids=cp.local_rows(batch.token_ids),
        positions=positions,
        slots=cp.local_rows(batch.slots, PADDING_SLOT),
        decodes=chunks[0].offset if chunks else len(positions),
        chunks=chunks,
        chunk_table=chunk_table(chunks, batch.chunk_table),
        num_tokens_across_dp=cp.token_counts(batch.num_tokens_across_dp),
        stride=cp.size,
        exchange=_exchange(batch, cp),
    )


def _local_chunks(batch: Batch, cp: CPGroup) -> Iterator[Span]:
    """Yields this CP rank's part of each chunk. Padding comes last, so after chunks it must be a chunk too."""
    tokens, count = len(batch.positions), cp.size
    for offset, length, slot, position in batch.chunks:
        if own := range((cp.rank - offset) % count, length, count):
            yield Span((offset + own.start) // count, len(own), slot, position + own.start)
    if batch.chunks and 0 < tokens % count <= cp.rank:
        yield Span(tokens // count, 1, PADDING_SLOT, 0)


def _exchange(batch: Batch, cp: CPGroup) -> Callable[[Tensor], None]:
    """Returns the all-gather of a cache's new entries. They are sent as stored, so CP ranks hold the same bytes."""
    slots, positions = cp.round_robin(batch.slots, PADDING_SLOT), cp.round_robin(batch.positions)
    page_size = next(iter(batch.state.values())).shape[2]
    pages, rows = batch.page_table[slots, positions // page_size].long(), (positions % page_size).long()

    def exchange(cache: Tensor) -> None:
        entries = cache[:, 0].view(torch.uint8)
        entries[pages, rows] = cp.all_gather(entries[pages[cp.rank], rows[cp.rank]])

    return exchange
