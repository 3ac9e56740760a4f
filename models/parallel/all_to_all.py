"""The all-to-all interface (dispatch and combine). `contract.py` checks a backend against it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.platform import fp8_dtype
from crossfeed.models.quantization.quantized import ActQuant

T = TypeVar("T")
Wait = Callable[[], T]  # ends an exchange that has begun; to be called once


class RoutedTokens(NamedTuple):
    """Tokens with their top-k experts. An id of -1 means no expert, whatever its weight."""

    hidden: Tensor  # [tokens, hidden]
    expert_ids: Tensor  # [tokens, top_k], int32
    weights: Tensor  # [tokens, top_k], float32


class ReceivedTokens(NamedTuple):
    """Rows that arrive with their top-k experts, as local ids. With FP8 dispatch, they stay quantized."""

    hidden: LinearInput  # [rows, hidden]
    expert_ids: Tensor  # [rows, top_k], int32
    weights: Tensor  # [rows, top_k], float32


class BatchedTokens(NamedTuple):
    """Rows that arrive batched by local expert. The backend applies the top-k weights in `combine`."""

    hidden: LinearInput  # [local experts, capacity, hidden]; quantized values have the first two as one
    counts: Tensor  # [local experts], int32; later rows are undefined


Arrival = tuple[ReceivedTokens | BatchedTokens, Any]  # the rows, and a handle for `combine`


class DispatchConfig(NamedTuple):
    """The sizes and formats that a backend must support."""

    hidden: int
    top_k: int
    slots: int  # experts on each rank; ids number them rank by rank
    dtype: torch.dtype
    max_tokens: int  # from one rank at once
    max_decodes: int  # the same, in a step of decodes
    fp8: bool = False  # FP8 dispatch; combine stays in `dtype`
    at_once: int = 1  # how many batches may be between `dispatch` and the end of `combine`
    pow2_scales: bool = False  # for FP8 dispatch, as the experts' W8A8 GEMMs would quantize
    max_bucket: int = 0  # like `max_tokens`, in the largest CUDA graph that the engine would like
    deterministic: bool = False  # a token's experts must be added in the order of its choices

    @property
    def max_in_graph(self) -> int:
        return max(self.max_decodes, self.max_bucket)

    def act_quant(self, device: torch.device) -> ActQuant | None:
        return ActQuant(fp8_dtype(device), self.pow2_scales) if self.fp8 else None


class AllToAll(Protocol):
    """Every rank calls `dispatch` and `combine` for every MoE layer, in the same order, even with no tokens.

    Both are asynchronous: whatever is computed before the wait overlaps the communication.
    """

    @property
    def rank(self) -> int: ...

    @property
    def ranks(self) -> int: ...

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        """Sends tokens to the ranks of their ids. Each rank has `slots` ids, and sends `tokens_per_rank`."""

    def combine(self, outputs: Tensor, handle: Any) -> Wait[Tensor]:
        """Returns the experts' outputs to their tokens' ranks. The wait gives [tokens, hidden].

        `outputs` is each row's weighted sum over local experts or, for `BatchedTokens`, its unweighted output.
        With several ranks, a row that chose no local expert is undefined.
        """


class SingleRank:
    """The all-to-all of a group of one rank, which holds every expert."""

    rank = 0
    ranks = 1

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        return lambda: (ReceivedTokens(*tokens), None)

    def combine(self, outputs: Tensor, handle: None) -> Wait[Tensor]:
        return lambda: outputs


class DummyAllToAll(SingleRank):
    """Computes only for the first rank's ids, whichever rank this is. For dummy runs."""

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        hidden, expert_ids, weights = tokens
        return lambda: (ReceivedTokens(hidden, local_ids(expert_ids, 0, slots), weights), None)


@dataclass(frozen=True)
class Unconnected:
    """An EP rank without a process group: enough to size its weights, not to run them."""

    rank: int
    ranks: int

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        raise RuntimeError("this model was built only to be measured")

    def combine(self, outputs: Tensor, handle: None) -> Wait[Tensor]:
        raise RuntimeError("this model was built only to be measured")


def local_ids(expert_ids: Tensor, rank: int, slots: int) -> Tensor:
    """Converts global expert ids to this rank's local ids. Another rank's become -1."""
    shifted = expert_ids - rank * slots
    return torch.where((shifted >= 0) & (shifted < slots), shifted, -1)
