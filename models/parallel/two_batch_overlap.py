"""Two-batch overlap: a step runs as two halves, and one computes while the other's tokens travel.

Each half runs the model's ordinary code in a greenlet, and gives way wherever it would wait for the all-to-all.
Greenlets share the thread, and with it torch's stream, its modes and a graph's capture.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from crossfeed.models.batch import Batch, Span, chunk_table
from crossfeed.models.model import Drafter, LoadedModel
from crossfeed.models.parallel.all_to_all import AllToAll, Arrival, DispatchConfig, Routed, Wait

T = TypeVar("T")
M = TypeVar("M", LoadedModel, Drafter)

# Each half reads all the weights, which a step with fewer tokens than this could not win back.
FEWEST_TOKENS = 32


class _Half(greenlet):
    pass


class TBOAllToAll:
    """An all-to-all whose waits let the other half run first."""

    def __init__(self, inner: AllToAll) -> None:
        self._inner = inner
        self.rank, self.ranks = inner.rank, inner.ranks

    def dispatch(self, tokens: Routed, slots: int, num_tokens_across_dp: tuple[int, ...]) -> Wait[Arrival]:
        return partial(_after_the_other, self._inner.dispatch(tokens, slots, num_tokens_across_dp))

    def combine(self, outputs: Tensor, handle: Any) -> Wait[Tensor]:
        return partial(_after_the_other, self._inner.combine(outputs, handle))


def halved(traffic: DispatchConfig) -> DispatchConfig:
    """What the all-to-all must carry when steps are split."""

    def most(tokens: int) -> int:
        return max(-(-tokens // 2), min(tokens, FEWEST_TOKENS - 1))

    return traffic._replace(
        max_tokens=most(traffic.max_tokens), max_decodes=most(traffic.max_decodes), at_once=2
    )


def overlapped(model: LoadedModel) -> LoadedModel:
    """The model must have been built on a `TBOAllToAll`."""
    if model.drafter and model.drafter.idle_moe_forwards:
        model = replace(model, drafter=_in_halves(model.drafter))
    return _in_halves(model)


def _in_halves(model: M) -> M:
    network = _InHalves(model)
    return replace(model, network=network, idle_moe_forwards=(network.serve_peers,))


class _InHalves:
    def __init__(self, model: LoadedModel | Drafter) -> None:
        self._network, self._services = model.network, model.idle_moe_forwards
        self.residual_shape, self.logits = model.network.residual_shape, model.network.logits

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        if max(batch.num_tokens_across_dp) < FEWEST_TOKENS:
            return self._network.hidden_states(batch, residual)

        def half(rows: slice, num_tokens_across_dp: tuple[int, ...]) -> Tensor | None:
            if rows.start == rows.stop:
                self._serve(num_tokens_across_dp)
                return None
            own = replace(_cut(batch, rows), num_tokens_across_dp=num_tokens_across_dp)
            return self._network.hidden_states(own, None if residual is None else residual[rows])

        tokens = len(batch.positions)
        middle, (firsts, seconds) = -(-tokens // 2), _halves(batch.num_tokens_across_dp)
        outputs = _take_turns(
            [partial(half, slice(0, middle), firsts), partial(half, slice(middle, tokens), seconds)]
        )
        return torch.cat([output for output in outputs if output is not None])

    def serve_peers(self, num_tokens_across_dp: tuple[int, ...]) -> None:
        parts = (
            _halves(num_tokens_across_dp)
            if max(num_tokens_across_dp) >= FEWEST_TOKENS
            else (num_tokens_across_dp,)
        )
        _take_turns([partial(self._serve, part) for part in parts])

    def _serve(self, num_tokens_across_dp: tuple[int, ...]) -> None:
        for serve in self._services:
            serve(num_tokens_across_dp)


def _halves(num_tokens_across_dp: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(-(-tokens // 2) for tokens in num_tokens_across_dp), tuple(
        tokens // 2 for tokens in num_tokens_across_dp
    )


def _cut(batch: Batch, rows: slice) -> Batch:
    """A chunk may be cut in two. The first half is always ahead, so the second finds its state in each layer."""
    chunks = []
    for offset, length, slot, position in batch.chunks:
        first, end = max(offset, rows.start), min(offset + length, rows.stop)
        if first < end:
            chunks.append(Span(first - rows.start, end - first, slot, position + first - offset))
    return replace(
        batch,
        token_ids=batch.token_ids[rows],
        positions=batch.positions[rows],
        slots=batch.slots[rows],
        decodes=max(0, min(batch.decodes, rows.stop) - rows.start),
        chunks=tuple(chunks),
        chunk_table=chunk_table(chunks, batch.chunk_table),
    )


def _take_turns(calls: Sequence[Callable[[], T]]) -> list[T]:
    halves = [_Half(call) for call in calls]
    results: dict[int, T] = {}
    while not all(half.dead for half in halves):
        results |= {number: half.switch() for number, half in enumerate(halves) if not half.dead}
    return [results[number] for number in range(len(halves))]


def _after_the_other(wait: Wait[T]) -> T:
    current = getcurrent()
    if isinstance(current, _Half) and current.parent is not None:
        current.parent.switch()
    return wait()
