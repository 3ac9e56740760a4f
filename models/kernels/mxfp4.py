"""Repacks MXFP4 experts for W4A8 GEMMs, which expand the weights to FP8 in registers.

Hopper's tensor cores take neither FP4 nor a scale for each 32 values. So a group's scale is split into its row's base
exponent, applied to the result, and an offset of at most 11, which E4M3 has the range to fold into each value.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP
from crossfeed.models.kernels.dequantize import FP4_MAGNITUDES
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.quantization.formats import MX_BLOCK
from crossfeed.models.quantization.quantized import ActQuant, Encoding, Quantized, Weight

MAX_OFFSET = 11
BLOCK_ROWS = 64  # of a packed block, whose columns are one quantization group of the activations
_SIZE_ALIGNMENT = 512  # of both sides of a matrix: the deepest pipeline stage
_MAGNITUDE_BITS = 0x77777777
_EXPERTS_AT_ONCE = 8  # bounds the working memory of packing

# A block's 16-bit pieces, as stored, are [warp, row half, lane row | group, column half, lane column]. A thread's
# piece of the wgmma operand is [group, row half, column half], and threads are [warp, lane row, lane column].
_STORED_PIECES = (4, 2, 8, -1, 4, 2, 4)
_TO_THREAD_ORDER = (0, 4, 1, 3, 7, 5, 2, 6)
# Where each nibble's sign goes: the first four to the top of a byte, and the rest four bits below.
_SIGN_BITS = {4 * nibble + 3: 8 * (nibble % 4) + (7 if nibble < 4 else 3) for nibble in range(8)}


@dataclass(frozen=True)
class PackedMxfp4:
    """A stack of MXFP4 matrices, in the order in which a warp group's threads read them."""

    words: Tensor  # [experts, row blocks, column blocks, 32 row pairs, 32], int32: eight values each
    offsets: Tensor  # [experts, row blocks, column blocks, 32 row pairs], int32: a nibble for each group
    base_exponents: Tensor  # [experts, out], E8M0 as uint8
    act_quant: ActQuant

    def __len__(self) -> int:
        return len(self.words)

    @property
    def shape(self) -> tuple[int, int, int]:
        """[experts, out, in]"""
        return len(self), self.words.shape[1] * BLOCK_ROWS, self.words.shape[2] * QUANT_GROUP

    def __getitem__(self, expert: int) -> Quantized:
        """Unpacks one matrix, for the reference implementation."""
        _, outputs, _ = self.shape
        words = _move_signs(self.words[expert], {target: source for source, target in _SIGN_BITS.items()})
        pieces = words.view(torch.int16).view(len(words), -1, 4, 8, 4, 4, 2, 2)
        values = pieces.permute(*map(_TO_THREAD_ORDER.index, range(8))).reshape(outputs, -1)
        nibbles = self.offsets[expert, ..., None] >> _nibble_shifts(words.device) & 15
        offsets = nibbles.view(len(words), -1, 4, 8, 4, 2).permute(0, 2, 5, 3, 1, 4).reshape(outputs, -1)
        scales = self.base_exponents[expert, :, None] + offsets.to(torch.uint8)
        return Quantized(values.view(torch.uint8), scales, MX_BLOCK, Encoding.FP4)


def pack_for_w4a8(w13: Weight, w2: Weight) -> tuple[PackedMxfp4, PackedMxfp4] | None:
    """Packs a layer's experts, if they are MXFP4 in a model with FP8 products and the device has the kernel."""
    stacks = [stack for stack in (w13, w2) if isinstance(stack, Quantized) and _is_packable(stack)]
    if len(stacks) < 2 or not has_w4a8_kernel(stacks[0].values):
        return None
    return pack_mxfp4(stacks[0]), pack_mxfp4(stacks[1])


@dispatch_by_device
def has_w4a8_kernel(values: Tensor) -> bool:
    return False


def _is_packable(stack: Quantized) -> bool:
    _, outputs, pairs = stack.values.shape
    is_mxfp4 = (stack.encoding, stack.scales.dtype, stack.block) == (Encoding.FP4, torch.uint8, MX_BLOCK)
    is_aligned = outputs % _SIZE_ALIGNMENT == 2 * pairs % _SIZE_ALIGNMENT == 0
    return is_mxfp4 and is_aligned and stack.act_quant is not None


def pack_mxfp4(stack: Quantized) -> PackedMxfp4:
    """Exact, except for a group whose scale is over 2 ** 11 times smaller than the largest of its row."""
    assert stack.act_quant
    experts, outputs, pairs = stack.values.shape
    blocks = experts, outputs // BLOCK_ROWS, 2 * pairs // QUANT_GROUP, BLOCK_ROWS // 2
    packed = PackedMxfp4(
        stack.values.new_empty(*blocks, 32, dtype=torch.int32),
        stack.values.new_empty(blocks, dtype=torch.int32),
        stack.scales.new_empty(experts, outputs),
        stack.act_quant,
    )
    for start in range(0, 0 if stack.values.is_meta else experts, _EXPERTS_AT_ONCE):
        some = slice(start, start + _EXPERTS_AT_ONCE)
        values, offsets, packed.base_exponents[some] = _split_scales(stack.values[some], stack.scales[some])
        pieces = values.view(torch.int16).view(len(values) * blocks[1], *_STORED_PIECES)
        words = pieces.permute(_TO_THREAD_ORDER).reshape(-1, *blocks[1:], 64).view(torch.int32)
        packed.words[some] = _move_signs(words, _SIGN_BITS)
        nibbles = (
            offsets.view(len(pieces), 4, 2, 8, -1, 4).permute(0, 4, 1, 3, 5, 2).reshape(-1, *blocks[1:], 8)
        )
        packed.offsets[some] = (nibbles << _nibble_shifts(words.device)).sum(-1, dtype=torch.int32)
    return packed


def _split_scales(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the values, each group's offset and each row's base. Groups below the base are rounded to it."""
    groups, exponents = values.view(*scales.shape, -1).clone(), scales.int()
    is_zero = ((groups.view(torch.int32) & _MAGNITUDE_BITS) == 0).all(
        -1
    )  # and then its scale may be anything
    base = (exponents.masked_fill(is_zero, 0).amax(-1, keepdim=True) - MAX_OFFSET).clamp(min=0)
    offsets = (exponents - base).masked_fill(is_zero, 0)
    too_small = torch.where(offsets < 0)
    pairs, factors = groups[too_small], torch.exp2(offsets[too_small].float())[:, None]
    groups[too_small] = _rescale(pairs & 15, factors) | _rescale(pairs >> 4, factors) << 4
    return groups, offsets.clamp(min=0), base[..., 0]


def _rescale(codes: Tensor, factors: Tensor) -> Tensor:
    """The FP4 codes nearest to `codes` times `factors`."""
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=codes.device)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    return torch.bucketize(magnitudes[(codes & 7).int()] * factors, midpoints).to(torch.uint8) | codes & 8


def _move_signs(words: Tensor, moves: dict[int, int]) -> Tensor:
    moved = words & _MAGNITUDE_BITS
    for source, target in moves.items():
        moved |= (words >> source & 1) << target
    return moved


def _nibble_shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=device)
