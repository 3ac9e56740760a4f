"""Batch-invariant operations, in float32. Zeros at a sum's end, as from a causal mask, change nothing.

Those that call C are for the CPU only.
"""

import functools

import torch
from torch import Tensor

from crossfeed.models.kernels.cpu.library import call, takes

_SOFTPLUS_THRESHOLD = 20  # above which it is the identity in float32


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return _matmul("matmul_nt", x, weight, weight.shape[-2])


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    return _matmul("matmul_nn", x, weight, weight.shape[-1])


def _matmul(kernel: str, x: Tensor, weight: Tensor, outputs: int) -> Tensor:
    weights, width = weight[None] if weight.dim() == 2 else weight, x.shape[-1]
    assert takes(weights) and weights.shape[1:].numel() == outputs * width
    assert weight.dim() == 2 or (x.dim() == weight.dim() == 3 and len(x) == len(weight))
    weights = weights if weights.stride(2) == 1 else weights.contiguous()
    out = x.new_empty(*x.shape[:-1], outputs, dtype=torch.float32)
    sizes = len(weights), x.shape[:-1].numel() // max(1, len(weights)), outputs, width
    call(kernel, x.float().contiguous(), weights, out, *sizes, *weights.stride()[:2])
    return out.to(x.dtype)


def add_scaled_(x: Tensor, update: Tensor, scale: float) -> Tensor:
    return x.copy_(x.float() + scale * update.float())


def sum(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    if dim in (-1, x.dim() - 1):
        assert not x.is_cuda, "a GPU has no batch-invariant sum over the last dimension"
        total = x.new_empty(x.shape[:-1], dtype=torch.float32)
        call("sum_rows", x.float().contiguous(), total, total.numel(), x.shape[-1])
    else:
        total = functools.reduce(torch.add, x.float().unbind(dim))
    return (total.unsqueeze(dim) if keepdim else total).to(x.dtype)


def mean(x: Tensor) -> Tensor:
    return sum(x, -1, keepdim=True) / x.shape[-1]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred = x - mean(x)
    return centred * rsqrt(mean(centred * centred) + eps) * weight + bias


def softmax(x: Tensor, dim: int) -> Tensor:
    weights = exp(x - x.amax(dim, keepdim=True))
    return weights / sum(weights, dim, keepdim=True)


def log_softmax(x: Tensor) -> Tensor:
    shifted = x - x.amax(-1, keepdim=True)
    return shifted - log(sum(exp(shifted), -1, keepdim=True))


def logsumexp(x: Tensor) -> Tensor:
    if not x.shape[-1]:
        return x.new_full(x.shape[:-1], -torch.inf)
    largest = x.amax(-1).clamp(min=torch.finfo(x.dtype).min)  # a row may be all -inf
    return largest + log(sum(exp(x - largest[..., None]), -1))


def topk(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Ties go to the lower index: it ranks distinct keys, made of a value's bits and its index."""
    bits = (x.float() + 0).view(torch.int32)  # adding turns -0 into 0
    rising = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    indices = ((rising << 32) - torch.arange(x.shape[-1], device=x.device)).topk(k).indices
    return x.gather(-1, indices), indices


def _elementwise(name: str, x: Tensor) -> Tensor:
    assert not x.is_cuda, f"a GPU has no batch-invariant {name}"
    out = x.new_empty(x.shape, dtype=torch.float32)
    call(f"elementwise_{name}", x.float().contiguous(), out, out.numel())
    return out.to(x.dtype)


exp = functools.partial(_elementwise, "exp")
log = functools.partial(_elementwise, "log")
log1p = functools.partial(_elementwise, "log1p")
sqrt = functools.partial(_elementwise, "sqrt")
cos = functools.partial(_elementwise, "cos")
sin = functools.partial(_elementwise, "sin")


def rsqrt(x: Tensor) -> Tensor:
    return 1 / sqrt(x)


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


def softplus(x: Tensor) -> Tensor:
    return torch.where(x > _SOFTPLUS_THRESHOLD, x, log1p(exp(x)))
