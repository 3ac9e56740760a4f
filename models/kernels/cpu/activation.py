"""Gated activations."""

from torch import Tensor

from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.cpu.library import call, takes


def swiglu(gate_up: Tensor, activation: GatedActivation = SILU) -> Tensor | None:
    if not takes(gate_up):
        return None
    out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    call("swiglu", gate_up.contiguous(), out, out.shape[:-1].numel(), out.shape[-1], *map(float, activation))
    return out
