"""Products with weights. cuBLAS is the faster, except for few tokens and a small or quantised matrix."""

import functools
import math
from dataclasses import replace

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.fp8_gemm import rounds_for_linear
from crossfeed.models.kernels.triton import gemv
from crossfeed.models.kernels.triton.bmm import bmm_per_head
from crossfeed.models.kernels.triton.dequantize import dequantize, shape_of, weight_arguments
from crossfeed.models.kernels.triton.fp8_gemm import fp8_linear
from crossfeed.models.kernels.triton.gemm import multiply_weights, quantized_tile
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait, prefetch
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div, power_of_two
from crossfeed.models.quantization.quantized import Weight

_TILE = Tile(16, 16, 256, warps=2, stages=5)
_SMALL_MATRIX = 2**21  # values
_WORTH_EXPANDING = 128  # above this many tokens, a quantised matrix is expanded for the length of the call
_WIDEST_TILE = 128  # for a quantised matrix, in columns, which must all be of one group
_SUM_BLOCK = 512


def linear(x: Tensor, weight: Weight) -> Tensor:
    tokens = len(x)
    if isinstance(weight, Tensor):
        if gemv.suits(x, weight):
            return gemv.multiply(x, weight)
        if tokens > _TILE.rows or weight.numel() > _SMALL_MATRIX or x.itemsize == 4:
            return F.linear(x, weight)
        return partial_products(x, weight, _TILE, 1, x.dtype)[0]
    if rounds_for_linear(weight, tokens):
        return fp8_linear(x, weight)
    if tokens > _WORTH_EXPANDING:
        return F.linear(x, dequantize(weight.values, weight.scales, weight.block, x.dtype))
    return _quantized_product(x, weight)


def grouped_linear(x: Tensor, weight: Weight) -> Tensor:
    tokens, groups, width = x.shape
    is_expanded = isinstance(weight, Tensor) or tokens > _WORTH_EXPANDING
    if is_expanded or len(weight) // groups % _WIDEST_TILE:
        return bmm_per_head(x, dense(weight, x.dtype).view(groups, -1, width)).flatten(1)
    return _quantized_product(x, weight)


def _quantized_product(x: Tensor, weight: Weight) -> Tensor:
    tokens = len(x)
    tile, max_parts = _quantized_plan(power_of_two(tokens), len(weight), x.itemsize)
    parts = partial_products(x, weight, tile, max_parts, x.dtype if max_parts == 1 else torch.float32)
    if max_parts == 1:
        return parts[0]
    output = x.new_empty(parts.shape[1:])
    _sum_parts[tokens, ceil_div(len(weight), _SUM_BLOCK)](parts, output, len(parts), len(weight), _SUM_BLOCK)
    return output


@functools.cache
def _quantized_plan(tokens: int, outputs: int, itemsize: int) -> tuple[Tile, int]:
    """A matrix with few outputs is also cut along its inputs, to fill the GPU."""
    if itemsize == 4:
        return Tile(16, 64, 32, 4, 2), 1
    tile, enough = quantized_tile(tokens), 384  # programs
    if tokens == 64:  # each program reads all the inputs, so fewer and wider ones do better
        enough = 256
        if outputs >= enough * _WIDEST_TILE:
            tile = replace(tile, columns=_WIDEST_TILE, warps=8)
    programs = ceil_div(tokens, tile.rows) * ceil_div(outputs, tile.columns)
    return tile, min(8, power_of_two(ceil_div(enough, programs)))


def partial_products(x: Tensor, weight: Weight, tile: Tile, max_parts: int, dtype: torch.dtype) -> Tensor:
    """[parts, tokens, out]: each part is the product over an equal share of the inputs.

    x: [tokens, in], or as for `grouped_linear`
    """
    tokens, (outputs, width) = len(x), shape_of(weight)
    parts = 1 if width % tile.depth else math.gcd(max_parts, width // tile.depth)
    output = x.new_empty(parts, tokens, outputs, dtype=dtype)
    _product[ceil_div(tokens, tile.rows), ceil_div(outputs, tile.columns), parts](
        x.contiguous(),
        output,
        tokens,
        *weight_arguments(weight),
        GROUPS=math.prod(x.shape[1:-1]),
        OUT=outputs,
        IN=width,
        LENGTH=width // parts,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _product(
    x: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,  # or None
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    LENGTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, part = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    if scales is None and ROWS == 16:
        prefetch(values + tl.minimum(columns, OUT - 1)[:, None] * IN + part * LENGTH, LENGTH)
    pdl_wait()
    if GROUPS > 1:
        x += tl.program_id(1) * COLUMNS // (OUT // GROUPS) * IN
    sums = multiply_weights(
        x + rows * (GROUPS * IN),
        rows < tokens,
        values,
        scales,
        0,
        columns,
        columns < OUT,
        part * LENGTH,
        BLOCK_ROWS,
        BLOCK_COLUMNS,
        OUT,
        IN,
        LENGTH,
        DEPTH,
    )
    inside = (rows < tokens) & (columns[None, :] < OUT)
    tl.store(output + (part * tokens + rows) * OUT + columns[None, :], sums, inside)


@triton.jit
def load_product(
    parts: tl.tensor, columns: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr, OUT: tl.constexpr
) -> tl.tensor:
    """Adds up one token's `partial_products`. The grid's first axis must be the tokens."""
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    sums = tl.zeros(columns.shape, tl.float32)
    for part in tl.static_range(PARTS):
        sums += tl.load(parts + (part * tokens + token) * OUT + columns, inside, 0.0)
    return sums


@pdl_kernel
@triton.jit
def _sum_parts(
    parts: tl.tensor, output: tl.tensor, PARTS: tl.constexpr, OUT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pdl_wait()
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = load_product(parts, columns, columns < OUT, PARTS, OUT)
    tl.store(output + tl.program_id(0) * OUT + columns, sums, columns < OUT)
