"""From quantised storage to numbers, a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import ceil_div
from crossfeed.models.quantization.quantized import Quantized, Weight

_ROWS, _DEPTH = 32, 128


def dequantize(values: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype) -> Tensor:
    weight = Quantized(values, scales, block)
    outputs, width = shape_of(weight)
    output = torch.empty(outputs, width, dtype=dtype, device=values.device)
    _dequantize[ceil_div(outputs, _ROWS), ceil_div(width, _DEPTH)](
        output, *weight_arguments(weight), outputs, width, _ROWS, _DEPTH
    )
    return output


def shape_of(weight: Weight) -> tuple[int, int]:
    """Outputs and inputs."""
    stored = weight if isinstance(weight, Tensor) else weight.values
    return stored.shape[-2], stored.shape[-1] * (2 if stored.dtype == torch.uint8 else 1)


def weight_arguments(weight: Weight) -> tuple[Tensor, Tensor | None, int, int]:
    """A kernel's `values`, `scales`, `BLOCK_ROWS` and `BLOCK_COLUMNS`."""
    if isinstance(weight, Tensor):
        return weight.contiguous(), None, 1, 1
    return weight.values.contiguous(), weight.scales.contiguous(), *weight.block


@triton.jit
def weight_rows(
    values: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
) -> tl.tuple:
    """Where some rows of one matrix in a stack begin, among the values and among the scales."""
    STORED: tl.constexpr = IN // 2 if values.dtype.element_ty == tl.uint8 else IN
    scale_rows = matrix * ((OUT + BLOCK_ROWS - 1) // BLOCK_ROWS) + rows // BLOCK_ROWS
    return (
        values + (matrix * OUT + rows.to(tl.int64)) * STORED,
        scales + scale_rows * ((IN + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS),
    )


@triton.jit
def load_scales(
    scales: tl.tensor,
    has_row: tl.tensor,
    start: tl.tensor,
    BLOCK_COLUMNS: tl.constexpr,
    IN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[rows, runs], as stored, for DEPTH columns from `start`. A run is sure to lie within one block."""
    # Two runs at least: Triton would load a lone column once for every value that it scales.
    RUN: tl.constexpr = min(DEPTH // 2, BLOCK_COLUMNS & -BLOCK_COLUMNS)
    runs = start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    return tl.load(scales + runs // BLOCK_COLUMNS, has_row & (runs < IN), 0)


@triton.jit
def load_weights(
    values: tl.tensor,
    factors: tl.tensor,
    has_row: tl.tensor,
    start: tl.tensor,
    IN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[rows, DEPTH] in float32. `values` comes from `weight_rows`, and `factors` from `load_scales`."""
    if values.dtype.element_ty == tl.uint8:
        packed = load_columns(values, has_row, start // 2, IN // 2, DEPTH // 2)
        numbers = tl.interleave(from_fp4(packed & 15), from_fp4(packed >> 4))
    else:
        numbers = load_columns(values, has_row, start, IN, DEPTH).to(tl.float32)
    factors = as_factors(factors)
    RUNS: tl.constexpr = factors.shape[1]
    spread = tl.broadcast_to(factors[:, :, None], (values.shape[0], RUNS, DEPTH // RUNS))
    return numbers * tl.reshape(spread, numbers.shape)


@triton.jit
def as_factors(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:  # a float32's exponent, except that the smallest is subnormal
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def load_columns(
    rows: tl.tensor, has_row: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """[rows, DEPTH], with zeros outside. `rows` is [rows, 1] pointers, and `start` a multiple of DEPTH."""
    columns = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)[None, :]
    return tl.load(rows + columns, has_row if WIDTH % DEPTH == 0 else has_row & (columns < WIDTH), 0.0)


@triton.jit
def from_fp4(codes: tl.tensor) -> tl.tensor:
    """Moved into a float16's sign, lowest exponent bits and first mantissa bit, a code is 2 ** 14 too small."""
    wide = codes.to(tl.uint16)
    return ((wide & 7) << 9 | (wide & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@pdl_kernel
@triton.jit
def _dequantize(
    output: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    pdl_wait()
    rows, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * DEPTH
    values, scales = weight_rows(values, scales, 0, rows, BLOCK_ROWS, BLOCK_COLUMNS, OUT, IN)
    factors = load_scales(scales, rows < OUT, start, BLOCK_COLUMNS, IN, DEPTH)
    numbers = load_weights(values, factors, rows < OUT, start, IN, DEPTH)
    columns = start + tl.arange(0, DEPTH)[None, :]
    tl.store(output + rows.to(tl.int64) * IN + columns, numbers, (rows < OUT) & (columns < IN))
