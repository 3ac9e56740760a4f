"""RMS normalisation."""

import torch
from torch import Tensor

from crossfeed.models.kernels.twin import triton_on_gpu


@triton_on_gpu
def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """x: [tokens, width]; gain: [width]"""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain).to(x.dtype)


@triton_on_gpu
def add_rms_norm(residual: Tensor, update: Tensor, scale: float, gain: Tensor, eps: float) -> Tensor:
    """Adds `scale * update` to `residual` in place, and returns the sum normalised."""
    return rms_norm(residual.add_(update, alpha=scale), gain, eps)
