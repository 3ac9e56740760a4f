"""Two-batch overlap (TBO): a step runs as two microbatches, and one computes during the other's all-to-all.

Each microbatch runs the model's ordinary code in a greenlet, and yields wherever it would wait for the all-to-all.
Greenlets share the thread, and with it torch's stream, its modes and a CUDA graph's capture.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from crossfeed.models.batch import Batch, clip_spans
from crossfeed.models.model import Drafter, LoadedModel
from crossfeed.models.parallel.all_to_all import AllToAll, Arrival, DispatchConfig, RoutedTokens, Wait

T = TypeVar("T")
M = TypeVar("M", LoadedModel, Drafter)

# Each microbatch reads all the weights, which a step with fewer tokens than this could not win back.
FEWEST_TOKENS = 32


class _Microbatch(greenlet):
    pass


class TBOAllToAll:
    """An all-to-all whose waits yield to the other microbatch first."""

    def __init__(self, inner: AllToAll) -> None:
        self._inner = inner
        self.rank, self.ranks = inner.rank, inner.ranks

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        return partial(_yield_then_wait, self._inner.dispatch(tokens, slots, tokens_per_rank))

    def combine(self, outputs: Tensor, handle: Any) -> Wait[Tensor]:
        return partial(_yield_then_wait, self._inner.combine(outputs, handle))


def microbatch_config(config: DispatchConfig) -> DispatchConfig:
    """The dispatch config for steps that are split into two microbatches."""

    def limit(tokens: int) -> int:
        return max(-(-tokens // 2), min(tokens, FEWEST_TOKENS - 1))

    return config._replace(
        max_tokens=limit(config.max_tokens),
        max_decodes=limit(config.max_decodes),
        max_bucket=limit(config.max_bucket),
        at_once=2,
    )


def max_step_tokens(microbatch_tokens: int) -> int:
    """The limit on a step's tokens that keeps each microbatch, and each step that stays whole, within theirs."""
    return 2 * microbatch_tokens if microbatch_tokens >= FEWEST_TOKENS - 1 else microbatch_tokens


def with_two_batch_overlap(model: LoadedModel) -> LoadedModel:
    """Wraps a model for two-batch overlap. It must have been built on a `TBOAllToAll`."""
    if model.drafter and model.drafter.idle_moe_forwards:
        model = replace(model, drafter=_wrap(model.drafter))
    return _wrap(model)


def _wrap(model: M) -> M:
    network = TwoBatchOverlapNetwork(model)
    return replace(model, network=network, idle_moe_forwards=(network.idle_forward,))


class TwoBatchOverlapNetwork:
    def __init__(self, model: LoadedModel | Drafter) -> None:
        self._network, self._idle_forwards = model.network, model.idle_moe_forwards
        self.residual_shape, self.logits = model.network.residual_shape, model.network.logits

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        if max(batch.num_tokens_across_dp) < FEWEST_TOKENS:
            return self._network.hidden_states(batch, residual)

        def run_microbatch(rows: slice, num_tokens_across_dp: tuple[int, ...]) -> Tensor | None:
            if rows.start == rows.stop:
                self._run_idle(num_tokens_across_dp)
                return None
            own = replace(_cut(batch, rows), num_tokens_across_dp=num_tokens_across_dp)
            return self._network.hidden_states(own, None if residual is None else residual[rows])

        tokens = len(batch.positions)
        slices = slice(0, middle := -(-tokens // 2)), slice(middle, tokens)
        splits = zip(slices, _split_counts(batch.num_tokens_across_dp), strict=True)
        outputs = _interleave([partial(run_microbatch, *split) for split in splits])
        return torch.cat([output for output in outputs if output is not None])

    def idle_forward(self, num_tokens_across_dp: tuple[int, ...]) -> None:
        if max(num_tokens_across_dp) < FEWEST_TOKENS:
            self._run_idle(num_tokens_across_dp)
        else:
            _interleave([partial(self._run_idle, counts) for counts in _split_counts(num_tokens_across_dp)])

    def _run_idle(self, num_tokens_across_dp: tuple[int, ...]) -> None:
        for forward in self._idle_forwards:
            forward(num_tokens_across_dp)


def _split_counts(num_tokens_across_dp: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    firsts = tuple(-(-tokens // 2) for tokens in num_tokens_across_dp)
    return firsts, tuple(tokens // 2 for tokens in num_tokens_across_dp)


def _cut(batch: Batch, rows: slice) -> Batch:
    """Slices a batch, perhaps inside a chunk. The first microbatch runs ahead, so the second finds its KV."""
    clipped = clip_spans(batch.chunks, rows.start, rows.stop)
    chunks = tuple(span._replace(offset=span.offset - rows.start) for span in clipped)
    return replace(
        batch,
        token_ids=batch.token_ids[rows],
        positions=batch.positions[rows],
        slots=batch.slots[rows],
        decodes=max(0, min(batch.decodes, rows.stop) - rows.start),
        chunks=chunks,
        chunk_table=_clip_table(batch.chunk_table, rows) if chunks else batch.chunk_table[:0],
    )


def _clip_table(table: Tensor, rows: slice) -> Tensor:
    """`clip_spans` on the device, for a CUDA graph. A chunk outside `rows` gets a length and a position of 0."""
    offsets, lengths, slots, positions = table.unbind(1)
    firsts, ends = (row.clamp(rows.start, rows.stop) for row in (offsets, offsets + lengths))
    positions = (positions + firsts - offsets) * (firsts < ends)
    return torch.stack([firsts - rows.start, ends - firsts, slots, positions], dim=1)


def _interleave(calls: Sequence[Callable[[], T]]) -> list[T]:
    microbatches = [_Microbatch(call) for call in calls]
    results: dict[int, T] = {}
    while not all(each.dead for each in microbatches):
        results |= {number: each.switch() for number, each in enumerate(microbatches) if not each.dead}
    return [results[number] for number in range(len(microbatches))]


def _yield_then_wait(wait: Wait[T]) -> T:
    current = getcurrent()
    if isinstance(current, _Microbatch) and current.parent is not None:
        current.parent.switch()
    return wait()
