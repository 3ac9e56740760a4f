"""The inner loop of a matrix product."""

import triton
import triton.language as tl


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
