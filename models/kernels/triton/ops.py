"""The batch-invariant versions, for a GPU, of the operations that layers and the sampler call."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.norm import fused_add_rms_norm
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

_ROW_BLOCK = 8192


def add_scaled_(x: Tensor, update: Tensor, scale: float) -> Tensor:
    """Runs the kernel whose rounding it must match, and drops the norm."""
    fused_add_rms_norm(x, update, scale, None, 1.0)
    return x


def log1p(x: Tensor) -> Tensor:
    """On a GPU, torch has the same code for every element."""
    return x.log1p()


def log_softmax(x: Tensor) -> Tensor:
    """x: [rows, width], float32. torch orders a row's sum by the alignment of its address."""
    x, output, block = x.contiguous(), x.new_empty(x.shape), min(_ROW_BLOCK, next_power_of_2(x.shape[1]))
    _log_softmax_kernel[(len(x),)](x, output, x.shape[1], block, num_warps=cdiv(block, 512))
    return output


@pdl_kernel
@triton.jit
def _log_softmax_kernel(x: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pdl_wait()
    row, lanes = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    maxima, sums = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        maxima = tl.maximum(maxima, tl.load(x + row + start + lanes, start + lanes < WIDTH, -float("inf")))
    largest = tl.max(maxima)
    for start in range(0, WIDTH, BLOCK):
        sums += tl.exp(tl.load(x + row + start + lanes, start + lanes < WIDTH, -float("inf")) - largest)
    log_sum = tl.log(tl.sum(sums))
    for start in range(0, WIDTH, BLOCK):
        offs, mask = row + start + lanes, start + lanes < WIDTH
        tl.store(output + offs, tl.load(x + offs, mask) - largest - log_sum, mask)
