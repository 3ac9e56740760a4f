"""Decides which GEMMs quantize their activations (W8A8), to use a GPU's FP8 tensor cores.

With few tokens a GEMM is bound by reading its weights, so quantizing would only lose precision: it stays W8A16.
"""

from dataclasses import replace
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.act_quant import QUANT_GROUP, compute_scales, from_fp8, to_fp8
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.quantization.quantized import Quantized
from crossfeed.models.quantization.storage import QuantizationConfig

BLOCK = (QUANT_GROUP, QUANT_GROUP)
_MAX_W8A16_TOKENS = 128
_MAX_W8A16_TOKENS_PER_EXPERT = 16


def require_fp8_weights(config: QuantizationConfig | None) -> None:
    if config is None:
        raise SetupError("fp8_products needs a checkpoint with FP8 weights, and this one is not quantised")
    if config.block != BLOCK and not config.has_power_of_two_scales:
        raise SetupError(f"fp8_products needs MXFP8 or a weight_block_size of {BLOCK}, not {config.block}")


def with_fp8_inputs(weight: Quantized, pow2_scales: bool) -> Quantized:
    """Prepares an FP8 weight, [out, in] as stored, for W8A8 GEMMs."""
    if pow2_scales and weight.block != BLOCK:
        weight = _requantize_to_128x128(weight)
    return replace(weight, input_scales="power of two" if pow2_scales else "float")


def use_fp8_gemm(weight: object, tokens: int) -> TypeGuard[Quantized]:
    """Whether to run W8A8. Never if TP sharding, or fusion with another matrix, has cut the scale blocks."""
    supported = isinstance(weight, Quantized) and weight.input_scales is not None and weight.block == BLOCK
    return supported and tokens > _MAX_W8A16_TOKENS


def use_fp8_moe(weights: object, topk_ids: Tensor) -> TypeGuard[Quantized]:
    """Whether experts run W8A8. Like every kernel choice, it changes only past a power of two of tokens."""
    tokens, top_k = topk_ids.shape
    routed_tokens = top_k << (tokens - 1).bit_length()
    return use_fp8_gemm(weights, tokens) and routed_tokens > _MAX_W8A16_TOKENS_PER_EXPERT * len(weights)


def fake_quantize(x: Tensor, weight: Quantized) -> Tensor:
    """Quantizes and dequantizes `x`, [tokens, in], to float32: the reference for a W8A8 GEMM's activations."""
    return from_fp8(*to_fp8(x, weight.values.dtype, weight.input_scales == "power of two"), torch.float32)


def _requantize_to_128x128(weight: Quantized) -> Quantized:
    """Requantizes MXFP8 to 128x128 blocks. On Hopper, applying 1x32 scales would take longer than the GEMM.

    Between scales that are powers of two, a value changes only its exponent. It stays exact unless it is
    over 2 ** 13 times smaller than the largest of its new block.
    """
    fp8, (outputs, width) = weight.values.dtype, weight.values.shape
    rows, columns = -(-outputs // QUANT_GROUP), -(-width // QUANT_GROUP)
    if weight.values.is_meta:
        return Quantized(weight.values, torch.empty(rows, columns, device="meta"), BLOCK)
    padded = F.pad(dense(weight, torch.float32), (0, -width % QUANT_GROUP, 0, -outputs % QUANT_GROUP))
    blocks = padded.view(rows, QUANT_GROUP, columns, QUANT_GROUP)
    scales = compute_scales(blocks.abs().amax((1, 3)), fp8, pow2_scales=True)
    blocks /= scales[:, None, :, None]
    return Quantized(padded[:outputs, :width].to(fp8).contiguous(), scales, BLOCK)
