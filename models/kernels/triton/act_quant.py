"""Per-token-group FP8 activation quantization (act quant) and dequantization."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import MANTISSA_MASK, MIN_AMAX, QUANT_GROUP
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

_PROGRAMS_PER_EXPERT = 64  # each takes every 64th row, so that unused rows cost nothing
_GROUPS_PER_PROGRAM = 16


def to_fp8(
    hidden: Tensor, fp8: torch.dtype, pow2_scales: bool = False, pad_rows: int = 0
) -> tuple[Tensor, Tensor]:
    """The values and the scales both end with `pad_rows` undefined rows."""
    tokens, width = hidden.shape
    groups = cdiv(width, QUANT_GROUP)
    values = hidden.new_empty(tokens + pad_rows, width, dtype=fp8)
    scales = hidden.new_empty(tokens + pad_rows, groups, dtype=torch.float32)
    if tokens:
        block_groups = min(next_power_of_2(groups), _GROUPS_PER_PROGRAM)
        _act_quant_kernel[tokens, cdiv(groups, block_groups)](
            hidden.contiguous(),
            values,
            scales,
            torch.finfo(fp8).max,
            MIN_AMAX,
            MANTISSA_MASK if pow2_scales else 0,
            width,
            block_groups,
            QUANT_GROUP,
        )
    return values, scales


def from_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype, counts: Tensor | None = None) -> Tensor:
    output = values.new_empty(values.shape, dtype=dtype)
    rows, width = values.shape[-2:]
    if rows:
        grid = (rows, 1) if counts is None else (min(rows, _PROGRAMS_PER_EXPERT), len(counts))
        strides = (scales[None] if counts is None else scales).stride()
        _act_dequant_kernel[grid](
            values.contiguous(),
            scales,
            output,
            counts,
            rows,
            *strides,
            width,
            next_power_of_2(scales.shape[-1]),
            QUANT_GROUP,
        )
    return output


@pdl_kernel
@triton.jit
def _act_quant_kernel(
    hidden: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    FP8_MAX: tl.constexpr,
    MIN_AMAX: tl.constexpr,
    ROUND_UP_MASK: tl.constexpr,  # the bits of a scale that are rounded up
    WIDTH: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
) -> None:
    pdl_wait()
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    offs_d = group[:, None] * QUANT_GROUP + tl.arange(0, QUANT_GROUP)[None, :]
    x = tl.load(hidden + row * WIDTH + offs_d, offs_d < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1), MIN_AMAX) * (1 / FP8_MAX)
    scale = ((scale.to(tl.int32, bitcast=True) + ROUND_UP_MASK) & ~ROUND_UP_MASK).to(tl.float32, bitcast=True)
    scaled = tl.minimum(tl.maximum(x / scale[:, None], -FP8_MAX), FP8_MAX)
    tl.store(values + row * WIDTH + offs_d, scaled.to(values.dtype.element_ty), offs_d < WIDTH)
    tl.store(
        scales + row * ((WIDTH + QUANT_GROUP - 1) // QUANT_GROUP) + group, scale, group * QUANT_GROUP < WIDTH
    )


@pdl_kernel
@triton.jit(do_not_specialize=["rows", "expert_stride", "row_stride", "group_stride"])
def _act_dequant_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    counts: tl.tensor,  # or None
    rows: tl.tensor,
    expert_stride: tl.tensor,  # the three strides are those of `scales`
    row_stride: tl.tensor,
    group_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
) -> None:
    pdl_wait()
    expert, group = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_GROUPS)[:, None]
    offs_d = group * QUANT_GROUP + tl.arange(0, QUANT_GROUP)[None, :]
    count = rows if counts is None else tl.load(counts + expert)
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        offs = (expert * rows + row) * WIDTH + offs_d
        row_scales = scales + expert * expert_stride + row * row_stride
        scale = tl.load(row_scales + group * group_stride, group * QUANT_GROUP < WIDTH)
        x = tl.load(values + offs, offs_d < WIDTH).to(tl.float32)
        tl.store(output + offs, x * scale, offs_d < WIDTH)
