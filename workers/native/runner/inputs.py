"""Turns a step into the tensors of a Batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.core.scheduler.step_shape import MAX_GRAPH_CHUNKS, StepShape, max_graph_prefix
from crossfeed.models.batch import Batch, Span, clip_spans
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.step import ON_DEVICE, Step


class LastTokens(NamedTuple):
    """Each slot's last sampled token and drafts. The next step reads them on the device, before the host has them."""

    table: Tensor  # [rejected | token | a draft model's drafts, slots], int32

    @property
    def tokens(self) -> Tensor:
        return self.table[1]

    @property
    def rejected(self) -> Tensor:
        """How many of its drafts the last step rejected, if it had any."""
        return self.table[0]

    @property
    def drafts(self) -> Tensor:
        return self.table[2:]


class InputBuilder:
    """Holds what stays on the device between steps: the page table, and each slot's last tokens."""

    def __init__(self, pool: StatePool, limits: SchedulerLimits, copier: Copier) -> None:
        self._pool = pool
        self._copier = copier
        slots, pages = limits.max_running + 1, limits.max_context // limits.page_size + 1
        self._page_table = torch.full(
            (slots, pages), pool.scratch_page, dtype=torch.int32, device=copier.device
        )
        drafts = limits.speculation.tokens if limits.speculation.has_model else 0
        self.last_tokens = LastTokens(torch.zeros(2 + drafts, slots, dtype=torch.int32, device=copier.device))
        self._last_token_ids = self.last_tokens.tokens
        self._max_decodes, self._max_prefix = limits.max_decode_tokens, max_graph_prefix(limits)
        self._no_chunks = self._page_table.new_empty(0, 4)

    def map_pages(self, entries: list[tuple[int, int, int]]) -> None:
        if entries:
            width = self._page_table.shape[1]
            places, pages = self._copier.upload(
                [[slot * width + index for slot, index, _ in entries], [page for _, _, page in entries]]
            )
            self._page_table.view(-1).scatter_(0, places, pages)  # quicker to launch than indexing

    def pack(self, step: Step) -> Tensor:
        """Uploads `step.packed`, corrected for the previous step's rejected drafts, with a draft model's filled in."""
        packed = self._pack_unverified(step) if step.unverified_drafts else self._copier.upload(step.packed)
        if not (len(step.draft_inputs) and step.draft_inputs["verifies"].any()):
            return packed
        token_ids, _, slots = packed = packed.clone()
        stored = self.last_tokens.table[
            (-token_ids).clamp_(min=0), slots
        ]  # a draft's id, negated, is its row
        torch.where(token_ids < 0, stored, token_ids, out=token_ids)
        return packed

    def chunk_table(self, chunks: tuple[Span, ...], bucket: int | None) -> Tensor:
        """Uploads a step's chunks, or with a `bucket`, their parts past the decode rows and then the padding."""
        if bucket and bucket > self._max_decodes:
            spans = list(clip_spans(chunks, self._max_decodes, bucket))
            end = spans[-1].offset + spans[-1].length if spans else self._max_decodes
            spans.append(Span(end, bucket - end, PADDING_SLOT, 0))
            assert len(spans) <= MAX_GRAPH_CHUNKS and all(span.position <= self._max_prefix for span in spans)
            table = np.tile(Span(bucket, 0, PADDING_SLOT, 0), (MAX_GRAPH_CHUNKS, 1))
            table[: len(spans)] = spans
            return self._copier.upload(table)
        return self._copier.upload(chunks) if chunks and not bucket else self._no_chunks

    def batch(self, packed: Tensor, chunk_table: Tensor, chunks: tuple[Span, ...], shape: StepShape) -> Batch:
        """Builds the model's batch. With a bucket it ignores `chunks`, so a CUDA graph can capture it."""
        token_ids, positions, slots = packed
        if shape.bucket:
            rows = shape.bucket - self._max_decodes
            chunks = (Span(self._max_decodes, rows, PADDING_SLOT, self._max_prefix),) if rows > 0 else ()
        return Batch(
            token_ids=torch.where(
                token_ids == ON_DEVICE, self._last_token_ids.index_select(0, slots), token_ids
            ),
            positions=positions,
            slots=slots,
            decodes=chunks[0].offset if chunks else len(token_ids),
            chunks=chunks,
            chunk_table=chunk_table,
            page_table=self._page_table,
            state=self._pool.views,
            num_tokens_across_dp=shape.num_tokens_across_dp,
            padded=shape.bucket is not None,
        )

    def _pack_unverified(self, step: Step) -> Tensor:
        """The host packs the step for each number of rejected drafts, and the device picks each row's case."""
        unverified_drafts = np.array(step.unverified_drafts).T
        rows, token_ids = unverified_drafts[0], unverified_drafts[1:]
        cases = np.repeat(step.packed[None], len(token_ids), axis=0)
        cases[:, 0, rows] = token_ids
        cases[:, 1, rows] -= np.arange(len(cases), dtype=np.int32)[:, None]
        on_device = self._copier.upload(cases)
        rejected = self.last_tokens.rejected.index_select(0, on_device[0, 2])
        return on_device.gather(0, rejected.long().expand(1, 3, -1))[0]
