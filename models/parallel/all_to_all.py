"""The contract by which tokens reach their experts and come back."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Routed(NamedTuple):
    """Tokens with their choice of experts. An id of -1 means no expert, whatever its weight."""

    hidden: Tensor  # [tokens, hidden]
    expert_ids: Tensor  # [tokens, top_k], int32
    weights: Tensor  # [tokens, top_k], float32


class AllToAll(Protocol):
    """Every rank calls `dispatch` and `combine` for every expert layer, in order, even with no tokens.

    Neither may wait for the device on the host, so that a step can be captured in a graph.
    """

    @property
    def rank(self) -> int: ...

    @property
    def ranks(self) -> int: ...

    def dispatch(
        self, tokens: Routed, local_experts: range, group_tokens: tuple[int, ...]
    ) -> tuple[Routed, Any]:
        """Sends tokens that have global ids. Returns the rows for this rank, with local ids, and a handle."""

    def combine(self, outputs: Tensor, handle: Any) -> Tensor:
        """Takes each received row's weighted sum over local experts. Returns [tokens, hidden]."""


class SingleRank:
    """A group of one, which holds every expert."""

    rank = 0
    ranks = 1

    def dispatch(
        self, tokens: Routed, local_experts: range, group_tokens: tuple[int, ...]
    ) -> tuple[Routed, None]:
        return tokens, None

    def combine(self, outputs: Tensor, handle: None) -> Tensor:
        return outputs


@dataclass(frozen=True)
class Unconnected:
    """A place in a group that has not formed: enough to size a rank's weights, not to run them."""

    rank: int
    ranks: int

    def dispatch(
        self, tokens: Routed, local_experts: range, group_tokens: tuple[int, ...]
    ) -> tuple[Routed, None]:
        raise RuntimeError("this model was built only to be measured")

    def combine(self, outputs: Tensor, handle: None) -> Tensor:
        raise RuntimeError("this model was built only to be measured")
