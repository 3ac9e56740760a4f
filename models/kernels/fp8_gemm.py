"""Which products round their inputs to FP8, to use a GPU's FP8 matrix units.

With few tokens, a product's time goes into reading its weights, and rounding would only lose precision.
"""

from dataclasses import replace
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.act_quant import QUANT_GROUP, from_fp8, scales_for, to_fp8
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.quantization.quantized import Quantized
from crossfeed.models.quantization.storage import QuantizationConfig

BLOCK = (QUANT_GROUP, QUANT_GROUP)
_FEW_TOKENS = 128
_FEW_TOKENS_PER_EXPERT = 16


def require_fp8_weights(stated: QuantizationConfig | None) -> None:
    if stated is None:
        raise SetupError("fp8_products needs a checkpoint with FP8 weights, and this one is not quantised")
    if stated.block != BLOCK and not stated.has_power_of_two_scales:
        raise SetupError(f"fp8_products needs MXFP8 or a weight_block_size of {BLOCK}, not {stated.block}")


def with_fp8_inputs(weight: Quantized, powers_of_two: bool) -> Quantized:
    """Takes [out, in] in FP8, as stored. Returns it as large products read it."""
    if powers_of_two and weight.block != BLOCK:
        weight = _in_square_blocks(weight)
    return replace(weight, input_scales="power of two" if powers_of_two else "float")


def rounds_for_linear(weight: object, tokens: int) -> TypeGuard[Quantized]:
    """Not if a shard's edge, or a join with another matrix, has cut the blocks."""
    may_round = isinstance(weight, Quantized) and weight.input_scales is not None and weight.block == BLOCK
    return may_round and tokens > _FEW_TOKENS


def rounds_for_experts(weights: object, expert_ids: Tensor) -> TypeGuard[Quantized]:
    """Like every other choice of kernel, this changes only past a power of two of tokens."""
    tokens, top_k = expert_ids.shape
    pairs = top_k << (tokens - 1).bit_length()
    return rounds_for_linear(weights, tokens) and pairs > _FEW_TOKENS_PER_EXPERT * len(weights)


def rounded(x: Tensor, weight: Quantized) -> Tensor:
    """For the plain kernels. [tokens, in], in float32: the numbers that stand for `x` in a product with `weight`."""
    return from_fp8(*to_fp8(x, weight.values.dtype, weight.input_scales == "power of two"), torch.float32)


def _in_square_blocks(weight: Quantized) -> Quantized:
    """For MXFP8. Scaling every row after every 32 inputs would take a Hopper GPU longer than the product itself.

    Between scales that are powers of two, a value changes only its exponent. It stays exact unless it is
    over 2 ** 13 times smaller than the largest of its new block.
    """
    fp8, (outputs, width) = weight.values.dtype, weight.values.shape
    rows, columns = -(-outputs // QUANT_GROUP), -(-width // QUANT_GROUP)
    if weight.values.is_meta:
        return Quantized(weight.values, torch.empty(rows, columns, device="meta"), BLOCK)
    padded = F.pad(dense(weight, torch.float32), (0, -width % QUANT_GROUP, 0, -outputs % QUANT_GROUP))
    blocks = padded.view(rows, QUANT_GROUP, columns, QUANT_GROUP)
    scales = scales_for(blocks.abs().amax((1, 3)), fp8, powers_of_two=True)
    blocks /= scales[:, None, :, None]
    return Quantized(padded[:outputs, :width].to(fp8).contiguous(), scales, BLOCK)
