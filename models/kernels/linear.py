"""Linear layers' GEMMs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.bmm import bmm_per_head
from crossfeed.models.kernels.cpu_gemm import PackedLinear, pack_for_cpu
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.dispatch import triton_on_gpu
from crossfeed.models.kernels.fp8_gemm import fake_quantize, use_fp8_gemm
from crossfeed.models.quantization.quantized import Quantized, Weight

LinearWeight = Weight | PackedLinear  # [out, in]

_CUBLAS_N_ALIGNMENT = 8  # cuBLAS is up to six times slower for any other number of outputs


def prepare_matrix(weight: Weight) -> LinearWeight:
    """Converts [out, in] as stored to the form that `linear` reads fastest, which may add rows."""
    if isinstance(weight, Quantized):
        return weight
    if weight.is_cuda and (padding := -len(weight) % _CUBLAS_N_ALIGNMENT):
        return F.pad(weight, (0, 0, 0, padding))
    return (pack_for_cpu(weight) or weight) if weight.is_cpu else weight


@triton_on_gpu
def linear(x: Tensor, weight: LinearWeight) -> Tensor:
    """[tokens, in] -> [tokens, out]"""
    if use_fp8_gemm(weight, len(x)):
        return F.linear(fake_quantize(x, weight), dense(weight, torch.float32)).to(x.dtype)
    return torch_gemm(x, weight)


@triton_on_gpu
def grouped_linear(x: Tensor, weight: Weight) -> Tensor:
    """[tokens, groups, in] -> [tokens, out]. Each group uses its own equal slice of the weight's rows."""
    return bmm_per_head(x, dense(weight, x.dtype).view(x.shape[1], -1, x.shape[2])).flatten(1)


def torch_gemm(x: Tensor, weight: LinearWeight) -> Tensor:
    """A GEMM in torch, with no activation quantization."""
    return weight(x) if callable(weight) else F.linear(x, dense(weight, x.dtype))
