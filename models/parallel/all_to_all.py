"""The contract by which tokens reach their experts and come back. `contract.py` checks it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Wait = Callable[[], T]  # ends an exchange that has begun; to be called once


class Routed(NamedTuple):
    """Tokens with their choice of experts. An id of -1 means no expert, whatever its weight."""

    hidden: Tensor  # [tokens, hidden]
    expert_ids: Tensor  # [tokens, top_k], int32
    weights: Tensor  # [tokens, top_k], float32


class ByExpert(NamedTuple):
    """Rows that arrive sorted by local expert. The back end weighs their outputs itself."""

    hidden: Tensor  # [local experts, capacity, hidden]
    counts: Tensor  # [local experts], int32; later rows are undefined


Arrival = tuple[Routed | ByExpert, Any]  # this rank's rows, with local ids, and a handle for `combine`


class DispatchConfig(NamedTuple):
    """What a back end must be able to carry."""

    hidden: int
    top_k: int
    slots: int  # experts on each rank; ids number them rank by rank
    dtype: torch.dtype
    max_tokens: int  # from one rank at once
    max_decodes: int  # the same, in a step that may be captured in a graph
    fp8: bool = False  # on the way to the experts
    at_once: int = 1  # how many batches may be between `dispatch` and the end of `combine`


class AllToAll(Protocol):
    """Every rank calls `dispatch` and `combine` for every expert layer, in the same order, even with no tokens.

    Both begin an exchange and return. Whatever is computed before the wait runs while the tokens travel.
    """

    @property
    def rank(self) -> int: ...

    @property
    def ranks(self) -> int: ...

    def dispatch(self, tokens: Routed, slots: int, num_tokens_across_dp: tuple[int, ...]) -> Wait[Arrival]:
        """Sends tokens to the ranks of their ids. Each rank has `slots` ids, and sends `num_tokens_across_dp`."""

    def combine(self, outputs: Tensor, handle: Any) -> Wait[Tensor]:
        """Takes each row's weighted sum over local experts or, for `ByExpert`, its plain output.

        Gives [tokens, hidden].
        """


class SingleRank:
    """A group of one, which holds every expert."""

    rank = 0
    ranks = 1

    def dispatch(self, tokens: Routed, slots: int, num_tokens_across_dp: tuple[int, ...]) -> Wait[Arrival]:
        return lambda: (tokens, None)

    def combine(self, outputs: Tensor, handle: None) -> Wait[Tensor]:
        return lambda: outputs


class DummyAllToAll(SingleRank):
    """Computes only for the first rank's ids, whichever rank this is. For steps whose results mean nothing."""

    def dispatch(self, tokens: Routed, slots: int, num_tokens_across_dp: tuple[int, ...]) -> Wait[Arrival]:
        return lambda: (tokens._replace(expert_ids=local_ids(tokens.expert_ids, 0, slots)), None)


@dataclass(frozen=True)
class Unconnected:
    """A place in a group that has not formed: enough to size a rank's weights, not to run them."""

    rank: int
    ranks: int

    def dispatch(self, tokens: Routed, slots: int, num_tokens_across_dp: tuple[int, ...]) -> Wait[Arrival]:
        raise RuntimeError("this model was built only to be measured")

    def combine(self, outputs: Tensor, handle: None) -> Wait[Tensor]:
        raise RuntimeError("this model was built only to be measured")


def local_ids(expert_ids: Tensor, rank: int, slots: int) -> Tensor:
    """Another rank's ids become -1."""
    shifted = expert_ids - rank * slots
    return torch.where((shifted >= 0) & (shifted < slots), shifted, -1)
