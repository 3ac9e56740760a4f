"""Gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv

_BLOCK = 1024


def swiglu(gate_up: Tensor, activation: GatedActivation = SILU) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, width)
    _swiglu_kernel[tokens, cdiv(width, _BLOCK)](gate_up.contiguous(), output, *activation, width, _BLOCK)
    return output


@triton.jit
def gated_activation(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr
) -> tl.tensor:
    """SwiGLU in float32. The constants are the fields of a `GatedActivation`."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if float("inf") > LIMIT:
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
    if UP_OFFSET != 0:
        up += UP_OFFSET
    return gate / (1 + tl.exp(-ALPHA * gate)) * up


@pdl_kernel
@triton.jit
def _swiglu_kernel(
    gate_up: tl.tensor,
    output: tl.tensor,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    offs_d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offs_d < WIDTH
    gate = gate_up + token * 2 * WIDTH + offs_d
    gated = gated_activation(tl.load(gate, mask), tl.load(gate + WIDTH, mask), LIMIT, ALPHA, UP_OFFSET)
    tl.store(output + token * WIDTH + offs_d, gated, mask)
