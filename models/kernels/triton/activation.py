"""Gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, ExpertRows, QuantizedInput
from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.triton.act_quant import empty_quantized, own_rows, row_grid, store_quantized
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv
from crossfeed.models.quantization.quantized import ActQuant

_BLOCK = 1024


def swiglu(gate_up: Tensor, activation: GatedActivation = SILU) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, width)
    _swiglu_kernel[tokens, cdiv(width, _BLOCK)](gate_up.contiguous(), output, *activation, width, _BLOCK)
    return output


def swiglu_quantized(
    gate_up: Tensor, activation: GatedActivation, quant: ActQuant, rows: ExpertRows | None = None
) -> QuantizedInput:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    output = empty_quantized(tokens, width, gate_up.dtype, quant, gate_up.device)
    grid, block_groups = row_grid(tokens, width, rows)
    _swiglu_quant_kernel[grid](
        gate_up.contiguous(),
        output.values,
        output.scales,
        *(rows[:2] if rows else (None, 0)),
        len(output.values),
        *activation,
        quant.pow2_scales,
        grid[2],
        width,
        block_groups,
        QUANT_GROUP,
    )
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


@pdl_kernel
@triton.jit(do_not_specialize=["capacity", "group_stride"])
def _swiglu_quant_kernel(
    gate_up: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,  # or None
    capacity: tl.tensor,
    group_stride: tl.tensor,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    ROUND_UP: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
) -> None:
    pdl_wait()
    group = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    offs_d = group[:, None] * QUANT_GROUP + tl.arange(0, QUANT_GROUP)[None, :]
    first, end = own_rows(counts, capacity, EXPERTS)
    for row in range(first, end, tl.num_programs(0)):
        gate = tl.load(gate_up + row * 2 * WIDTH + offs_d, offs_d < WIDTH, 0.0)
        up = tl.load(gate_up + (row * 2 + 1) * WIDTH + offs_d, offs_d < WIDTH, 0.0)
        gated = gated_activation(gate, up, LIMIT, ALPHA, UP_OFFSET).to(gate.dtype)
        store_quantized(gated, values + row * WIDTH, scales + row, group, group_stride, ROUND_UP, WIDTH)
