"""The torch operations that are not batch-invariant, for layers and reference implementations to call instead.

torch orders a sum by the shape and the threads, computes a vector's tail with other code, and breaks ties anyhow.
In batch-invariant mode these run `invariant/ops.py`, or on a GPU, those of `triton/ops.py`.
Copies, casts, maxima and +, -, * and / need no such version.
"""

import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.dispatch import dispatch_by_mode


@dispatch_by_mode
def linear(x: Tensor, weight: Tensor) -> Tensor:
    """[..., in] and [out, in] -> [..., out], or [batches, rows, in] and [batches, out, in]."""
    return F.linear(x, weight) if weight.dim() == 2 else x @ weight.mT


@dispatch_by_mode
def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """As `linear`, with the weight's last two dimensions as [in, out]."""
    return x @ weight


@dispatch_by_mode
def add_scaled_(x: Tensor, update: Tensor, scale: float) -> Tensor:
    """Adds `scale * update` to `x` in place, and rounds as `fused_add_rms_norm` does."""
    return x.add_(update, alpha=scale)


@dispatch_by_mode
def sum(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return x.sum(dim, keepdim)


@dispatch_by_mode
def mean(x: Tensor) -> Tensor:
    """[..., width] -> [..., 1]"""
    return x.mean(-1, keepdim=True)


@dispatch_by_mode
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


@dispatch_by_mode
def softmax(x: Tensor, dim: int) -> Tensor:
    return x.softmax(dim)


@dispatch_by_mode
def log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(-1)


@dispatch_by_mode
def logsumexp(x: Tensor) -> Tensor:
    return x.logsumexp(-1)


@dispatch_by_mode
def topk(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The values and indices of the last dimension's largest, in descending order."""
    values, indices = x.topk(k)
    return values, indices


@dispatch_by_mode
def exp(x: Tensor) -> Tensor:
    return x.exp()


@dispatch_by_mode
def log(x: Tensor) -> Tensor:
    return x.log()


@dispatch_by_mode
def log1p(x: Tensor) -> Tensor:
    return x.log1p()


@dispatch_by_mode
def sqrt(x: Tensor) -> Tensor:
    return x.sqrt()


@dispatch_by_mode
def rsqrt(x: Tensor) -> Tensor:
    return x.rsqrt()


@dispatch_by_mode
def cos(x: Tensor) -> Tensor:
    return x.cos()


@dispatch_by_mode
def sin(x: Tensor) -> Tensor:
    return x.sin()


@dispatch_by_mode
def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


@dispatch_by_mode
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x)
