"""Linear layers."""

from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.cpu.gemm import PackedBf16Weights
from crossfeed.models.kernels.fp8_gemm import is_w8a8
from crossfeed.models.kernels.linear import linear, prepare_matrix
from crossfeed.models.quantization.quantized import Weight, format_of, join_rows
from crossfeed.models.split import Size


class Linear:
    """Projections of one input, with concatenated outputs. Neighbours of one format are fused into one GEMM."""

    def __init__(self, *weights: Weight) -> None:
        """Each weight is [out, in]."""
        joined = [join_rows(list(alike)) for _, alike in groupby(weights, format_of)]
        self._matrices = [(prepare_matrix(weight), len(weight)) for weight in joined]
        # Set if the layer before should quantize its output, since only W8A8 GEMMs will read that.
        self.act_quant = joined[0].act_quant if is_w8a8(joined[0]) and all(map(is_w8a8, joined)) else None

    @classmethod
    def load(cls, build: Builder, inputs: Size, **outputs: Size) -> "Linear":
        """`outputs` gives each projection's name and width. With split inputs, the result is a TP partial sum."""
        return cls(*(build.matrix(name, width, inputs) for name, width in outputs.items()))

    def keep_float32(self) -> "Linear":
        """Leaves the outputs unrounded where that is free, which is in the CPU's C kernel."""
        self._matrices = [
            (
                replace(matrix, out_dtype=torch.float32) if isinstance(matrix, PackedBf16Weights) else matrix,
                outputs,
            )
            for matrix, outputs in self._matrices
        ]
        return self

    def __call__(self, x: LinearInput) -> Tensor:
        results = [linear(x, matrix)[:, :outputs] for matrix, outputs in self._matrices]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)
