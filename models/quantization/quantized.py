"""Weights that stay quantized in memory, in one layout whatever the format of their checkpoint."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError

_MINUS_ZERO = 0x80


class ActQuant(NamedTuple):
    """How a W8A8 GEMM's activations are quantized: dynamically, with a scale for each 128 channels of a token."""

    dtype: torch.dtype
    pow2_scales: bool


class Encoding(Enum):
    """What a weight's bits mean. Of two values in a byte, the even column's is in the low half."""

    FP8 = "fp8"  # E4M3
    INT8 = "int8"
    FP4 = "fp4"  # E2M1
    INT4 = "int4"  # unsigned, less a zero point, which is 8 unless the weight has its own

    @property
    def per_byte(self) -> int:
        return 2 if self in (Encoding.FP4, Encoding.INT4) else 1

    @property
    def dtype(self) -> torch.dtype:
        return (
            torch.float8_e4m3fn
            if self is Encoding.FP8
            else torch.int8
            if self is Encoding.INT8
            else torch.uint8
        )


@dataclass(frozen=True)
class Quantized:
    """weight = (value - its block's zero point) * its block's scale * its row's scale. Edge blocks may be partial."""

    values: Tensor  # [..., out, in / values per byte]
    scales: Tensor  # [..., row blocks, column blocks]: a float type, or uint8 for 2 ** (byte - 127)
    block: tuple[int, int]
    encoding: Encoding
    zero_points: Tensor | None = None  # uint8, shaped as `scales`
    row_scales: Tensor | None = (
        None  # [..., out, 1], float32: NVFP4's global scales, which differ in a fused matrix
    )
    act_quant: ActQuant | None = None  # set if its GEMMs may run on the FP8 tensor cores (W8A8, W4A8)
    moe_backend: str = "crossfeed"  # that runs it, if it is a stack of W8A8 experts

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, expert: int) -> "Quantized":
        return _combine([self], lambda tensors: tensors[0][expert])

    @property
    def is_cuda(self) -> bool:
        return self.values.is_cuda

    @property
    def shape(self) -> tuple[int, ...]:
        """[..., out, in]"""
        return *self.values.shape[:-1], self.values.shape[-1] * self.encoding.per_byte

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


Weight = Tensor | Quantized


def format_of(weight: Weight) -> tuple[object, ...]:
    """Weights of one format can be joined and stacked."""
    if isinstance(weight, Tensor):
        return ()
    has_parts = weight.zero_points is not None, weight.row_scales is not None
    return weight.encoding, weight.scales.dtype, weight.block[1], has_parts


def join_rows(weights: Sequence[Weight]) -> Weight:
    """Concatenates [..., out, in] matrices along `out`."""
    if len(weights) == 1:
        return weights[0]
    plain, parts = _by_kind(weights)
    if plain:
        return _concatenate(plain, dim=-2)
    # A partial block may not end up in the middle, so blocks are cut to a height that divides the parts.
    height = math.gcd(*(part.block[0] for part in parts), *(part.values.shape[-2] for part in parts[:-1]))
    return _combine(
        [_cut_blocks(part, height) for part in parts], lambda tensors: _concatenate(tensors, dim=-2)
    )


def stack(weights: Sequence[Weight]) -> Weight:
    """[experts, out, in]"""
    plain, parts = _by_kind(weights)
    return _stack(plain) if plain else _combine(parts, _stack)


def unpack_nibbles(pairs: Tensor) -> Tensor:
    """[..., width / 2] -> [..., width], uint8"""
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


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


def _combine(parts: Sequence[Quantized], combine: Callable[[list[Tensor]], Tensor]) -> Quantized:
    tensors: dict[str, Any] = {
        name: combine([getattr(part, name) for part in parts]) for name in parts[0].tensors
    }
    return replace(parts[0], **tensors)


def _cut_blocks(weight: Quantized, height: int) -> Quantized:
    """A weight with zero points has blocks of one row, which are never cut."""
    if height == weight.block[0]:
        return weight
    repeated = weight.scales.repeat_interleave(weight.block[0] // height, dim=-2)
    scales = repeated[..., : -(-weight.values.shape[-2] // height), :]
    return replace(weight, scales=scales, block=(height, weight.block[1]))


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
