"""What the engine needs from a model family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from crossfeed.core.state import State
from crossfeed.models.batch import Batch


class Network(Protocol):
    def hidden_states(self, batch: Batch) -> Tensor:
        """[tokens, hidden]. Writes the batch's tokens into `batch.state`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]"""


@dataclass(frozen=True)
class Model:
    """A rank's share of a network, with what the network declared while it was built."""

    network: Network
    vocab_size: int
    states: tuple[State, ...]
    weight_bytes: int
    # One per expert layer, in order. Each takes `group_tokens`, and computes for the other ranks only.
    expert_services: tuple[Callable[[tuple[int, ...]], None], ...]
