"""Linear layers' GEMMs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels import ops
from crossfeed.models.kernels.act_quant import QUANT_GROUP, LinearInput, unquantized
from crossfeed.models.kernels.bmm import bmm_per_head
from crossfeed.models.kernels.cpu.gemm import PackedLinear, pack_for_cpu
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.dispatch import dispatch_by_device, dispatch_by_mode
from crossfeed.models.kernels.fp8_gemm import fake_quantize, is_w8a8
from crossfeed.models.quantization.quantized import ActQuant, Quantized, Weight

LinearWeight = Weight | PackedLinear  # [out, in]

_CUBLAS_N_ALIGNMENT = 8  # cuBLAS is up to six times slower for any other number of outputs


@dispatch_by_mode
def prepare_matrix(weight: Weight) -> LinearWeight:
    """Converts [out, in] as stored to the form that `linear` reads fastest, which may add rows."""
    if isinstance(weight, Quantized):
        return weight
    if weight.is_cuda and (padding := -len(weight) % _CUBLAS_N_ALIGNMENT):
        return F.pad(weight, (0, 0, 0, padding))
    return (pack_for_cpu(weight) or weight) if weight.is_cpu else weight


@dispatch_by_device
def linear(x: LinearInput, weight: LinearWeight) -> Tensor:
    """[tokens, in] -> [tokens, out]"""
    if is_w8a8(weight) and weight.act_quant:
        return ops.linear(fake_quantize(x, weight.act_quant), dense(weight, torch.float32)).to(x.dtype)
    return torch_gemm(unquantized(x), weight)


@dispatch_by_device
def grouped_linear(x: LinearInput, weight: Weight, groups: int) -> Tensor:
    """[tokens, groups * in] -> [tokens, out]. Each group uses its own equal slice of the weight's rows."""
    quant = grouped_act_quant(weight, groups)
    inputs = (fake_quantize(x, quant) if quant else unquantized(x)).reshape(len(x), groups, -1)
    matrices = dense(weight, inputs.dtype).view(groups, -1, inputs.shape[2])
    return bmm_per_head(inputs, matrices).flatten(1).to(x.dtype)


def grouped_act_quant(weight: Weight, groups: int) -> ActQuant | None:
    """Set if `grouped_linear` runs W8A8: neither a scale block nor the widest tile may lie across two groups."""
    if (
        is_w8a8(weight)
        and len(weight) % (groups * 2 * QUANT_GROUP) == weight.values.shape[1] % QUANT_GROUP == 0
    ):
        return weight.act_quant
    return None


def torch_gemm(x: Tensor, weight: LinearWeight) -> Tensor:
    """A GEMM in torch, with no activation quantization."""
    return weight(x) if callable(weight) else ops.linear(x, dense(weight, x.dtype))
