"""RMS normalisation: one program per token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.tiles import power_of_two


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _launch(x.contiguous(), None, 0.0, gain, eps)


def add_rms_norm(residual: Tensor, update: Tensor, scale: float, gain: Tensor, eps: float) -> Tensor:
    if not residual.is_contiguous():
        raise ValueError("the residual is updated in place, so it must be contiguous")
    return _launch(residual, update.contiguous(), scale, gain, eps)


def _launch(x: Tensor, update: Tensor | None, scale: float, gain: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    output = torch.empty_like(x)
    _normalise[(tokens,)](x, update, gain, output, scale, eps, width, power_of_two(width))
    return output


@triton.jit
def _normalise(
    x: tl.tensor,
    update: tl.tensor,  # or None
    gain: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channels = tl.arange(0, BLOCK)
    inside = channels < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + channels
    gains = tl.load(gain + channels, inside)
    values = tl.load(x + row, inside, 0.0)
    if update is not None:
        added = scale * tl.load(update + row, inside, 0.0).to(tl.float32)
        values = (values.to(tl.float32) + added).to(values.dtype)
        tl.store(x + row, values, inside)
    wide = values.to(tl.float32)
    tl.store(output + row, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gains, inside)
