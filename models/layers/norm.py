"""RMSNorm."""

from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.kernels.norm import fused_add_rms_norm, rms_norm


class RMSNorm:
    def __init__(self, build: Builder, width: int, eps: float, gemma_norm: bool = False) -> None:
        # A Gemma-style weight is stored minus one. Adding the one below float32 would lose precision.
        self.weight = build.float32("weight", width).add_(1) if gemma_norm else build.tensor("weight", width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def fused_add(self, residual: Tensor, update: Tensor, scale: float) -> Tensor:
        """Adds `scale * update` to `residual` in place, and returns the sum normalised."""
        return fused_add_rms_norm(residual, update, scale, self.weight, self.eps)
