"""RMSNorm."""

import torch
from torch import Tensor

from crossfeed.models.kernels.cpu.library import call, takes


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    return _rms_norm(x.contiguous(), None, 0, weight, eps)


def fused_add_rms_norm(
    residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
) -> Tensor | None:
    if not (residual.is_contiguous() and takes(update) and update.shape == residual.shape):
        return None
    return _rms_norm(residual, update.contiguous(), scale, weight, eps)


def _rms_norm(
    x: Tensor, update: Tensor | None, scale: float, weight: Tensor | None, eps: float
) -> Tensor | None:
    width = x.shape[-1]
    if not takes(x) or not (weight is None or (takes(weight) and weight.shape == (width,))):
        return None
    out, weight = torch.empty_like(x), None if weight is None else weight.contiguous()
    call("rms_norm", x, update, float(scale), weight, float(eps), out, x.numel() // width, width)
    return out
