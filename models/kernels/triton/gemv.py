"""One token's product with a matrix. A program loads a few whole rows at once, and leaves the matrix units out."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait, prefetch
from crossfeed.models.kernels.triton.tiles import ceil_div

# A program's rows must fit its registers. The other two bounds gave the best steps on an H200.
_MAX_VALUES, _MAX_INPUTS, _MAX_PREFETCHED = 2**24, 4096, 2**21
_ROWS = 4


def suits(x: Tensor, weight: Tensor) -> bool:
    return len(x) == 1 and x.itemsize == 2 and x.shape[1] <= _MAX_INPUTS and weight.numel() <= _MAX_VALUES


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """[1, in] and [out, in] -> [1, out]"""
    output = x.new_empty(1, len(weight))
    _multiply[(ceil_div(len(weight), _ROWS),)](
        x.contiguous(), weight.contiguous(), output, *weight.shape, _ROWS, weight.numel() <= _MAX_PREFETCHED
    )
    return output


@pdl_kernel
@triton.jit
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    weight += tl.minimum(rows, OUT - 1)[:, None] * IN
    if PREFETCH:
        prefetch(weight, IN)
    pdl_wait()
    channels = tl.arange(0, triton.next_power_of_2(IN))[None, :]
    weights, inputs = (
        tl.load(weight + channels, channels < IN, 0.0),
        tl.load(x + channels, channels < IN, 0.0),
    )
    tl.store(output + rows, tl.sum(weights.to(tl.float32) * inputs.to(tl.float32), 1), rows < OUT)
