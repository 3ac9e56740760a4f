"""RMSNorm."""

from torch import Tensor

from crossfeed.models.kernels import ops
from crossfeed.models.kernels.act_quant import QuantizedInput, quantize
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.quantization.quantized import ActQuant


def torch_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """RMSNorm over the last dimension in float32, in torch on any device."""
    x32 = x.float()
    normed = x32 * ops.rsqrt(ops.mean(x32 * x32) + eps)
    return (normed if weight is None else normed * weight).to(x.dtype)


@dispatch_by_device
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """x: [..., width], which may be a strided view; weight: [width]. The result is contiguous."""
    return torch_rms_norm(x, weight, eps).contiguous()


@dispatch_by_device
def fused_add_rms_norm(residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
    """Adds `scale * update` to `residual` in place, and returns the sum normalised."""
    return torch_rms_norm(ops.add_scaled_(residual, update, scale), weight, eps)


@dispatch_by_device
def rms_norm_quantized(
    x: Tensor, update: Tensor | None, scale: float, weight: Tensor, eps: float, quant: ActQuant
) -> QuantizedInput:
    """Either norm above, of [tokens, width], fused with the quantization for the W8A8 GEMMs that follow."""
    normed = rms_norm(x, weight, eps) if update is None else fused_add_rms_norm(x, update, scale, weight, eps)
    return quantize(normed, quant)
