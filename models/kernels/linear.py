"""Matrix products with weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.twin import triton_on_gpu

_GPU_ROW_MULTIPLE = 8  # cuBLAS is up to six times slower for any other number of outputs
_USUAL_CPU_TOKENS = 8  # oneDNN picks a layout for one number of tokens, and takes any


def prepare_matrix(weight: Tensor) -> Tensor:
    """Takes [out, in] as stored. Returns it in the form that `linear` reads fastest, which may add rows."""
    if weight.is_cuda and (missing := -len(weight) % _GPU_ROW_MULTIPLE):
        return F.pad(weight, (0, 0, 0, missing))
    if weight.is_cpu and _onednn_multiplies(weight.dtype):
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_CPU_TOKENS)
        return packed
    return weight


@triton_on_gpu
def linear(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens, in] -> [tokens, out]"""
    return _onednn_linear(x, weight) if weight.is_mkldnn else F.linear(x, weight)


def _onednn_linear(x: Tensor, packed: Tensor) -> Tensor:
    """oneDNN keeps half a megabyte of code for each shape, so token counts are rounded up to four bits."""
    tokens = x.shape[0]
    step = 1 << max(0, tokens.bit_length() - 4)
    if missing := -tokens % step:
        return _onednn_linear(F.pad(x, (0, 0, 0, missing)), packed)[:tokens]
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
    return product


def _onednn_multiplies(dtype: torch.dtype) -> bool:
    """For a few tokens, oneDNN on weights that it has packed is several times faster than `F.linear`."""
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
