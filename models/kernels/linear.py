"""Matrix products with weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.bmm import bmm_per_head
from crossfeed.models.kernels.cpu_matrix import Product, pack_for_cpu
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.dispatch import triton_on_gpu
from crossfeed.models.kernels.fp8_gemm import rounded, rounds_for_linear
from crossfeed.models.quantization.quantized import Quantized, Weight

Matrix = Weight | Product  # [out, in]

_GPU_ROW_MULTIPLE = 8  # cuBLAS is up to six times slower for any other number of outputs


def prepare_matrix(weight: Weight) -> Matrix:
    """Takes [out, in] as stored. Returns it in the form that `linear` reads fastest, which may add rows."""
    if isinstance(weight, Quantized):
        return weight
    if weight.is_cuda and (missing := -len(weight) % _GPU_ROW_MULTIPLE):
        return F.pad(weight, (0, 0, 0, missing))
    return (pack_for_cpu(weight) or weight) if weight.is_cpu else weight


@triton_on_gpu
def linear(x: Tensor, weight: Matrix) -> Tensor:
    """[tokens, in] -> [tokens, out]"""
    if rounds_for_linear(weight, len(x)):
        return F.linear(rounded(x, weight), dense(weight, torch.float32)).to(x.dtype)
    return multiply(x, weight)


@triton_on_gpu
def grouped_linear(x: Tensor, weight: Weight) -> Tensor:
    """[tokens, groups, in] -> [tokens, out]. Each group's inputs meet only its equal share of the matrix's rows."""
    return bmm_per_head(x, dense(weight, x.dtype).view(x.shape[1], -1, x.shape[2])).flatten(1)


def multiply(x: Tensor, weight: Matrix) -> Tensor:
    """For the plain kernels: the product of `x` as it is."""
    return weight(x) if callable(weight) else F.linear(x, dense(weight, x.dtype))
