"""What the engine needs from a model family."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from crossfeed.core.kv_cache.state_layout import State
from crossfeed.models.batch import Batch
from crossfeed.models.parallel.expert_layer import ExpertLayer
from crossfeed.models.parallel.parallel_state import ParallelState

_TOKEN_ID_BYTES = 4


class Network(Protocol):
    @property
    def residual_shape(self) -> tuple[int, ...]:
        """What one token takes from a layer to the next."""

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        """[tokens, hidden]. Writes the batch's tokens into `batch.state`.

        What a draft model needs follows in further columns, which `logits` ignores.
        A stage that is not the last returns the residual instead, which the next one is given, and may overwrite.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]"""


class DraftNetwork(Network, Protocol):
    """Its `hidden_states` takes a state and the token after it, and returns the next state, which `logits` takes."""

    def first_state(self, output: Tensor) -> Tensor:
        """[tokens, *residual_shape], from what the target's `hidden_states` returned."""


@dataclass(frozen=True)
class Drafter:
    """A rank's share of a draft model. Its weights, state and expert layers count among the model's."""

    network: Network
    first_state: Callable[[Tensor], Tensor]
    idle_moe_forwards: tuple[Callable[[tuple[int, ...]], None], ...]


@dataclass(frozen=True)
class LoadedModel:
    """A rank's share of a network, with what the network declared while it was built."""

    network: Network
    parallel: ParallelState
    dtype: torch.dtype
    vocab_size: int
    states: tuple[State, ...]
    weight_bytes: int
    # One per expert layer, in order. Each takes `num_tokens_across_dp`, and computes for the other ranks only.
    idle_moe_forwards: tuple[Callable[[tuple[int, ...]], None], ...]
    expert_layers: tuple[ExpertLayer, ...]
    drafter: Drafter | None = None

    @property
    def intermediate_bytes(self) -> int:
        """What crosses between stages for each token: its residual, and its id, which some routers go by."""
        return math.prod(self.network.residual_shape) * self.dtype.itemsize + _TOKEN_ID_BYTES

    def forward(self, batch: Batch, carried: Tensor | None = None) -> Tensor:
        """The last stage returns [tokens, hidden]. Any other returns the next one's `carried`.

        carried: [tokens, intermediate_bytes], uint8. Only the first stage reads `batch.token_ids`.
        """
        residual = None
        if not self.parallel.is_first:
            assert carried is not None
            residual = _unpack(carried[:, :-_TOKEN_ID_BYTES], self.dtype).view(
                -1, *self.network.residual_shape
            )
            batch = replace(batch, token_ids=_unpack(carried[:, -_TOKEN_ID_BYTES:], torch.int32).flatten())
        output = self.network.hidden_states(batch, residual)
        if self.parallel.is_last:
            return output
        return torch.cat([_as_bytes(output), _as_bytes(batch.token_ids)], dim=1)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]. The last stage's shards call it together, and get the same."""
        return self.network.logits(hidden)


def _as_bytes(rows: Tensor) -> Tensor:
    return rows.contiguous().flatten().view(torch.uint8).view(len(rows), -1)


def _unpack(columns: Tensor, dtype: torch.dtype) -> Tensor:
    return columns.clone(memory_format=torch.contiguous_format).view(dtype)
