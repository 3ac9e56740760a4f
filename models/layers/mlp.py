"""The dense feed-forward layer."""

from typing import NamedTuple

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.activation import SILU, GatedActivation, swiglu, swiglu_quantized
from crossfeed.models.layers.linear import Linear


class MLPNames(NamedTuple):
    gate: str
    up: str
    down: str


PROJ_NAMES = MLPNames("gate_proj", "up_proj", "down_proj")
W123_NAMES = MLPNames(gate="w1", up="w3", down="w2")


class GatedMLP:
    def __init__(
        self,
        build: Builder,
        hidden_size: int,
        width: int,
        activation: GatedActivation = SILU,
        names: MLPNames = PROJ_NAMES,
    ) -> None:
        channels = build.tp.channels(width)
        joined = build.has_matrix("gate_up_proj")  # as transformers saves some families
        inputs = (
            {"gate_up_proj": channels + channels} if joined else {names.gate: channels, names.up: channels}
        )
        self._gate_up = Linear.load(build, hidden_size, **inputs)
        self._down = Linear.load(build, channels, **{names.down: hidden_size})
        self._activation = activation

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        gate_up, quant = self._gate_up(hidden), self._down.act_quant
        if quant:
            return self._down(swiglu_quantized(gate_up, self._activation, quant))
        return self._down(swiglu(gate_up, self._activation))
