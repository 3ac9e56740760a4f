"""Prepares FP8 weights for W8A8 GEMMs, which quantize their activations to use a GPU's FP8 tensor cores."""

from dataclasses import replace
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, LinearInput, compute_scales, from_fp8, quantize
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.quantization.config import QuantizationConfig
from crossfeed.models.quantization.formats import PER_CHANNEL
from crossfeed.models.quantization.quantized import ActQuant, Encoding, Quantized

BLOCK = (QUANT_GROUP, QUANT_GROUP)


def why_not_w8a8(config: QuantizationConfig | None) -> str | None:
    """What keeps a checkpoint from running W8A8, if anything does."""
    if config is None:
        return "fp8_products needs a checkpoint with FP8 weights, and this one is not quantised"
    if config.has_w8a8_weights:
        return None
    blocks = [each.block for each in config.formats if each.encoding is Encoding.FP8]
    if not blocks:
        return "fp8_products needs a checkpoint with FP8 weights, and this one has none"
    found = "a scale per channel" if blocks[0] == PER_CHANNEL else blocks[0]
    return f"fp8_products needs MXFP8, a scale per tensor or a weight_block_size of {BLOCK}, not {found}"


def with_act_quant(weight: Quantized, quant: ActQuant) -> Quantized:
    """Prepares an FP8 weight, [out, in] as stored, for W8A8 GEMMs."""
    if quant.pow2_scales and weight.block != BLOCK:
        weight = _requantize_to_128x128(weight)
    scales = (
        weight.scales.view(torch.float8_e8m0fnu).float()
        if weight.scales.dtype == torch.uint8
        else weight.scales
    )
    return replace(weight, scales=scales, act_quant=quant)


def is_w8a8(weight: object) -> TypeGuard[Quantized]:
    """Whether to run W8A8. Never if TP sharding, or fusion with another matrix, has cut the scale blocks."""
    return isinstance(weight, Quantized) and weight.act_quant is not None and weight.block == BLOCK


def fake_quantize(x: LinearInput, quant: ActQuant) -> Tensor:
    """Quantizes and dequantizes `x`, [tokens, in], to float32: the reference for a W8A8 GEMM's activations."""
    x = quantize(x, quant) if isinstance(x, Tensor) else x
    return from_fp8(x.values[: len(x)], x.scales[: len(x)], torch.float32)


def _requantize_to_128x128(weight: Quantized) -> Quantized:
    """Requantizes MXFP8 to 128x128 blocks. On Hopper, applying 1x32 scales would take longer than the GEMM.

    Between scales that are powers of two, a value changes only its exponent. It stays exact unless it is
    over 2 ** 13 times smaller than the largest of its new block.
    """
    fp8, (outputs, width) = weight.values.dtype, weight.values.shape
    rows, columns = -(-outputs // QUANT_GROUP), -(-width // QUANT_GROUP)
    if weight.values.is_meta:
        return Quantized(weight.values, torch.empty(rows, columns, device="meta"), BLOCK, Encoding.FP8)
    padded = F.pad(dense(weight, torch.float32), (0, -width % QUANT_GROUP, 0, -outputs % QUANT_GROUP))
    blocks = padded.view(rows, QUANT_GROUP, columns, QUANT_GROUP)
    scales = compute_scales(blocks.abs().amax((1, 3)), fp8, pow2_scales=True)
    blocks /= scales[:, None, :, None]
    return Quantized(padded[:outputs, :width].to(fp8).contiguous(), scales, BLOCK, Encoding.FP8)
