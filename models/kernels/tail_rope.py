"""DeepSeek V4's RoPE, on adjacent pairs of a head's last channels, fused with the steps on either side of attention."""

from torch import Tensor

from crossfeed.models.kernels.act_quant import LinearInput, quantize
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.norm import rms_norm
from crossfeed.models.kernels.rope import Rotary, rotate
from crossfeed.models.quantization.quantized import ActQuant


@dispatch_by_device
def norm_and_rotate(
    queries: Tensor, kv: Tensor, kv_weight: Tensor, eps: float, rotary: Rotary, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Applies RMSNorm and then RoPE to both. Only the KV's norm has a weight.

    queries: [tokens, heads, width], which may be overwritten; kv: [tokens, width], which may be a strided view
    """
    queries, kv = rms_norm(queries, None, eps), rms_norm(kv, kv_weight, eps)
    for vectors in (queries, kv[:, None]):
        rotate(vectors[..., -rotary.channels :], rotary, positions)
    return queries, kv


@dispatch_by_device
def rotate_back(heads: Tensor, rotary: Rotary, positions: Tensor, quant: ActQuant | None) -> LinearInput:
    """Inverse RoPE, quantized with `quant`. [tokens, heads, width], overwritten -> [tokens, heads * width]"""
    rotate(heads[..., -rotary.channels :], rotary, positions, backwards=True)
    return quantize(heads.flatten(1), quant) if quant else heads.flatten(1)
