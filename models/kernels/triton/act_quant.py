"""Per-token-group FP8 activation quantization (act quant) and dequantization."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import (
    MANTISSA_MASK,
    MIN_AMAX,
    QUANT_GROUP,
    ExpertRows,
    QuantizedInput,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tile_scheduler import expert_span
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2
from crossfeed.models.quantization.quantized import ActQuant

_PROGRAMS_PER_EXPERT = 64  # each takes every 64th row, so that unused rows cost nothing
_GROUPS_PER_PROGRAM = 16
_ROW_ALIGNMENT = 128  # a TMA load that reaches past the last row is slow
_MIN_AMAX, _MANTISSA_MASK = tl.constexpr(MIN_AMAX), tl.constexpr(MANTISSA_MASK)


def empty_quantized(
    tokens: int,
    width: int,
    dtype: torch.dtype,
    quant: ActQuant,
    device: torch.device,
    original: Tensor | None = None,
) -> QuantizedInput:
    """Allocates rows with column-major scales, so that a GEMM reads those of one K block together."""
    rows = cdiv(tokens, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    values = torch.empty(rows, width, dtype=quant.dtype, device=device)
    scales = torch.empty(cdiv(width, QUANT_GROUP), rows, dtype=torch.float32, device=device)
    return QuantizedInput(values, scales.T, tokens, dtype, original)


def to_fp8(hidden: Tensor, fp8: torch.dtype, pow2_scales: bool = False) -> tuple[Tensor, Tensor]:
    values = hidden.new_empty(hidden.shape, dtype=fp8)
    scales = hidden.new_empty(len(hidden), cdiv(hidden.shape[1], QUANT_GROUP), dtype=torch.float32)
    _quantize_into(hidden, values, scales, pow2_scales, None)
    return values, scales


def quantize(x: Tensor, quant: ActQuant, rows: ExpertRows | None = None) -> QuantizedInput:
    output = empty_quantized(len(x), x.shape[1], x.dtype, quant, x.device, x)
    _quantize_into(x, output.values, output.scales, quant.pow2_scales, rows)
    return output


def row_grid(tokens: int, width: int, rows: ExpertRows | None) -> tuple[tuple[int, int, int], int]:
    """The grid for a kernel that loops over `own_rows`, and the quantization groups that a program takes."""
    block_groups = min(next_power_of_2(cdiv(width, QUANT_GROUP)), _GROUPS_PER_PROGRAM)
    experts = len(rows.counts) if rows else 1
    programs = cdiv(2 * rows.expected, experts) if rows else tokens
    return (programs, cdiv(width, block_groups * QUANT_GROUP), experts), block_groups


def _quantize_into(
    x: Tensor, values: Tensor, scales: Tensor, pow2_scales: bool, rows: ExpertRows | None
) -> None:
    if len(x):
        grid, block_groups = row_grid(len(x), x.shape[1], rows)
        _act_quant_kernel[grid](
            x.contiguous(),
            values,
            scales,
            *(rows[:2] if rows else (None, 0)),
            *scales.stride(),
            pow2_scales,
            grid[2],
            x.shape[1],
            block_groups,
            QUANT_GROUP,
        )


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


@triton.jit
def quantize_groups(x: tl.tensor, FP8: tl.constexpr, ROUND_UP: tl.constexpr) -> tl.tuple:
    """Quantizes each row of [groups, 128]. Returns the values and the scales, [groups]."""
    FP8_MAX: tl.constexpr = 448.0 if tl.float8e4nv == FP8 else 240.0
    x = x.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1), _MIN_AMAX) * (1 / FP8_MAX)
    if ROUND_UP:
        scale = ((scale.to(tl.int32, bitcast=True) + _MANTISSA_MASK) & ~_MANTISSA_MASK).to(
            tl.float32, bitcast=True
        )
    return tl.minimum(tl.maximum(x / scale[:, None], -FP8_MAX), FP8_MAX).to(FP8), scale


@triton.jit
def store_quantized(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    group: tl.tensor,
    group_stride: tl.tensor,
    ROUND_UP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Quantizes some groups of one row. x: [groups, 128], zero past WIDTH. Both pointers are to the row's start."""
    offs_d = group[:, None] * x.shape[1] + tl.arange(0, x.shape[1])[None, :]
    quantized, scale = quantize_groups(x, values.dtype.element_ty, ROUND_UP)
    tl.store(values + offs_d, quantized, offs_d < WIDTH)
    tl.store(scales + group * group_stride, scale, group * x.shape[1] < WIDTH)


@triton.jit
def own_rows(counts: tl.tensor, capacity: tl.tensor, EXPERTS: tl.constexpr) -> tl.tuple:
    """The start and the end of a program's rows in a `row_grid`. Its step is the grid's first size."""
    first = tl.program_id(0)
    end = first + 1
    if counts is not None:
        offs_e = tl.arange(0, triton.next_power_of_2(EXPERTS))
        start, count = expert_span(
            tl.load(counts + offs_e, offs_e < EXPERTS, 0), offs_e, tl.program_id(2), capacity
        )
        first, end = start + first, start + count
    return first.to(tl.int64), end.to(tl.int64)


@pdl_kernel
@triton.jit(do_not_specialize=["capacity", "row_stride", "group_stride"])
def _act_quant_kernel(
    hidden: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,  # or None
    capacity: tl.tensor,
    row_stride: tl.tensor,  # of `scales`, these two
    group_stride: tl.tensor,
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
        x = tl.load(hidden + row * WIDTH + offs_d, offs_d < WIDTH, 0.0)
        store_quantized(
            x, values + row * WIDTH, scales + row * row_stride, group, group_stride, ROUND_UP, WIDTH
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
