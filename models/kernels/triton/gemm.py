"""The inner loop of a matrix product."""

import triton
import triton.language as tl

from crossfeed.models.kernels.triton.dequantize import load_columns, load_scales, load_weights, weight_rows
from crossfeed.models.kernels.triton.tiles import Tile, has_hoppers_shared_memory


def quantized_tile(rows: int) -> Tile:
    """For 16-bit inputs. `rows` is a power of two. Measured on an H200."""
    if rows <= 64:
        return Tile(max(16, rows), 64, 128, warps=4, stages=3)
    if rows == 128 or not has_hoppers_shared_memory():
        return Tile(128, 128, 64, warps=8, stages=3)
    return Tile(rows, 128, 64, warps=8, stages=4)


@triton.jit
def multiply_weights(
    inputs: tl.tensor,
    has_input: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,  # or None
    matrix: tl.tensor,
    outputs: tl.tensor,
    has_output: tl.tensor,
    first: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    LENGTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """As `multiply_rows`, with the rows `outputs`, [columns], of one [OUT, IN] matrix in a stack of any format.

    Sums LENGTH inputs from `first`. Unless that is all of them, both are multiples of DEPTH.
    """
    if scales is None:
        weights = values + matrix * (OUT * IN) + first + outputs[None, :] * IN
        sums = multiply_rows(inputs + first, has_input, weights, has_output[None, :], LENGTH, DEPTH)
    else:
        rows, has_row = outputs[:, None], has_output[:, None]
        values, scales = weight_rows(values, scales, matrix, rows, BLOCK_ROWS, BLOCK_COLUMNS, OUT, IN)
        sums = _multiply_quantized(
            inputs, has_input, values, scales, has_row, first, BLOCK_COLUMNS, IN, LENGTH, DEPTH
        )
    return sums


@triton.jit
def _multiply_quantized(
    inputs: tl.tensor,
    has_input: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    BLOCK_COLUMNS: tl.constexpr,
    IN: tl.constexpr,
    LENGTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The weights are the left operand, which the matrix units can take straight from registers."""
    flipped = tl.zeros((values.shape[0], inputs.shape[0]), tl.float32)
    factors = load_scales(scales, has_row, first, BLOCK_COLUMNS, IN, DEPTH)
    for step in range(0, LENGTH, DEPTH):
        x = load_columns(inputs, has_input, first + step, IN, DEPTH)
        weights = load_weights(values, factors, has_row, first + step, IN, DEPTH)
        flipped = tl.dot(weights.to(x.dtype), tl.trans(x), flipped, input_precision="ieee")
        # Scales are loaded a step ahead, which Triton does not do for single bytes.
        factors = load_scales(scales, has_row, first + step + DEPTH, BLOCK_COLUMNS, IN, DEPTH)
    return tl.trans(flipped)


@triton.jit
def multiply_rows(
    inputs: tl.tensor,
    has_input: tl.tensor,
    weights: tl.tensor,
    has_weight: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[rows, columns], float32: each input row's dot product with each weight row.

    inputs: [rows, 1] and weights: [1, columns] point to rows of WIDTH values. Masked ones count as zeros.
    """
    steps = tl.arange(0, DEPTH)
    inputs += steps[None, :]
    weights += steps[:, None]
    sums = tl.zeros((inputs.shape[0], weights.shape[1]), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            left, right = tl.load(inputs + start, has_input, 0.0), tl.load(weights + start, has_weight, 0.0)
        else:
            inside = start + steps < WIDTH
            left = tl.load(inputs + start, has_input & inside[None, :], 0.0)
            right = tl.load(weights + start, has_weight & inside[:, None], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums
