"""Turns a plan into the tensors of a Batch."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.core.sequence import PADDING_SLOT, Plan
from crossfeed.models.batch import Batch, Span
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.copies import Copier

_ON_DEVICE = -1  # in place of a token that the host has not seen yet


class Inputs:
    """Holds what stays on the device between steps: each slot's pages, and its last sampled token."""

    def __init__(self, pool: StatePool, limits: SchedulerLimits, copier: Copier) -> None:
        self._pool = pool
        self._copier = copier
        self._page_size = limits.page_size
        slots, pages = limits.max_running + 1, limits.max_context // limits.page_size + 1
        self._page_table = torch.full(
            (slots, pages), pool.scratch_page, dtype=torch.int32, device=copier.device
        )
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=copier.device)

    def map_pages(self, plan: Plan) -> None:
        entries = []
        for sequence, position, _, _ in plan.work:
            if position == sequence.start:
                entries += [(sequence.slot, index, page) for index, page in enumerate(sequence.pages)]
            elif position % self._page_size == 0:
                index = position // self._page_size
                entries.append((sequence.slot, index, sequence.pages[index]))
        if entries:
            slots, indices, pages = self._copier.upload(entries).unbind(1)
            self._page_table[slots, indices] = pages

    def pack(self, plan: Plan, tokens: int) -> Tensor:
        """[token id | position | slot, tokens], padded from the plan's size."""
        packed = np.zeros((3, tokens), dtype=np.int32)
        packed[2, plan.tokens :] = PADDING_SLOT
        packed[:, : len(plan.decodes)] = (
            [s.tokens[at] if at < len(s.tokens) else _ON_DEVICE for s, at, _, _ in plan.decodes],
            [work.position for work in plan.decodes],
            [work.sequence.slot for work in plan.decodes],
        )
        for (offset, length, slot, position), work in zip(chunk_spans(plan), plan.chunks, strict=True):
            columns = packed[:, offset : offset + length]
            columns[0] = work.sequence.tokens[position : position + length]
            columns[1] = np.arange(position, position + length)
            columns[2] = slot
        return self._copier.upload(packed)

    def batch(self, packed: Tensor, chunks: tuple[Span, ...], group_tokens: tuple[int, ...]) -> Batch:
        """Without chunks, this copies nothing from the host, and so can be captured in a graph."""
        token_ids, positions, slots = packed
        return Batch(
            token_ids=torch.where(
                token_ids == _ON_DEVICE, self.last_tokens.index_select(0, slots), token_ids
            ),
            positions=positions,
            slots=slots,
            decodes=chunks[0].offset if chunks else len(token_ids),
            chunks=chunks,
            chunk_table=self._copier.upload(chunks) if chunks else packed.new_empty(0, 4),
            page_table=self._page_table,
            state=self._pool.views,
            group_tokens=group_tokens,
        )


def chunk_spans(plan: Plan) -> tuple[Span, ...]:
    offsets = accumulate((work.length for work in plan.chunks), initial=len(plan.decodes))
    return tuple(
        Span(offset, work.length, work.sequence.slot, work.position)
        for work, offset in zip(plan.chunks, offsets, strict=False)
    )
