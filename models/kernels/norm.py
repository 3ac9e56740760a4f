"""RMS normalisation."""

import torch
from torch import Tensor

from crossfeed.models.kernels.dispatch import triton_on_gpu


def normalise(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """Over the last dimension, in float32. For the plain kernels."""
    wide = x.float()
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (unit if gain is None else unit * gain).to(x.dtype)


@triton_on_gpu
def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """x: [..., width], which may be a strided view; gain: [width]. The result is contiguous."""
    return normalise(x, gain, eps).contiguous()


@triton_on_gpu
def fused_add_rms_norm(residual: Tensor, update: Tensor, scale: float, gain: Tensor, eps: float) -> Tensor:
    """Adds `scale * update` to `residual` in place, and returns the sum normalised."""
    return normalise(residual.add_(update, alpha=scale), gain, eps)
