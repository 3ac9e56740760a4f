"""Matrix products with weights."""

import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.cpu_matrix import Product, pack_for_cpu
from crossfeed.models.kernels.twin import triton_on_gpu

Matrix = Tensor | Product  # [out, in]

_GPU_ROW_MULTIPLE = 8  # cuBLAS is up to six times slower for any other number of outputs


def prepare_matrix(weight: Tensor) -> Matrix:
    """Takes [out, in] as stored. Returns it in the form that `linear` reads fastest, which may add rows."""
    if weight.is_cuda and (missing := -len(weight) % _GPU_ROW_MULTIPLE):
        return F.pad(weight, (0, 0, 0, missing))
    return (pack_for_cpu(weight) or weight) if weight.is_cpu else weight


@triton_on_gpu
def linear(x: Tensor, weight: Matrix) -> Tensor:
    """[tokens, in] -> [tokens, out]"""
    return F.linear(x, weight) if isinstance(weight, Tensor) else weight(x)
