"""What the engine needs from a model family."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from crossfeed.core.kv_cache.state_layout import State
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.fp8_gemm import is_w8a8
from crossfeed.models.parallel.expert_layer import ExpertLayer, IdleForward
from crossfeed.models.parallel.parallel_state import ParallelState

_TOKEN_ID_BYTES = 4


class Network(Protocol):
    @property
    def residual_shape(self) -> tuple[int, ...]:
        """The shape of one token's residual between layers."""

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        """Runs the layers, writes the batch's tokens into `batch.state`, and returns [tokens, hidden].

        Aux hidden states for a draft model follow in further columns, which `logits` ignores.
        A PP rank that is not the last returns the residual instead, which the next is given and may overwrite.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]"""


class BlockDrafting(NamedTuple):
    """What a drafter that predicts a block of tokens in one pass has besides `hidden_states`."""

    layers: int
    mask_token_id: int
    context_width: int  # of `first_state`'s rows
    store_context: Callable[[Batch, Tensor], None]  # writes every layer's KV for those rows
    # The previous tokens, [rows] -> [rows, vocabulary], added to the logits. Without it the drafts are independent.
    markov_bias: Callable[[Tensor], Tensor] | None = None


class DraftNetwork(Network, Protocol):
    """Its `hidden_states` takes a state and the token after it, and returns the next state, which `logits` takes.

    With `block`, it takes no state, and a batch of whole blocks, whose rows all attend to each other.
    """

    @property
    def block(self) -> BlockDrafting | None: ...

    def first_state(self, output: Tensor) -> Tensor:
        """A state for each token, from what the target's `hidden_states` returned."""


@dataclass(frozen=True)
class Drafter:
    """A draft model on one rank. Its weights, states and MoE layers are counted in the `LoadedModel`."""

    network: Network
    first_state: Callable[[Tensor], Tensor]
    idle_moe_forwards: tuple[IdleForward, ...]
    block: BlockDrafting | None = None


@dataclass(frozen=True)
class LoadedModel:
    """A model on one rank, with what its layers declared while they were built."""

    network: Network
    parallel: ParallelState
    dtype: torch.dtype
    vocab_size: int
    states: tuple[State, ...]
    weight_bytes: int
    idle_moe_forwards: tuple[IdleForward, ...]  # by MoE layer; each takes `num_tokens_across_dp`
    expert_layers: tuple[ExpertLayer, ...]
    drafter: Drafter | None = None
    deterministic: bool = False  # it was built in batch-invariant mode, and must run in it

    @property
    def intermediate_bytes(self) -> int:
        """The bytes of a token between PP ranks: its residual, and its id, which hash routing needs."""
        return math.prod(self.network.residual_shape) * self.dtype.itemsize + _TOKEN_ID_BYTES

    @property
    def all_experts_are_w8a8(self) -> bool:
        weights = [stack for layer in self.expert_layers for stack in layer.weights]
        return bool(weights) and all(map(is_w8a8, weights))

    def forward(self, batch: Batch, intermediate_tensors: Tensor | None = None) -> Tensor:
        """Returns [tokens, hidden] on the last PP rank, and otherwise the next one's `intermediate_tensors`.

        intermediate_tensors: [tokens, intermediate_bytes], uint8. Only the first PP rank reads `batch.token_ids`.
        """
        residual = None
        if not self.parallel.is_first:
            assert intermediate_tensors is not None
            residual_bytes, id_bytes = intermediate_tensors.tensor_split([-_TOKEN_ID_BYTES], dim=1)
            residual = _unpack(residual_bytes, self.dtype).view(-1, *self.network.residual_shape)
            batch = replace(batch, token_ids=_unpack(id_bytes, torch.int32).flatten())
        output = self.network.hidden_states(batch, residual)
        if self.parallel.is_last:
            return output
        return torch.cat([_as_bytes(output), _as_bytes(batch.token_ids)], dim=1)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]. A collective of the last PP rank's TP group."""
        return self.network.logits(hidden)


def _as_bytes(rows: Tensor) -> Tensor:
    return rows.contiguous().flatten().view(torch.uint8).view(len(rows), -1)


def _unpack(columns: Tensor, dtype: torch.dtype) -> Tensor:
    return columns.clone(memory_format=torch.contiguous_format).view(dtype)
