"""Activations to and from FP8, a row at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import MANTISSA, QUANT_GROUP, SMALLEST_PEAK
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import ceil_div, power_of_two

_PROGRAMS_PER_EXPERT = 64  # each takes every 64th row, so that unused rows cost nothing
_RUNS_TOGETHER = 16


def to_fp8(
    hidden: Tensor, fp8: torch.dtype, powers_of_two: bool = False, spare_rows: int = 0
) -> tuple[Tensor, Tensor]:
    """Both results end with `spare_rows` that are undefined."""
    tokens, width = hidden.shape
    runs = ceil_div(width, QUANT_GROUP)
    values, scales = (
        hidden.new_empty(tokens + spare_rows, width, dtype=fp8),
        hidden.new_empty(tokens + spare_rows, runs, dtype=torch.float32),
    )
    if tokens:
        together = min(power_of_two(runs), _RUNS_TOGETHER)
        _to_fp8[tokens, ceil_div(runs, together)](
            hidden.contiguous(),
            values,
            scales,
            torch.finfo(fp8).max,
            SMALLEST_PEAK,
            MANTISSA if powers_of_two else 0,
            width,
            together,
            QUANT_GROUP,
        )
    return values, scales


def from_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype, counts: Tensor | None = None) -> Tensor:
    output = values.new_empty(values.shape, dtype=dtype)
    rows, width = values.shape[-2:]
    if rows:
        grid = (rows, 1) if counts is None else (min(rows, _PROGRAMS_PER_EXPERT), len(counts))
        strides = (scales[None] if counts is None else scales).stride()
        _from_fp8[grid](
            values.contiguous(),
            scales,
            output,
            counts,
            rows,
            *strides,
            width,
            power_of_two(scales.shape[-1]),
            QUANT_GROUP,
        )
    return output


@pdl_kernel
@triton.jit
def _to_fp8(
    hidden: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    LARGEST: tl.constexpr,
    SMALLEST_PEAK: tl.constexpr,
    CARRIED: tl.constexpr,  # the bits of a scale that are rounded up
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
) -> None:
    pdl_wait()
    row, runs = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    channels = runs[:, None] * QUANT_GROUP + tl.arange(0, QUANT_GROUP)[None, :]
    numbers = tl.load(hidden + row * WIDTH + channels, channels < WIDTH, 0.0).to(tl.float32)
    factors = tl.maximum(tl.max(tl.abs(numbers), 1), SMALLEST_PEAK) * (1 / LARGEST)
    factors = ((factors.to(tl.int32, bitcast=True) + CARRIED) & ~CARRIED).to(tl.float32, bitcast=True)
    scaled = tl.minimum(tl.maximum(numbers / factors[:, None], -LARGEST), LARGEST)
    tl.store(values + row * WIDTH + channels, scaled.to(values.dtype.element_ty), channels < WIDTH)
    tl.store(
        scales + row * ((WIDTH + QUANT_GROUP - 1) // QUANT_GROUP) + runs, factors, runs * QUANT_GROUP < WIDTH
    )


@pdl_kernel
@triton.jit(do_not_specialize=["rows", "expert_stride", "row_stride", "run_stride"])
def _from_fp8(
    values: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    counts: tl.tensor,  # or None
    rows: tl.tensor,
    expert_stride: tl.tensor,  # the three are of the scales
    row_stride: tl.tensor,
    run_stride: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
) -> None:
    pdl_wait()
    expert, runs = tl.program_id(1).to(tl.int64), tl.arange(0, RUNS)[:, None]
    channels = runs * QUANT_GROUP + tl.arange(0, QUANT_GROUP)[None, :]
    count = rows if counts is None else tl.load(counts + expert)
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        places = (expert * rows + row) * WIDTH + channels
        own_scales = scales + expert * expert_stride + row * row_stride
        factors = tl.load(own_scales + runs * run_stride, runs * QUANT_GROUP < WIDTH)
        numbers = tl.load(values + places, channels < WIDTH).to(tl.float32)
        tl.store(output + places, numbers * factors, channels < WIDTH)
