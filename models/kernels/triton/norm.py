"""RMSNorm, optionally fused with the residual add: one program per row."""

import math

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, QuantizedInput
from crossfeed.models.kernels.triton.act_quant import empty_quantized, store_quantized
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import next_power_of_2
from crossfeed.models.quantization.quantized import ActQuant

_QUANT_GROUP = tl.constexpr(QUANT_GROUP)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _launch(x, None, 0.0, weight, eps, x.new_empty(x.shape))


def fused_add_rms_norm(
    residual: Tensor, update: Tensor, scale: float, weight: Tensor | None, eps: float
) -> Tensor:
    return _launch(residual, update, scale, weight, eps, residual.new_empty(residual.shape))


def rms_norm_quantized(
    x: Tensor, update: Tensor | None, scale: float, weight: Tensor, eps: float, quant: ActQuant
) -> QuantizedInput:
    output = x.new_empty(x.shape)
    quantized = empty_quantized(len(x), x.shape[1], x.dtype, quant, x.device, output)
    _launch(x, update, scale, weight, eps, output, quantized, quant.pow2_scales)
    return quantized


def _launch(
    x: Tensor,
    update: Tensor | None,
    scale: float,
    weight: Tensor | None,
    eps: float,
    output: Tensor,
    quantized: QuantizedInput | None = None,
    pow2_scales: bool = False,
) -> Tensor:
    if update is not None and not x.is_contiguous():
        raise ValueError("the residual is updated in place, so it must be contiguous")
    tokens, heads, width = math.prod(x.shape[:-1][:1]), math.prod(x.shape[1:-1]), x.shape[-1]
    x = x if x.stride(-1) == 1 else x.contiguous()
    # Reshaping one token would change its stride, by whose alignment the compiler orders the sum.
    x = x[:, None] if x.dim() == 2 else x if x.dim() == 3 else x.reshape(tokens, heads, width)
    _rms_norm_kernel[(tokens * heads,)](
        x,
        None if update is None else update.contiguous(),
        weight,
        output,
        *(
            (None, None, 0)
            if quantized is None
            else (quantized.values, quantized.scales, len(quantized.values))
        ),
        scale,
        eps,
        x.stride(0),
        x.stride(1),
        pow2_scales,
        heads,
        width,
        max(next_power_of_2(width), 1 if quantized is None else QUANT_GROUP),
        num_warps=1 if width <= 512 else 4 if width <= 2048 else 8,
    )
    return output


@triton.jit
def rms_normalize(values: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """RMSNorm in float32, without the weight. `values` is one row, with zeros past WIDTH."""
    x32 = values.to(tl.float32)
    return x32 * tl.rsqrt(tl.sum(x32 * x32) / WIDTH + eps)


@pdl_kernel
@triton.jit(do_not_specialize=["group_stride"])
def _rms_norm_kernel(
    x: tl.tensor,
    update: tl.tensor,  # or None
    weight: tl.tensor,  # or None
    output: tl.tensor,
    fp8_output: tl.tensor,  # or None, with its scales
    fp8_scales: tl.tensor,
    group_stride: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    ROUND_UP: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    row, offs_d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = offs_d < WIDTH
    x += row // HEADS * token_stride + row % HEADS * head_stride + offs_d
    w = 1.0 if weight is None else tl.load(weight + offs_d, mask, 0.0)
    values = tl.load(x, mask, 0.0)
    if update is not None:
        added = scale * tl.load(update + row * WIDTH + offs_d, mask, 0.0).to(tl.float32)
        values = (values.to(tl.float32) + added).to(values.dtype)
        tl.store(x, values, mask)
    normed = (rms_normalize(values, eps, WIDTH) * w).to(values.dtype)
    tl.store(output + row * WIDTH + offs_d, normed, mask)
    if fp8_output is not None:
        by_group, group = (
            tl.reshape(normed, (BLOCK // _QUANT_GROUP, _QUANT_GROUP)),
            tl.arange(0, BLOCK // _QUANT_GROUP),
        )
        store_quantized(
            by_group, fp8_output + row * WIDTH, fp8_scales + row, group, group_stride, ROUND_UP, WIDTH
        )
