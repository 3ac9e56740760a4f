"""The dense feed-forward layer."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.kernels.activation import swiglu
from crossfeed.models.layers.linear import Linear


class GatedMLP:
    def __init__(self, build: Builder, hidden_size: int, width: int) -> None:
        self._gate_up = Linear.load(build, hidden_size, gate_proj=width, up_proj=width)
        self._down = Linear.load(build, width, down_proj=hidden_size)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self._down(swiglu(self._gate_up(hidden)))
