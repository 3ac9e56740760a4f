"""Weights that stay in memory as a checkpoint stores them: block FP8, MXFP8 and MXFP4."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError

_MINUS_ZERO = 0x80


class ActQuant(NamedTuple):
    """How a W8A8 GEMM's activations are quantized: dynamically, with a scale for each 128 channels of a token."""

    dtype: torch.dtype
    pow2_scales: bool


@dataclass(frozen=True)
class Quantized:
    """weight = value * the scale of its block. Blocks at the edges may be partial."""

    values: Tensor  # [..., out, in] FP8, or [..., out, in / 2] uint8 with two FP4 values each
    scales: Tensor  # [..., row blocks, column blocks]: float32, or uint8 for 2 ** (byte - 127)
    block: tuple[int, int]
    act_quant: ActQuant | None = None  # set if its GEMMs may run on the FP8 tensor cores (W8A8, W4A8)
    moe_backend: str = "crossfeed"  # that runs it, if it is a stack of W8A8 experts

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, expert: int) -> "Quantized":
        return replace(self, values=self.values[expert], scales=self.scales[expert])


Weight = Tensor | Quantized


def format_of(weight: Weight) -> tuple[object, ...]:
    """Weights of one format can be joined and stacked."""
    return () if isinstance(weight, Tensor) else (weight.values.dtype, weight.scales.dtype, weight.block[1])


def join_rows(weights: Sequence[Weight]) -> Weight:
    """Concatenates [..., out, in] matrices along `out`."""
    if len(weights) == 1:
        return weights[0]
    plain, parts = _by_kind(weights)
    if plain:
        return _concatenate(plain, dim=-2)
    # A partial block may not end up in the middle, so blocks are cut to a height that divides the parts.
    height = math.gcd(*(part.block[0] for part in parts), *(part.values.shape[-2] for part in parts[:-1]))
    scales = [_cut_blocks(part, height) for part in parts]
    values = _concatenate([part.values for part in parts], dim=-2)
    return replace(
        parts[0], values=values, scales=_concatenate(scales, dim=-2), block=(height, parts[0].block[1])
    )


def stack(weights: Sequence[Weight]) -> Weight:
    """[experts, out, in]"""
    plain, parts = _by_kind(weights)
    if plain:
        return _stack(plain)
    values, scales = _stack([part.values for part in parts]), _stack([part.scales for part in parts])
    return replace(parts[0], values=values, scales=scales)


def in_fp8_format(weight: Quantized, fp8: torch.dtype) -> Quantized:
    """Converts a weight, exactly, to the GPU's native FP8 format. May overwrite `weight`.

    In e4m3fnuz the same bits are worth half as much, and those of minus zero stand for NaN.
    """
    if weight.values.dtype != torch.float8_e4m3fn or fp8 != torch.float8_e4m3fnuz:
        return weight
    bits = weight.values.view(torch.uint8)
    doubled = weight.scales + 1 if weight.scales.dtype == torch.uint8 else weight.scales * 2
    return replace(weight, values=bits.masked_fill_(bits == _MINUS_ZERO, 0).view(fp8), scales=doubled)


def _by_kind(weights: Sequence[Weight]) -> tuple[list[Tensor], list[Quantized]]:
    if len({format_of(weight) for weight in weights}) > 1:
        raise SetupError("the experts of a layer are not all stored in the same number format")
    return [w for w in weights if isinstance(w, Tensor)], [w for w in weights if isinstance(w, Quantized)]


def _cut_blocks(weight: Quantized, height: int) -> Tensor:
    if height == weight.block[0]:
        return weight.scales
    repeated = weight.scales.repeat_interleave(weight.block[0] // height, dim=-2)
    return repeated[..., : -(-weight.values.shape[-2] // height), :]


# On the meta device, torch works out these two shapes in Python, slowly, and after seconds of imports.


def _concatenate(tensors: list[Tensor], dim: int) -> Tensor:
    if not tensors[0].is_meta:
        return torch.cat(tensors, dim)
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    return torch.empty(shape, dtype=tensors[0].dtype, device="meta")


def _stack(tensors: list[Tensor]) -> Tensor:
    if not tensors[0].is_meta:
        return torch.stack(tensors)
    return torch.empty(len(tensors), *tensors[0].shape, dtype=tensors[0].dtype, device="meta")
