"""Products with MXFP4 and MXFP8 weights, which are unpacked in the registers that the matrix units read.

A thread is given the weights as 16-bit words, and unpacks the first value of each, then the second, and so on. Putting
those back in order would move them between threads. The inputs are put in that order instead: `unpacking_order`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from crossfeed.models.kernels.triton.dequantize import from_fp4, load_columns, shape_of
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div, has_hoppers_shared_memory
from crossfeed.models.quantization.quantized import Quantized, Weight

_BLOCK = tl.constexpr(32)  # values that share a scale
_SCALES_IN_WORD = tl.constexpr(4)
_REORDERED_AT_ONCE = 1024
_PROGRAMS_PER_EXPERT = 16  # each takes every 16th row, so that unused rows cost nothing

# With its bits moved into a bfloat16, a value is 2 ** 126 (FP4) or 2 ** 120 (FP8) too small. One multiplication applies
# its scale and makes up for all but 2 ** 64 of that, which is left to the sums. It is exact for scales within 2 ** ±53.
_LEFT_TO_SUMS = tl.constexpr(64)

# Each takes two words and their two scales. A bfloat16's sign is 6 bits further from its exponent's end than a code's.
# `lop3` takes the signs from its first operand and the rest from its second, which spreads two codes at once.
_FP4_TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 signs, low, high, a, b, c, d;
shl.b32 signs, $4, 8; shl.b32 low, $4, 2; lop3.b32 low, signs, low, 0x88008800, 0xe4;
shr.u32 high, $4, 6; lop3.b32 high, $4, high, 0x88008800, 0xe4;
shl.b32 a, low, 4;  and.b32 a, a, 0x81c081c0; and.b32 b, low, 0x81c081c0;
shl.b32 c, high, 4; and.b32 c, c, 0x81c081c0; and.b32 d, high, 0x81c081c0;
mul.bf16x2 a, a, $5; mul.bf16x2 b, b, $5; mul.bf16x2 c, c, $5; mul.bf16x2 d, d, $5;
mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c; mov.b32 $3, d;
}""")
_FP8_TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 a, b;
prmt.b32 a, $2, 0, 0xa280; shl.b32 a, a, 4; and.b32 a, a, 0x87f087f0;
prmt.b32 b, $2, 0, 0xb391; shl.b32 b, b, 4; and.b32 b, b, 0x87f087f0;
mul.bf16x2 a, a, $3; mul.bf16x2 b, b, $3;
mov.b32 $0, a; mov.b32 $1, b;
}""")


def microscaled_tile(usual_rows: int, in_word: int) -> Tile:
    """For 16-bit inputs. Measured on an H200."""
    is_fp4 = in_word == 4
    if usual_rows < 16:
        return Tile(16, 64, 256, warps=4, stages=3)
    if usual_rows < 32:
        return Tile(32, 128, 256, warps=4, stages=3) if is_fp4 else Tile(32, 64, 128, warps=4, stages=3)
    if usual_rows < 64 or not has_hoppers_shared_memory():
        return Tile(64, 128, 128, warps=4, stages=3)
    if not is_fp4:
        return Tile(128, 128, 128, warps=8, stages=4)
    return (
        Tile(128, 128, 128, warps=4, stages=3)
        if usual_rows <= 128
        else Tile(256, 128, 128, warps=8, stages=3)
    )


def values_in_word(*weights: Weight) -> int:
    """How many `multiply_microscaled` unpacks from 16 bits, or 1 unless it can take all these weights alike."""
    counts = set(map(_values_in_word, weights))
    return counts.pop() if len(counts) == 1 else 1


def _values_in_word(weight: Weight) -> int:
    if not isinstance(weight, Quantized) or weight.scales.dtype != torch.uint8 or weight.block != (1, 32):
        return 1
    if shape_of(weight)[1] % (_BLOCK.value * _SCALES_IN_WORD.value):
        return 1
    return 4 if weight.values.dtype == torch.uint8 else 2


def in_unpacking_order(x: Tensor, in_word: int, counts: Tensor | None = None) -> Tensor:
    """x: [rows, in], or [experts, rows, in] of which each expert's first `counts` rows are needed. Contiguous."""
    if in_word == 1:
        return x
    output, (rows, width) = torch.empty_like(x), x.shape[-2:]
    by_row = (rows, 1) if counts is None else (min(rows, _PROGRAMS_PER_EXPERT), len(counts))
    _reorder[*by_row, ceil_div(width, _REORDERED_AT_ONCE)](
        x, output, counts, rows, in_word, width, _REORDERED_AT_ONCE
    )
    return output


@triton.jit
def unpacking_order(places: tl.tensor, IN_WORD: tl.constexpr) -> tl.tensor:
    """The channel that stands at each of these places. A tile's layout has eight words side by side."""
    if IN_WORD > 1:
        places = places // (8 * IN_WORD) * (8 * IN_WORD) + places % 8 * IN_WORD + places // 8 % IN_WORD
    return places


@pdl_kernel
@triton.jit(do_not_specialize=["rows"])
def _reorder(
    x: tl.tensor,
    output: tl.tensor,
    counts: tl.tensor,  # or None
    rows: tl.tensor,
    IN_WORD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    expert, places = tl.program_id(1).to(tl.int64), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    for row in range(
        tl.program_id(0), rows if counts is None else tl.load(counts + expert), tl.num_programs(0)
    ):
        start = (expert * rows + row) * WIDTH
        inputs = tl.load(x + start + unpacking_order(places, IN_WORD), places < WIDTH)
        tl.store(output + start + places, inputs, places < WIDTH)


@triton.jit
def multiply_microscaled(
    inputs: tl.tensor,
    has_input: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    IN_WORD: tl.constexpr,
    IN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """As `multiply_rows`, with inputs in unpacking order. `rows`, [columns], count through a stack and all exist."""
    SCALED: tl.constexpr = _BLOCK * _SCALES_IN_WORD
    words = values.to(tl.pointer_type(tl.uint16)) + rows[:, None] * (IN // IN_WORD)
    # Triton loads nothing smaller than 32 bits ahead of its use.
    scales = scales.to(tl.pointer_type(tl.uint32)) + rows[:, None] * (IN // SCALED)
    BY_BITS: tl.constexpr = inputs.dtype.element_ty == tl.bfloat16 and cuda_capability_geq(9)
    flipped = tl.zeros((rows.shape[0], inputs.shape[0]), tl.float32)
    for step in range((IN + DEPTH - 1) // DEPTH):
        x = load_columns(inputs, has_input, step * DEPTH, IN, DEPTH)
        packed = load_columns(words, True, step * (DEPTH // IN_WORD), IN // IN_WORD, DEPTH // IN_WORD)
        exponents = load_columns(scales, True, step * (DEPTH // SCALED), IN // SCALED, DEPTH // SCALED)
        if BY_BITS:
            parts = _unpack_by_bits(packed, exponents, IN_WORD)
        else:
            parts = _unpack(packed, exponents, values.dtype.element_ty)
        flipped = tl.dot(_side_by_side(parts).to(x.dtype), tl.trans(x), flipped, input_precision="ieee")
    return tl.trans(flipped) * (2.0**_LEFT_TO_SUMS if BY_BITS else 1.0)


@triton.jit
def _unpack_by_bits(words: tl.tensor, exponents: tl.tensor, IN_WORD: tl.constexpr) -> tl.tuple:
    factors = _factors(exponents, (126 if IN_WORD == 4 else 120) - _LEFT_TO_SUMS, words.shape[1])
    if IN_WORD == 4:
        parts = tl.inline_asm_elementwise(
            _FP4_TO_BFLOAT16, "=r,=r,=r,=r,r,r", [words, factors], [tl.bfloat16] * 4, is_pure=True, pack=2
        )
    else:
        parts = tl.inline_asm_elementwise(
            _FP8_TO_BFLOAT16, "=r,=r,r,r", [words, factors], [tl.bfloat16] * 2, is_pure=True, pack=2
        )
    return parts


@triton.jit
def _unpack(words: tl.tensor, exponents: tl.tensor, STORED: tl.constexpr) -> tl.tuple:
    """The first value of each word, then the second, and so on."""
    factors = (_factors(exponents, 0, words.shape[1]).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    parts = ()
    for shift in tl.static_range(0, 16, 4 if tl.uint8 == STORED else 8):
        if tl.uint8 == STORED:
            numbers = from_fp4(words >> shift)
        else:
            numbers = (words >> shift).to(tl.uint8).to(STORED, bitcast=True).to(tl.float32)
        parts += (numbers * factors,)  # type: ignore[assignment]
    return parts


@triton.jit
def _factors(exponents: tl.tensor, RAISED_BY: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """From four scales in each number, to [rows, WORDS]: each word's scale, as the bits of a bfloat16."""
    ROWS: tl.constexpr = exponents.shape[0]
    BLOCKS: tl.constexpr = exponents.shape[1] * _SCALES_IN_WORD
    two_each = ((tl.join(exponents, exponents >> 8) & 0x00FF00FF) + RAISED_BY * 0x00010001) << 7
    each = tl.permute(tl.join(two_each.to(tl.uint16), (two_each >> 16).to(tl.uint16)), (0, 1, 3, 2))
    spread = tl.broadcast_to(tl.reshape(each, (ROWS, BLOCKS, 1)), (ROWS, BLOCKS, WORDS // BLOCKS))
    return tl.reshape(spread, (ROWS, WORDS))


@triton.jit
def _side_by_side(parts: tl.tuple) -> tl.tensor:
    """[rows, values] in unpacking order. This only renames registers."""
    ROWS: tl.constexpr = parts[0].shape[0]
    WORDS: tl.constexpr = parts[0].shape[1]
    if len(parts) == 4:
        joined = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    else:
        joined = tl.join(parts[0], parts[1])
    by_eights = tl.reshape(joined, (ROWS, WORDS // 8, 8, len(parts)))
    return tl.reshape(tl.permute(by_eights, (0, 1, 3, 2)), (ROWS, WORDS * len(parts)))
