"""Products in which each head has its own matrix. The result is contiguous, which saves its reader a copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait, prefetch
from crossfeed.models.kernels.triton.tiles import ceil_div, power_of_two

_FEW_TOKENS = 16
_WEIGHTS_AT_ONCE = 8192
_FEWEST_COLUMNS = 16


def bmm_per_head(x: Tensor, weights: Tensor) -> Tensor:
    tokens, (heads, outputs, width) = len(x), weights.shape
    rest, depth = x.shape[2] - width, max(16, power_of_two(width))
    output, columns = x.new_empty(tokens, heads, outputs + rest), min(64, _WEIGHTS_AT_ONCE // depth)
    if tokens <= _FEW_TOKENS and columns >= _FEWEST_COLUMNS and x.itemsize == 2:
        _few_tokens[heads, ceil_div(outputs, columns)](
            x,
            weights,
            output,
            tokens,
            *x.stride(),
            *weights.stride(),
            width,
            outputs,
            rest,
            _FEW_TOKENS,
            columns,
            depth,
        )
        return output
    torch.bmm(
        x[..., :width].transpose(0, 1), weights.transpose(1, 2), out=output[..., :outputs].transpose(0, 1)
    )
    output[..., outputs:] = x[..., width:]
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _few_tokens(
    x: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    channel_stride: tl.tensor,
    matrix_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    head, rows, steps = tl.program_id(0), tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weights += head * matrix_stride
    if OUT % COLUMNS == 0:
        first = weights + tl.program_id(1) * COLUMNS * output_stride
        if input_stride == 1:
            prefetch(first + tl.arange(0, COLUMNS)[:, None] * output_stride, IN)
        elif output_stride == 1:
            prefetch(first + tl.minimum(steps, IN - 1)[:, None] * input_stride, COLUMNS)
    pdl_wait()
    x += rows * token_stride + head * head_stride
    output += (rows * tl.num_programs(0) + head) * (OUT + REST)
    weights += columns * output_stride + steps[:, None] * input_stride
    left = tl.load(x + steps[None, :] * channel_stride, (rows < tokens) & (steps[None, :] < IN), 0.0)
    right = tl.load(weights, (columns < OUT) & (steps[:, None] < IN), 0.0)
    if REST > 0:
        rest = tl.arange(0, triton.next_power_of_2(REST))[None, :]
        copies = (rows < tokens) & (rest < REST) & (tl.program_id(1) == 0)
        tl.store(output + OUT + rest, tl.load(x + (IN + rest) * channel_stride, copies), copies)
    tl.store(output + columns, tl.dot(left, right), (rows < tokens) & (columns < OUT))
