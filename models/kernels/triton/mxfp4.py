"""MXFP4 experts with FP8 activations (W4A8). Only Hopper has a kernel for them."""

from torch import Tensor

from crossfeed.models.kernels.act_quant import ExpertRows, QuantizedInput
from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.kernels.mxfp4 import PackedMxfp4
from crossfeed.models.kernels.triton.activation import swiglu_quantized
from crossfeed.models.kernels.triton.hopper import is_hopper
from crossfeed.models.kernels.triton.hopper.mxfp4_gemm import grouped_gemm


def has_w4a8_kernel(values: Tensor) -> bool:
    return is_hopper()


def mxfp4_expert_mlp(
    x: QuantizedInput, rows: ExpertRows, w13: PackedMxfp4, w2: PackedMxfp4, activation: GatedActivation
) -> Tensor:
    """The experts' MLPs on rows that are grouped by expert. [rows, hidden] -> [rows, hidden]"""
    gated = swiglu_quantized(grouped_gemm(x, w13, rows), activation, w2.act_quant, rows)
    return grouped_gemm(gated, w2, rows)
