"""Normalisation."""

from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.kernels.norm import add_rms_norm, rms_norm


class RMSNorm:
    def __init__(self, build: Builder, width: int, eps: float) -> None:
        self._gain = build.tensor("weight", width)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self._gain, self._eps)

    def after_adding(self, residual: Tensor, update: Tensor, scale: float) -> Tensor:
        """Adds `scale * update` to `residual` in place, and returns the sum normalised."""
        return add_rms_norm(residual, update, scale, self._gain, self._eps)
