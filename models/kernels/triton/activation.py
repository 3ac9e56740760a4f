"""Gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.tiles import ceil_div

_BLOCK = 1024


def swiglu(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, width)
    _swiglu[tokens, ceil_div(width, _BLOCK)](gate_up.contiguous(), output, width, _BLOCK)
    return output


@triton.jit
def silu_gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    wide = gate.to(tl.float32)
    return wide / (1 + tl.exp(-wide)) * up


@triton.jit
def _swiglu(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    gate = gate_up + token * 2 * WIDTH + channels
    gated = silu_gated(tl.load(gate, inside), tl.load(gate + WIDTH, inside))
    tl.store(output + token * WIDTH + channels, gated, inside)
