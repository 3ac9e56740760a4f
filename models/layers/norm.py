"""RMSNorm."""

from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.norm import fused_add_rms_norm, rms_norm, rms_norm_quantized


class RMSNorm:
    def __init__(self, build: Builder, width: int, eps: float, gemma_norm: bool = False) -> None:
        # A Gemma-style weight is stored minus one. Adding the one below float32 would lose precision.
        self.weight = build.float32("weight", width).add_(1) if gemma_norm else build.tensor("weight", width)
        self.eps, self._act_quant = eps, build.act_quant

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def before_linear(self, x: Tensor) -> LinearInput:
        """Normalises [tokens, width], and in a W8A8 model also quantizes it."""
        if self._act_quant:
            return rms_norm_quantized(x, None, 0.0, self.weight, self.eps, self._act_quant)
        return self(x)

    def fused_add(self, residual: Tensor, update: Tensor, scale: float) -> LinearInput:
        """Adds `scale * update` to `residual` in place, and returns the sum as `before_linear` does."""
        if self._act_quant:
            return rms_norm_quantized(residual, update, scale, self.weight, self.eps, self._act_quant)
        return fused_add_rms_norm(residual, update, scale, self.weight, self.eps)
