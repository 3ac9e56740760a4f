"""Weights packed for the CPU. For a few tokens, a product on them is several times faster than `F.linear`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.cpu_bf16_gemm import SixteenBit

Product = Callable[[Tensor], Tensor]  # [tokens, in] -> [tokens, out]

_USUAL_TOKENS = 8  # oneDNN picks a layout for one number of tokens, and takes any


def pack_for_cpu(weight: Tensor) -> Product | None:
    """weight: [out, in]. None if this CPU has nothing better than `F.linear`."""
    if packed := pack_together(weight[None]):
        return packed
    has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return (
        _onednn(weight)
        if has_onednn and (weight.dtype == torch.float32 or _multiplies_bfloat16(weight))
        else None
    )


def pack_together(weights: Tensor) -> SixteenBit | None:
    """weights: [matrices, out, in]. Where the CPU multiplies bfloat16 itself, oneDNN is faster for prompts."""
    return None if _multiplies_bfloat16(weights) else SixteenBit.exactly(weights)


def _multiplies_bfloat16(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)

    def product(x: Tensor) -> Tensor:
        # oneDNN keeps half a megabyte of code for each shape, so token counts are rounded up to four bits.
        tokens = x.shape[0]
        missing = -tokens % (1 << max(0, tokens.bit_length() - 4))
        padded = F.pad(x, (0, 0, 0, missing)) if missing else x
        result: Tensor = torch.ops.mkldnn._linear_pointwise(padded, packed, None, "none", [], "")
        return result[:tokens] if missing else result

    return product
