"""Products of FP8 inputs and FP8 weights. The matrix units sum one block's width, and then the scales are applied."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP
from crossfeed.models.kernels.triton.act_quant import to_fp8
from crossfeed.models.kernels.triton.dequantize import as_factors, load_columns, shape_of, weight_rows
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div
from crossfeed.models.quantization.quantized import Quantized

# Measured on an H200. Two programs fit a processor, and one applies its scales while the other multiplies.
FP8_TILE = Tile(64, QUANT_GROUP, QUANT_GROUP, warps=4, stages=4)
_ROW_TILES_TOGETHER = 16  # programs that run at one time then share both inputs and weights in the L2 cache
_CUBLAS_SCALES_TOGETHER = 4  # each row of scales must be a multiple of this long
_CUBLAS_OUTPUTS_TOGETHER = 16


def round_inputs(x: Tensor, weight: Quantized, spare_rows: int = 0) -> tuple[Tensor, Tensor]:
    return to_fp8(x, weight.values.dtype, weight.input_scales == "power of two", spare_rows)


def fp8_linear(x: Tensor, weight: Quantized) -> Tensor:
    """cuBLAS is the faster, where it takes the shape."""
    outputs, width = shape_of(weight)
    fits = outputs % _CUBLAS_OUTPUTS_TOGETHER == 0 and width % (QUANT_GROUP * _CUBLAS_SCALES_TOGETHER) == 0
    if fits and x.dtype == torch.bfloat16 and _cublas_scales_blocks(x.device):
        return _by_cublas(x, weight)
    return _by_triton(x, weight)


@functools.cache
def _cublas_scales_blocks(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.version.cuda:
        return False
    version = tuple(map(int, torch.version.cuda.split(".")))
    return version >= (12, 9) and torch.cuda.get_device_capability(device) == (9, 0)


def _by_cublas(x: Tensor, weight: Quantized) -> Tensor:
    values, scales = round_inputs(x, weight, spare_rows=-len(x) % _CUBLAS_SCALES_TOGETHER)
    by_run, by_block = scales.T.contiguous(), weight.scales.contiguous()
    if by_block.dtype == torch.uint8:
        by_block = by_block.view(torch.float8_e8m0fnu).float()
    product = torch._scaled_mm(values, weight.values.contiguous().T, by_run.T, by_block.T, out_dtype=x.dtype)
    return product[: len(x)]


def _by_triton(x: Tensor, weight: Quantized) -> Tensor:
    tokens, (outputs, width) = len(x), shape_of(weight)
    tile, output = FP8_TILE, x.new_empty(tokens, outputs)
    bands = ceil_div(tokens, tile.rows * _ROW_TILES_TOGETHER)
    _fp8_product[_ROW_TILES_TOGETHER, ceil_div(outputs, tile.columns), bands](
        *round_inputs(x, weight),
        output,
        tokens,
        weight.values.contiguous(),
        weight.scales.contiguous(),
        BLOCK=QUANT_GROUP,
        OUT=outputs,
        IN=width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _fp8_product(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    BLOCK: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pdl_wait()
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if first_row >= tokens:
        return
    rows, first = first_row.to(tl.int64) + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    read = tl.minimum(rows, tokens - 1)
    sums = multiply_fp8(inputs, input_scales, read, values, scales, 0, first, BLOCK, OUT, IN, 1, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(output + rows * OUT + columns, sums, (rows < tokens) & (columns < OUT))


@triton.jit
def multiply_fp8(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    first_column: tl.tensor,
    BLOCK: tl.constexpr,  # the side of the weights' square blocks
    OUT: tl.constexpr,
    IN: tl.constexpr,
    HALVES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[rows, COLUMNS], float32: the inputs' `rows`, [rows, 1], which must all exist, times one matrix of a stack.

    With 2 HALVES, the columns take the rows of the matrix's upper and lower half in turn. Each half's lie in
    one block, so that scaling takes one instruction for each sum. Columns past OUT repeat others.
    """
    RUNS: tl.constexpr = (IN + BLOCK - 1) // BLOCK
    HALF: tl.constexpr = OUT // HALVES
    columns, first = tl.arange(0, COLUMNS), first_column // HALVES
    outputs = tl.minimum(first + columns // HALVES, HALF - 1) + columns % HALVES * HALF
    weights = values + (matrix * OUT + outputs[:, None].to(tl.int64)) * IN
    upper = weight_rows(values, scales, matrix, first, BLOCK, BLOCK, OUT, IN)[1]
    lower = weight_rows(values, scales, matrix, first + OUT - HALF, BLOCK, BLOCK, OUT, IN)[1]
    inputs, input_scales = inputs + rows * IN, input_scales + rows * RUNS

    sums = tl.zeros((rows.shape[0], COLUMNS), tl.float32)
    by_row, by_upper, by_lower = tl.load(input_scales), tl.load(upper), tl.load(lower)
    for run in range(RUNS):
        factors = by_row * as_factors(by_upper)
        if HALVES == 2:
            factors = tl.where(columns[None, :] % 2 == 0, factors, by_row * as_factors(by_lower))
        ahead = tl.minimum(run + 1, RUNS - 1)  # Triton does not load these early by itself
        by_row, by_upper, by_lower = (
            tl.load(input_scales + ahead),
            tl.load(upper + ahead),
            tl.load(lower + ahead),
        )
        x = load_columns(inputs, True, run * BLOCK, IN, BLOCK)
        sums += tl.dot(x, tl.trans(load_columns(weights, True, run * BLOCK, IN, BLOCK))) * factors
    return sums
