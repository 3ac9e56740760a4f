"""Batched matmul (BMM) with a weight matrix for each head."""

import torch
from torch import Tensor

from crossfeed.models.kernels import ops
from crossfeed.models.kernels.act_quant import QuantizedInput, quantize
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.quantization.quantized import ActQuant


@dispatch_by_device
def bmm_per_head(x: Tensor, weights: Tensor) -> Tensor:
    """[tokens, heads, in | rest] and [heads, out, in] -> [tokens, heads, out | rest]. The rest is unchanged."""
    width = weights.shape[2]
    rows, is_transposed = x[..., :width].transpose(0, 1), weights.stride(2) != 1
    output = (ops.matmul(rows, weights.mT) if is_transposed else ops.linear(rows, weights)).transpose(0, 1)
    return output if width == x.shape[2] else torch.cat([output, x[..., width:]], dim=-1)


@dispatch_by_device
def bmm_per_head_quantized(x: Tensor, weights: Tensor, quant: ActQuant) -> QuantizedInput:
    """`bmm_per_head` as [tokens, heads * out], fused with the quantization for the W8A8 GEMM that follows."""
    return quantize(bmm_per_head(x, weights).flatten(1), quant)
