"""RMS normalisation: one program per vector."""

import math

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return _launch(x if x.stride(-1) == 1 else x.contiguous(), None, 0.0, gain, eps)


def fused_add_rms_norm(residual: Tensor, update: Tensor, scale: float, gain: Tensor, eps: float) -> Tensor:
    if not residual.is_contiguous():
        raise ValueError("the residual is updated in place, so it must be contiguous")
    return _launch(residual, update.contiguous(), scale, gain, eps)


def _launch(x: Tensor, update: Tensor | None, scale: float, gain: Tensor | None, eps: float) -> Tensor:
    output, width = x.new_empty(x.shape), x.shape[-1]
    tokens, heads = math.prod(x.shape[:-1][:1]), math.prod(x.shape[1:-1])
    x = x.reshape(tokens, heads, width)
    warps = 1 if width <= 512 else 4 if width <= 2048 else 8
    _normalise[(tokens * heads,)](
        x, update, gain, output, scale, eps, x.stride(0), x.stride(1), heads, width, num_warps=warps
    )
    return output


@triton.jit
def normalised(values: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """float32. `values` is one vector, with zeros past WIDTH."""
    wide = values.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)


@pdl_kernel
@triton.jit
def _normalise(
    x: tl.tensor,
    update: tl.tensor,  # or None
    gain: tl.tensor,  # or None
    output: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pdl_wait()
    vector, channels = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = channels < WIDTH
    x += vector // HEADS * token_stride + vector % HEADS * head_stride + channels
    gains = 1.0 if gain is None else tl.load(gain + channels, inside)
    values = tl.load(x, inside, 0.0)
    if update is not None:
        added = scale * tl.load(update + vector * WIDTH + channels, inside, 0.0).to(tl.float32)
        values = (values.to(tl.float32) + added).to(values.dtype)
        tl.store(x, values, inside)
    tl.store(output + vector * WIDTH + channels, normalised(values, eps, WIDTH) * gains, inside)
