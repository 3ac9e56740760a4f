"""Weights packed for the CPU. For a few tokens, a product on them is several times faster than `F.linear`."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]  # [tokens, in] -> [tokens, out]

_USUAL_TOKENS = 8  # oneDNN picks a layout for one number of tokens, and takes any
_FLOAT16_EXPONENT = 15


def pack_for_cpu(weight: Tensor) -> Product | None:
    """weight: [out, in]. None if this CPU has nothing better than `F.linear`."""
    if weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return _onednn(weight)
    if _has_fbgemm() and (product := _float32_from_sixteen_bits(weight)):
        return product
    if weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return _onednn(weight)
    return None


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


def _has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
        torch.ops.quantized, "linear_prepack_fp16"
    )


def _float32_from_sixteen_bits(weight: Tensor) -> Product | None:
    """float32 arithmetic that reads half the bytes, for weights that were published in sixteen bits.

    Scaled to the top of float16's range, such weights fit it. None if any is moved by more than
    2^-40 of the largest, as real float32 weights would be.
    """
    largest = float(weight.abs().max())
    if not 2**-60 < largest < 2**60:
        return None
    scale = 2.0 ** (_FLOAT16_EXPONENT - math.frexp(largest)[1])
    scaled = weight.float() * scale
    if scaled.half().float().sub_(scaled).abs_().max() > 2**-25:
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._handle
    unscale = torch.tensor(1 / scale)

    def product(x: Tensor) -> Tensor:
        # Through `torch.ops`, passing `packed` alone costs 10 µs, a thousand times a step.
        result: Tensor = torch._C._dispatch_call_boxed(multiply, x, packed)
        return result.mul_(unscale)

    return product if weight.dtype == torch.float32 else lambda x: product(x.float()).to(x.dtype)
