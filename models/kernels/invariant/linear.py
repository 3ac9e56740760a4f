"""Weights for batch-invariant GEMMs. oneDNN picks its kernel by the number of rows, so it gets none."""

import torch
from torch import Tensor

from crossfeed.models.kernels.cpu.gemm import PackedBf16Weights
from crossfeed.models.kernels.linear import LinearWeight
from crossfeed.models.quantization.quantized import Weight


def prepare_matrix(weight: Weight) -> LinearWeight:
    return (pack_bf16(weight[None]) or weight) if isinstance(weight, Tensor) else weight


def pack_bf16(weights: Tensor) -> PackedBf16Weights | None:
    """Packs [matrices, out, in]. Not float32, for which the kernel would depend on the values that a rank holds."""
    is_bf16 = weights.is_cpu and weights.dtype == torch.bfloat16
    return PackedBf16Weights.pack_lossless(weights) if is_bf16 else None
