"""A step's inputs as plain numbers, which the driver broadcasts. Only the driver knows the requests."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import PADDING_SLOT, ScheduledBatch, ScheduledSeq
from crossfeed.core.scheduler.speculation import SpeculativeConfig
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.batch import Span
from crossfeed.proto.follower_pb2 import StepCommand

ON_DEVICE = -1  # in place of a token that the host has not seen yet. Draft n, from 1, is ON_DEVICE - n.

# What a draft model must know of a sequence: its last row, whether it has drafts that may be rejected, the token that
# follows it, how many drafts to make, and how to sample them.
_DRAFT_INPUT = np.dtype(
    [
        *((name, "i4") for name in ("row", "verifies", "next_token", "drafts")),
        ("temperature", "f4"),
        ("seed", "i8"),
    ]
)
_NO_DRAFT_INPUTS = np.empty(0, _DRAFT_INPUT)


class Step(NamedTuple):
    shape: StepShape
    tokens: int  # without padding
    decodes: int  # the first of those, drafts included
    packed: NDArray[np.int32]  # [token id | position | slot, tokens with padding]
    chunks: tuple[Span, ...]
    new_pages: list[tuple[int, int, int]]  # slot, index among its pages, page
    restores: list[tuple[int, int]]  # rings to copy, from and to, before the step
    saves: list[tuple[int, int]]  # and after it
    scored: list[tuple[int, int]]  # a row of the batch, and the prompt's token that follows it
    top_count: int  # how many of the likeliest tokens each scored row names
    # Rows whose position is too high by the drafts that the previous step rejects, which only the device knows.
    # Each entry is a row's index, and then its token id for each number of rejected drafts, from 0.
    unverified_drafts: list[tuple[int, ...]]
    draft_inputs: NDArray[np.void]  # a _DRAFT_INPUT for each sequence, if there is a draft model

    @property
    def predictions(self) -> int:
        """Rows of logits: one for each sequence and each draft."""
        return self.decodes + len(self.chunks)


def build_step(batch: ScheduledBatch, shape: StepShape, limits: SchedulerLimits) -> Step:
    decodes, padding = len(batch.decodes) + batch.drafts, (shape.bucket and batch.chunk_padding) or 0
    offsets = accumulate((seq.length for seq in batch.chunks), initial=decodes + padding)
    chunks = tuple(
        Span(offset, seq.length, seq.sequence.slot, seq.position)
        for seq, offset in zip(batch.chunks, offsets, strict=False)
    )
    return Step(
        shape,
        batch.tokens,
        decodes,
        _pack(batch, chunks, shape.bucket or batch.tokens, limits.speculation),
        chunks,
        _new_pages(batch, limits),
        restores=[(ring, sequence.slot) for sequence, _, ring in batch.restores],
        saves=[(sequence.slot, ring) for sequence, _, ring in batch.saves],
        scored=list(_scored(batch, chunks)) if batch.scored else [],
        top_count=max(
            (seq.sequence.request.sampling.prompt_logprobs or 0 for seq in batch.scored), default=0
        ),
        unverified_drafts=list(_unverified_rows(batch, chunks, limits.speculation))
        if batch.unverified_drafts
        else [],
        draft_inputs=np.array(list(_draft_inputs(batch, chunks)), _DRAFT_INPUT)
        if limits.speculation.has_model
        else _NO_DRAFT_INPUTS,
    )


def encode_step(step: Step) -> StepCommand:
    def table(rows: Any) -> bytes:
        return np.asarray(rows, dtype=np.int32).tobytes()

    return StepCommand(
        num_tokens_across_dp=step.shape.num_tokens_across_dp,
        bucket=step.shape.bucket,
        drafts=step.shape.drafts,
        drafting_tokens=step.shape.drafting_tokens,
        drafting_bucket=step.shape.drafting_bucket,
        tokens=step.tokens,
        decodes=step.decodes,
        packed=table(step.packed),
        chunks=table(step.chunks),
        new_pages=table(step.new_pages),
        restores=table(step.restores),
        saves=table(step.saves),
        scored=table(step.scored),
        top_count=step.top_count,
        unverified_drafts=table(step.unverified_drafts),
        unverified_width=len(step.unverified_drafts[0]) if step.unverified_drafts else 1,
        draft_inputs=step.draft_inputs.tobytes(),
    )


def decode_step(command: StepCommand) -> Step:
    def rows(table: bytes, width: int) -> list[Any]:
        return list(map(tuple, np.frombuffer(table, np.int32).reshape(-1, width).tolist()))

    return Step(
        StepShape(
            tuple(command.num_tokens_across_dp),
            command.bucket or None,
            command.drafts,
            tuple(command.drafting_tokens),
            command.drafting_bucket or None,
        ),
        command.tokens,
        command.decodes,
        np.frombuffer(command.packed, np.int32).reshape(3, -1).copy(),
        tuple(Span(*row) for row in rows(command.chunks, 4)),
        rows(command.new_pages, 3),
        rows(command.restores, 2),
        rows(command.saves, 2),
        rows(command.scored, 2),
        command.top_count,
        rows(command.unverified_drafts, command.unverified_width),
        np.frombuffer(command.draft_inputs, _DRAFT_INPUT),
    )


def _pack(
    batch: ScheduledBatch, chunks: tuple[Span, ...], tokens: int, speculation: SpeculativeConfig
) -> NDArray[np.int32]:
    packed = np.zeros((3, tokens), dtype=np.int32)
    packed[2] = PADDING_SLOT
    decodes = packed[:, : len(batch.decodes)]
    decodes[0] = [s.tokens[at] if at < len(s.tokens) else ON_DEVICE for s, at, _, _ in batch.decodes]
    decodes[1] = [seq.position for seq in batch.decodes]
    decodes[2] = [seq.sequence.slot for seq in batch.decodes]
    if batch.drafts:
        decodes = decodes.repeat([seq.length for seq in batch.decodes], axis=1)
        depths = np.array([depth for seq in batch.decodes for depth in range(seq.length)])
        decodes[0, depths > 0] = [draft for seq in batch.decodes for draft in _drafts(seq, speculation)]
        decodes[1] += depths
        packed[:, : len(depths)] = decodes
    for (offset, length, slot, position), seq in zip(chunks, batch.chunks, strict=True):
        columns = packed[:, offset : offset + length]
        columns[0] = seq.sequence.tokens[position : position + length]
        columns[1] = np.arange(position, position + length)
        columns[2] = slot
    return packed


def _drafts(seq: ScheduledSeq, speculation: SpeculativeConfig, rejected: int = 0) -> list[int]:
    if speculation.has_model:
        return [ON_DEVICE - number for number in range(1, seq.length)]
    return seq.sequence.draft_tokens.after(seq.position - rejected, seq.length - 1)


def _unverified_rows(
    batch: ScheduledBatch, chunks: tuple[Span, ...], speculation: SpeculativeConfig
) -> Iterator[tuple[int, ...]]:
    for seq, offset in _first_rows(batch, chunks):
        if unverified := batch.unverified_drafts.get(seq.sequence):
            cases = (
                [ON_DEVICE, *_drafts(seq, speculation, min(rejected, unverified))]
                for rejected in range(speculation.tokens + 1)
            )
            yield from zip(range(offset, offset + seq.length), *cases, strict=True)


def _first_rows(batch: ScheduledBatch, chunks: tuple[Span, ...]) -> Iterator[tuple[ScheduledSeq, int]]:
    yield from zip(batch.decodes, accumulate((seq.length for seq in batch.decodes), initial=0), strict=False)
    yield from zip(batch.chunks, (span.offset for span in chunks), strict=True)


def _draft_inputs(
    batch: ScheduledBatch, chunks: tuple[Span, ...]
) -> Iterator[tuple[int, bool, int, int, float, int]]:
    for index, ((sequence, position, length, samples), row) in enumerate(_first_rows(batch, chunks)):
        verifies, params = index < len(batch.decodes) and length > 1, sequence.request.sampling
        next_token = ON_DEVICE if samples else sequence.tokens[position + length]
        yield (
            row + length - 1,
            verifies,
            next_token,
            sequence.num_model_drafts,
            0 if params.greedy else params.temperature,
            params.seed,
        )


def _new_pages(batch: ScheduledBatch, limits: SchedulerLimits) -> list[tuple[int, int, int]]:
    """New page table entries: pages that begin in the scheduled positions, or in those that a draft model writes."""
    entries, page_size = [], limits.page_size
    for sequence, position, length, _ in batch.work:
        if sequence.num_model_drafts:
            length += limits.speculation.draft_positions(sequence.num_model_drafts)
        if position == sequence.start:
            entries += [(sequence.slot, index, page) for index, page in enumerate(sequence.pages)]
        elif -position % page_size < length:
            first, end = -(-position // page_size), -(-(position + length) // page_size)
            pages = enumerate(sequence.pages[first:end], first)
            entries += [(sequence.slot, index, page) for index, page in pages]
    return entries


def _scored(batch: ScheduledBatch, chunks: tuple[Span, ...]) -> Iterator[tuple[int, int]]:
    first_row = dict(_first_rows(batch, chunks))
    for seq in batch.scored:
        yield from enumerate((seq.sequence.tokens[at] for at in seq.predicted), first_row[seq])
