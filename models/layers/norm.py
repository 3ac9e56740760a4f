"""Normalisation."""

from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.kernels.norm import fused_add_rms_norm, rms_norm


class RMSNorm:
    def __init__(self, build: Builder, width: int, eps: float, stored_minus_one: bool = False) -> None:
        # In float32, or adding the one would round the gain.
        self.gain = (
            build.float32("weight", width).add_(1) if stored_minus_one else build.tensor("weight", width)
        )
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.gain, self.eps)

    def after_adding(self, residual: Tensor, update: Tensor, scale: float) -> Tensor:
        """Adds `scale * update` to `residual` in place, and returns the sum normalised."""
        return fused_add_rms_norm(residual, update, scale, self.gain, self.eps)
