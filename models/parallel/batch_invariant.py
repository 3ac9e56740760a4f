"""TP and EP whose sums have one order, wherever a token lies in its batch and wherever its experts are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels import ops
from crossfeed.models.kernels.fused_moe import sum_experts, truncate_topk_weights
from crossfeed.models.parallel.all_to_all import AllToAll, Arrival, DispatchConfig, RoutedTokens, Wait
from crossfeed.models.parallel.parallel_state import ParallelState, TPGroup, gather


class _Choices(NamedTuple):
    tokens: RoutedTokens | None  # None if the backend adds them
    handle: Any  # the backend's


class BatchInvariantAllToAll:
    """Sends a row for each of a token's experts, and adds what returns in the order of the token's choices.

    A backend would add a rank's experts first, and so round by the group's width and the experts' placement.
    """

    def __init__(
        self, inner: AllToAll, adds_in_order: Callable[[tuple[int, ...]], bool] = lambda _: False
    ) -> None:
        """`adds_in_order`: whether the backend's next exchange, of these token counts, adds as `sum_experts` does."""
        self._inner, self._adds_in_order = inner, adds_in_order
        self.rank, self.ranks = inner.rank, inner.ranks

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        hidden, ids, weights = tokens
        if is_in_order := self._adds_in_order(tokens_per_rank):
            sent = RoutedTokens(hidden, ids, truncate_topk_weights(weights, hidden.dtype))
        else:
            top_k, ids = ids.shape[1], ids.reshape(-1, 1)
            sent = RoutedTokens(hidden.repeat_interleave(top_k, 0), ids, weights.new_ones(ids.shape))
            tokens_per_rank = tuple(count * top_k for count in tokens_per_rank)
        arrival = self._inner.dispatch(sent, slots, tokens_per_rank)

        def arrive() -> Arrival:
            received, handle = arrival()
            return received, _Choices(None if is_in_order else tokens, handle)

        return arrive

    def combine(self, outputs: Tensor, handle: _Choices) -> Wait[Tensor]:
        returned = self._inner.combine(outputs, handle.handle)
        if handle.tokens is None:
            return returned
        hidden, ids, weights = handle.tokens
        return lambda: sum_experts(returned().view(*ids.shape, hidden.shape[1]), ids, weights)


def row_dispatch_config(config: DispatchConfig) -> DispatchConfig:
    """What the backend of a `BatchInvariantAllToAll` carries: `top_k` times the rows, each for one expert."""
    return config._replace(
        top_k=1,
        max_tokens=config.max_tokens * config.top_k,
        max_decodes=config.max_decodes * config.top_k,
        max_bucket=config.max_bucket * config.top_k,
        deterministic=False,
    )


class BatchInvariantTPGroup(TPGroup):
    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Adds in rank order. A ring all-reduce would start each part of the buffer at another rank."""
        return partial_sum if self.size == 1 else ops.sum(gather(partial_sum, self.group), 0)

    def as_partial_sum(self, own: Tensor, tokens: int) -> Tensor:
        """Gives every row to the first rank, since each rounds it together with its part of the shared experts."""
        if self.size == 1:
            return own
        padded = F.pad(own, (0, 0, 0, len(self._slice(tokens, 0)) - len(own)))
        rows = gather(padded, self.group).flatten(0, 1)[:tokens]
        return torch.zeros_like(rows) if self.rank else rows


def with_batch_invariance(
    all_to_all: AllToAll, parallel: ParallelState, device: torch.device
) -> tuple[AllToAll, ParallelState]:
    """The all-to-all of several ranks must have been opened with a deterministic `DispatchConfig`."""
    tp = BatchInvariantTPGroup(parallel.tp.rank, parallel.tp.size, parallel.tp.group)
    if all_to_all.ranks == 1 and device.type == "cpu":  # a GPU's `fused_experts` adds as `sum_experts` does
        all_to_all = BatchInvariantAllToAll(all_to_all)
    return all_to_all, parallel._replace(tp=tp)
