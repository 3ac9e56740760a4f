"""A step in plain numbers, which every rank of a replica can run. Only the first rank knows the requests."""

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
# follows it, how many drafts to make, and how to draw them.
_END = np.dtype(
    [
        *((name, "i4") for name in ("row", "verifies", "next_token", "drafts")),
        ("temperature", "f4"),
        ("seed", "i8"),
    ]
)
_NO_ENDS = np.empty(0, _END)


class Step(NamedTuple):
    shape: StepShape
    tokens: int  # without padding
    packed: NDArray[np.int32]  # [token id | position | slot, tokens with padding]
    chunks: tuple[Span, ...]
    new_pages: list[tuple[int, int, int]]  # slot, index among its pages, page
    restores: list[tuple[int, int]]  # rings to copy, from and to, before the step
    saves: list[tuple[int, int]]  # and after it
    scored: list[tuple[int, int]]  # a row of the batch, and the prompt's token that follows it
    top_count: int  # how many of the likeliest tokens each scored row names
    # Rows whose position is too far by the drafts that the step before rejects, which only the device knows.
    # Each is its index, and then its token id for each number of those, from 0.
    unverified_drafts: list[tuple[int, ...]]
    ends: NDArray[np.void]  # an _END for each sequence, if there is a draft model

    @property
    def decodes(self) -> int:
        return self.chunks[0].offset if self.chunks else self.tokens

    @property
    def predictions(self) -> int:
        """Rows of logits: one for each sequence and each draft."""
        return self.decodes + len(self.chunks)


def describe(plan: ScheduledBatch, shape: StepShape, limits: SchedulerLimits) -> Step:
    offsets = accumulate((work.length for work in plan.chunks), initial=len(plan.decodes) + plan.drafts)
    chunks = tuple(
        Span(offset, work.length, work.sequence.slot, work.position)
        for work, offset in zip(plan.chunks, offsets, strict=False)
    )
    return Step(
        shape,
        plan.tokens,
        _pack(plan, chunks, shape.bucket or plan.tokens, limits.speculation),
        chunks,
        _new_pages(plan, limits.page_size),
        restores=[(ring, sequence.slot) for sequence, _, ring in plan.restores],
        saves=[(sequence.slot, ring) for sequence, _, ring in plan.saves],
        scored=list(_scored(plan)) if plan.scored else [],
        top_count=max(
            (work.sequence.request.sampling.prompt_logprobs or 0 for work in plan.scored), default=0
        ),
        unverified_drafts=list(_doubts(plan, limits.speculation)) if plan.unverified_drafts else [],
        ends=np.array(list(_ends(plan)), _END) if limits.speculation.has_model else _NO_ENDS,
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
        packed=table(step.packed),
        chunks=table(step.chunks),
        new_pages=table(step.new_pages),
        restores=table(step.restores),
        saves=table(step.saves),
        scored=table(step.scored),
        top_count=step.top_count,
        unverified_drafts=table(step.unverified_drafts),
        unverified_width=len(step.unverified_drafts[0]) if step.unverified_drafts else 1,
        draft_inputs=step.ends.tobytes(),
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
        np.frombuffer(command.packed, np.int32).reshape(3, -1).copy(),
        tuple(Span(*row) for row in rows(command.chunks, 4)),
        rows(command.new_pages, 3),
        rows(command.restores, 2),
        rows(command.saves, 2),
        rows(command.scored, 2),
        command.top_count,
        rows(command.unverified_drafts, command.unverified_width),
        np.frombuffer(command.draft_inputs, _END),
    )


def _pack(
    plan: ScheduledBatch, chunks: tuple[Span, ...], tokens: int, speculation: SpeculativeConfig
) -> NDArray[np.int32]:
    packed = np.zeros((3, tokens), dtype=np.int32)
    packed[2, plan.tokens :] = PADDING_SLOT
    decodes = packed[:, : len(plan.decodes)]
    decodes[0] = [s.tokens[at] if at < len(s.tokens) else ON_DEVICE for s, at, _, _ in plan.decodes]
    decodes[1] = [work.position for work in plan.decodes]
    decodes[2] = [work.sequence.slot for work in plan.decodes]
    if plan.drafts:
        decodes = decodes.repeat([work.length for work in plan.decodes], axis=1)
        depths = np.array([depth for work in plan.decodes for depth in range(work.length)])
        decodes[0, depths > 0] = [draft for work in plan.decodes for draft in _drafts(work, speculation)]
        decodes[1] += depths
        packed[:, : len(depths)] = decodes
    for (offset, length, slot, position), work in zip(chunks, plan.chunks, strict=True):
        columns = packed[:, offset : offset + length]
        columns[0] = work.sequence.tokens[position : position + length]
        columns[1] = np.arange(position, position + length)
        columns[2] = slot
    return packed


def _drafts(work: ScheduledSeq, speculation: SpeculativeConfig, rejected: int = 0) -> list[int]:
    if speculation.has_model:
        return [ON_DEVICE - number for number in range(1, work.length)]
    return work.sequence.guesses.after(work.position - rejected, work.length - 1)


def _doubts(plan: ScheduledBatch, speculation: SpeculativeConfig) -> Iterator[tuple[int, ...]]:
    offsets = accumulate((work.length for work in plan.decodes), initial=0)
    for work, offset in zip(plan.decodes, offsets, strict=False):
        if doubt := plan.unverified_drafts.get(work.sequence):
            cases = (
                [ON_DEVICE, *_drafts(work, speculation, min(rejected, doubt))]
                for rejected in range(speculation.tokens + 1)
            )
            yield from zip(range(offset, offset + work.length), *cases, strict=True)


def _ends(plan: ScheduledBatch) -> Iterator[tuple[int, bool, int, int, float, int]]:
    ends = accumulate(work.length for work in plan.work)
    for index, ((sequence, position, length, samples), end) in enumerate(zip(plan.work, ends, strict=True)):
        verifies, params = index < len(plan.decodes) and length > 1, sequence.request.sampling
        next_token = ON_DEVICE if samples else sequence.tokens[position + length]
        yield (
            end - 1,
            verifies,
            next_token,
            sequence.drafted,
            0 if params.greedy else params.temperature,
            params.seed,
        )


def _new_pages(plan: ScheduledBatch, page_size: int) -> list[tuple[int, int, int]]:
    """The pages that begin within each work, or among the positions after it that a draft model writes."""
    entries = []
    for sequence, position, length, _ in plan.work:
        if position == sequence.start:
            entries += [(sequence.slot, index, page) for index, page in enumerate(sequence.pages)]
        elif -position % page_size < length + sequence.drafted:
            first, end = -(-position // page_size), -(-(position + length + sequence.drafted) // page_size)
            pages = enumerate(sequence.pages[first:end], first)
            entries += [(sequence.slot, index, page) for index, page in pages]
    return entries


def _scored(plan: ScheduledBatch) -> Iterator[tuple[int, int]]:
    offsets = accumulate((work.length for work in plan.work), initial=0)
    first_row = dict(zip(plan.work, offsets, strict=False))
    for work in plan.scored:
        yield from enumerate((work.sequence.tokens[at] for at in work.predicted), first_row[work])
