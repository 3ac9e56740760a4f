"""Turns a step into the tensors of a Batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.limits import SchedulerLimits
from crossfeed.models.batch import Batch, Span
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.copies import Copier
from crossfeed.workers.native.step import ON_DEVICE, Step


class Outcomes(NamedTuple):
    """What each slot's last step left for its next, which is launched before the host has heard of it."""

    table: Tensor  # [rejected | token | a draft model's drafts, slots], int32

    @property
    def tokens(self) -> Tensor:
        return self.table[1]

    @property
    def rejected(self) -> Tensor:
        """How many drafts, if the step had any."""
        return self.table[0]

    @property
    def drafts(self) -> Tensor:
        return self.table[2:]


class Inputs:
    """Holds what stays on the device between steps: each slot's pages, and its last step's outcome."""

    def __init__(self, pool: StatePool, limits: SchedulerLimits, copier: Copier) -> None:
        self._pool = pool
        self._copier = copier
        slots, pages = limits.max_running + 1, limits.max_context // limits.page_size + 1
        self._page_table = torch.full(
            (slots, pages), pool.scratch_page, dtype=torch.int32, device=copier.device
        )
        drafts = limits.speculation.tokens if limits.speculation.has_model else 0
        self.outcomes = Outcomes(torch.zeros(2 + drafts, slots, dtype=torch.int32, device=copier.device))
        self._last_tokens = self.outcomes.tokens

    def map_pages(self, entries: list[tuple[int, int, int]]) -> None:
        if entries:
            slots, indices, pages = self._copier.upload(entries).unbind(1)
            self._page_table[slots, indices] = pages

    def pack(self, step: Step) -> Tensor:
        """`step.packed` on the device, with its doubts settled and its drafts filled in."""
        packed = self._copier.upload(step.packed)
        has_drafts = len(step.ends) and step.ends["verifies"].any()
        if not (step.doubts or has_drafts):
            return packed
        token_ids, positions, slots = packed = packed.clone()
        if step.doubts:
            doubts = self._copier.upload(step.doubts)
            rows = doubts[:, 0]
            rejected = self.outcomes.rejected[slots[rows]]
            token_ids[rows] = doubts[:, 1:].gather(1, rejected[:, None].long())[:, 0]
            positions[rows] -= rejected
        if has_drafts:  # such an id, negated, is its row of the table
            left = self.outcomes.table[(-token_ids).clamp_(min=0), slots]
            torch.where(token_ids < 0, left, token_ids, out=token_ids)
        return packed

    def batch(self, packed: Tensor, chunks: tuple[Span, ...], group_tokens: tuple[int, ...]) -> Batch:
        """Without chunks, this copies nothing from the host, and so can be captured in a graph."""
        token_ids, positions, slots = packed
        return Batch(
            token_ids=torch.where(
                token_ids == ON_DEVICE, self._last_tokens.index_select(0, slots), token_ids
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
