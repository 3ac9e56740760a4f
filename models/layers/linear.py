"""Projections."""

import torch
from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.kernels.linear import linear, prepare_matrix


class Linear:
    def __init__(self, weight: Tensor) -> None:
        """weight: [out, in]"""
        self._outputs = len(weight)
        self._weight = prepare_matrix(weight)

    @classmethod
    def load(cls, build: Builder, inputs: int, **outputs: int) -> "Linear":
        """Joins the named projections of one input into one product. Their outputs are side by side."""
        return cls(
            torch.cat([build.tensor(f"{name}.weight", width, inputs) for name, width in outputs.items()])
        )

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._weight)[:, : self._outputs]
