"""The inner loop of a matrix product."""

import triton
import triton.language as tl

from crossfeed.models.kernels.triton.quantized import load_columns, load_scales, load_weights, weight_rows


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
        # The weights are the left operand, which the matrix units can take straight from registers.
        rows, has_row = outputs[:, None], has_output[:, None]
        values, scales = weight_rows(values, scales, matrix, rows, BLOCK_ROWS, BLOCK_COLUMNS, OUT, IN)
        flipped = tl.zeros((outputs.shape[0], inputs.shape[0]), tl.float32)
        # Triton does not load single bytes ahead by itself.
        factors = load_scales(scales, has_row, first, BLOCK_COLUMNS, IN, DEPTH)
        for step in range(0, LENGTH, DEPTH):
            right = tl.trans(load_columns(inputs, has_input, first + step, IN, DEPTH))
            left = load_weights(values, factors, has_row, first + step, IN, DEPTH)
            factors = load_scales(scales, has_row, first + step + DEPTH, BLOCK_COLUMNS, IN, DEPTH)
            flipped = tl.dot(left.to(right.dtype), right, flipped, input_precision="ieee")
        sums = tl.trans(flipped)
    return sums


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
