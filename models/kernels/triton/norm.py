"""RMSNorm, optionally fused with the residual add: one program per row."""

import math

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _launch(x if x.stride(-1) == 1 else x.contiguous(), None, 0.0, weight, eps)


def fused_add_rms_norm(residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
    if not residual.is_contiguous():
        raise ValueError("the residual is updated in place, so it must be contiguous")
    return _launch(residual, update.contiguous(), scale, weight, eps)


def _launch(x: Tensor, update: Tensor | None, scale: float, weight: Tensor | None, eps: float) -> Tensor:
    output, width = x.new_empty(x.shape), x.shape[-1]
    tokens, heads = math.prod(x.shape[:-1][:1]), math.prod(x.shape[1:-1])
    x = x.reshape(tokens, heads, width)
    warps = 1 if width <= 512 else 4 if width <= 2048 else 8
    _rms_norm_kernel[(tokens * heads,)](
        x, update, weight, output, scale, eps, x.stride(0), x.stride(1), heads, width, num_warps=warps
    )
    return output


@triton.jit
def rms_normalize(values: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """RMSNorm in float32, without the weight. `values` is one row, with zeros past WIDTH."""
    x32 = values.to(tl.float32)
    return x32 * tl.rsqrt(tl.sum(x32 * x32) / WIDTH + eps)


@pdl_kernel
@triton.jit
def _rms_norm_kernel(
    x: tl.tensor,
    update: tl.tensor,  # or None
    weight: tl.tensor,  # or None
    output: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pdl_wait()
    row, offs_d = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    mask = offs_d < WIDTH
    x += row // HEADS * token_stride + row % HEADS * head_stride + offs_d
    w = 1.0 if weight is None else tl.load(weight + offs_d, mask)
    values = tl.load(x, mask, 0.0)
    if update is not None:
        added = scale * tl.load(update + row * WIDTH + offs_d, mask, 0.0).to(tl.float32)
        values = (values.to(tl.float32) + added).to(values.dtype)
        tl.store(x, values, mask)
    tl.store(output + row * WIDTH + offs_d, rms_normalize(values, eps, WIDTH) * w, mask)
