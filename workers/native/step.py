"""A step in plain numbers, which every rank of a replica can run. Only the first rank knows the requests."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.core.sequence import PADDING_SLOT, Plan
from crossfeed.core.step_shape import StepShape
from crossfeed.models.batch import Span
from crossfeed.proto.follower_pb2 import StepOrder

ON_DEVICE = -1  # in place of a token that the host has not seen yet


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

    @property
    def decodes(self) -> int:
        return self.chunks[0].offset if self.chunks else self.tokens

    @property
    def sequences(self) -> int:
        return self.decodes + len(self.chunks)


def describe(plan: Plan, shape: StepShape, page_size: int) -> Step:
    offsets = accumulate((work.length for work in plan.chunks), initial=len(plan.decodes))
    chunks = tuple(
        Span(offset, work.length, work.sequence.slot, work.position)
        for work, offset in zip(plan.chunks, offsets, strict=False)
    )
    return Step(
        shape,
        plan.tokens,
        _pack(plan, chunks, shape.bucket or plan.tokens),
        chunks,
        _new_pages(plan, page_size),
        restores=[(ring, sequence.slot) for sequence, _, ring in plan.restores],
        saves=[(sequence.slot, ring) for sequence, _, ring in plan.saves],
        scored=list(_scored(plan)) if plan.scored else [],
        top_count=max(
            (work.sequence.request.sampling.prompt_logprobs or 0 for work in plan.scored), default=0
        ),
    )


def encode_step(step: Step) -> StepOrder:
    def table(rows: Any) -> bytes:
        return np.asarray(rows, dtype=np.int32).tobytes()

    return StepOrder(
        group_tokens=step.shape.group_tokens,
        bucket=step.shape.bucket,
        tokens=step.tokens,
        packed=table(step.packed),
        chunks=table(step.chunks),
        new_pages=table(step.new_pages),
        restores=table(step.restores),
        saves=table(step.saves),
        scored=table(step.scored),
        top_count=step.top_count,
    )


def decode_step(order: StepOrder) -> Step:
    def rows(table: bytes, width: int) -> list[Any]:
        return list(map(tuple, np.frombuffer(table, np.int32).reshape(-1, width).tolist()))

    return Step(
        StepShape(tuple(order.group_tokens), order.bucket if order.HasField("bucket") else None),
        order.tokens,
        np.frombuffer(order.packed, np.int32).reshape(3, -1).copy(),
        tuple(Span(*row) for row in rows(order.chunks, 4)),
        rows(order.new_pages, 3),
        rows(order.restores, 2),
        rows(order.saves, 2),
        rows(order.scored, 2),
        order.top_count,
    )


def _pack(plan: Plan, chunks: tuple[Span, ...], tokens: int) -> NDArray[np.int32]:
    packed = np.zeros((3, tokens), dtype=np.int32)
    packed[2, plan.tokens :] = PADDING_SLOT
    packed[:, : len(plan.decodes)] = (
        [s.tokens[at] if at < len(s.tokens) else ON_DEVICE for s, at, _, _ in plan.decodes],
        [work.position for work in plan.decodes],
        [work.sequence.slot for work in plan.decodes],
    )
    for (offset, length, slot, position), work in zip(chunks, plan.chunks, strict=True):
        columns = packed[:, offset : offset + length]
        columns[0] = work.sequence.tokens[position : position + length]
        columns[1] = np.arange(position, position + length)
        columns[2] = slot
    return packed


def _new_pages(plan: Plan, page_size: int) -> list[tuple[int, int, int]]:
    entries = []
    for sequence, position, _, _ in plan.work:
        if position == sequence.start:
            entries += [(sequence.slot, index, page) for index, page in enumerate(sequence.pages)]
        elif position % page_size == 0:
            index = position // page_size
            entries.append((sequence.slot, index, sequence.pages[index]))
    return entries


def _scored(plan: Plan) -> Iterator[tuple[int, int]]:
    offsets = accumulate((work.length for work in plan.work), initial=0)
    first_row = dict(zip(plan.work, offsets, strict=False))
    for work in plan.scored:
        yield from enumerate((work.sequence.tokens[at] for at in work.predicted), first_row[work])
