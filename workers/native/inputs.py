"""Turns a step into the tensors of a Batch."""

import torch
from torch import Tensor

from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.models.batch import Batch, Span
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.copies import Copier
from crossfeed.workers.native.step import ON_DEVICE


class Inputs:
    """Holds what stays on the device between steps: each slot's pages, and its last sampled token."""

    def __init__(self, pool: StatePool, limits: SchedulerLimits, copier: Copier) -> None:
        self._pool = pool
        self._copier = copier
        slots, pages = limits.max_running + 1, limits.max_context // limits.page_size + 1
        self._page_table = torch.full(
            (slots, pages), pool.scratch_page, dtype=torch.int32, device=copier.device
        )
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=copier.device)

    def map_pages(self, entries: list[tuple[int, int, int]]) -> None:
        if entries:
            slots, indices, pages = self._copier.upload(entries).unbind(1)
            self._page_table[slots, indices] = pages

    def batch(self, packed: Tensor, chunks: tuple[Span, ...], group_tokens: tuple[int, ...]) -> Batch:
        """Without chunks, this copies nothing from the host, and so can be captured in a graph."""
        token_ids, positions, slots = packed
        return Batch(
            token_ids=torch.where(token_ids == ON_DEVICE, self.last_tokens.index_select(0, slots), token_ids),
            positions=positions,
            slots=slots,
            decodes=chunks[0].offset if chunks else len(token_ids),
            chunks=chunks,
            chunk_table=self._copier.upload(chunks) if chunks else packed.new_empty(0, 4),
            page_table=self._page_table,
            state=self._pool.views,
            group_tokens=group_tokens,
        )
