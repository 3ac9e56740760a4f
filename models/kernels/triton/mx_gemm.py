"""MXFP4 and MXFP8 weight-only GEMM. Weights are unpacked in the registers that the tensor cores read.

A thread is given the weights as 16-bit words, and unpacks the first value of each, then the second, and so on. Putting
those back in order would move them between threads. The inputs are put in that order instead: `unpacking_order`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from crossfeed.models.kernels.triton.dequantize import decode_fp4, load_tile, weight_shape
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, cdiv, has_hopper_smem
from crossfeed.models.quantization.formats import NVFP4_BLOCK
from crossfeed.models.quantization.quantized import Encoding, Quantized, Weight

_MX_BLOCK = tl.constexpr(32)  # values that share a scale
_SCALES_IN_WORD = tl.constexpr(4)
_REORDER_BLOCK = 1024
_PROGRAMS_PER_EXPERT = 16  # each takes every 16th row, so that unused rows cost nothing

# With its bits moved into a bfloat16, a value is 2 ** 126 (FP4) or 2 ** 120 (FP8) too small. One multiplication applies
# its scale and all but 2 ** 64 of that, which the accumulator makes up for. It is exact for scales within 2 ** ±53.
ACC_EXPONENT = tl.constexpr(64)

# Each takes two words and their two scales. A bfloat16's sign is 6 bits further from its exponent's end than a code's.
# `lop3` takes the signs from its first operand and the rest from its second, which spreads two codes at once.
FP4_TO_BFLOAT16 = tl.constexpr("""{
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


def mx_tile(typical_m: int, pack_factor: int) -> Tile:
    """The tile for MX weights and 16-bit inputs, as measured on an H200."""
    is_fp4 = pack_factor == 4
    if typical_m < 16:
        return Tile(16, 64, 256, warps=4, stages=3)
    if typical_m < 32:
        return Tile(32, 128, 256, warps=4, stages=3) if is_fp4 else Tile(32, 64, 128, warps=4, stages=3)
    if typical_m < 64 or not has_hopper_smem():
        return Tile(64, 128, 128, warps=4, stages=3)
    if not is_fp4:
        return Tile(128, 128, 128, warps=8, stages=4)
    return (
        Tile(128, 128, 128, warps=4, stages=3) if typical_m <= 128 else Tile(256, 128, 128, warps=8, stages=3)
    )


def mx_pack_factor(*weights: Weight) -> int:
    """How many values a main loop here or in `w4a16_gemm` unpacks from 16 bits, or 1 unless all are taken alike."""
    counts = set(map(_pack_factor, weights))
    return counts.pop() if len(counts) == 1 else 1


def _pack_factor(weight: Weight) -> int:
    if not isinstance(weight, Quantized) or weight_shape(weight)[1] % (
        _MX_BLOCK.value * _SCALES_IN_WORD.value
    ):
        return 1
    if weight.encoding is Encoding.INT4:
        return 1 if weight.block[1] % _MX_BLOCK.value else 4
    is_nvfp4 = weight.row_scales is not None and weight.block == NVFP4_BLOCK
    is_mx = weight.scales.dtype == torch.uint8 and weight.block == (1, 32)
    return 2 * weight.encoding.per_byte if is_nvfp4 or is_mx else 1


def to_unpacking_order(x: Tensor, pack_factor: int, counts: Tensor | None = None) -> Tensor:
    """Permutes contiguous `x`: [rows, in], or [experts, rows, in] where each expert's first `counts` rows matter."""
    if pack_factor == 1:
        return x
    output, (rows, width) = torch.empty_like(x), x.shape[-2:]
    grid = (rows, 1) if counts is None else (min(rows, _PROGRAMS_PER_EXPERT), len(counts))
    _mx_reorder_kernel[*grid, cdiv(width, _REORDER_BLOCK)](
        x, output, counts, rows, pack_factor, width, _REORDER_BLOCK
    )
    return output


@triton.jit
def unpacking_order(offs: tl.tensor, PACK: tl.constexpr) -> tl.tensor:
    """The channel that stands at each of these offsets. A tile's layout has eight words side by side."""
    if PACK > 1:
        offs = offs // (8 * PACK) * (8 * PACK) + offs % 8 * PACK + offs // 8 % PACK
    return offs


@pdl_kernel
@triton.jit(do_not_specialize=["rows"])
def _mx_reorder_kernel(
    x: tl.tensor,
    output: tl.tensor,
    counts: tl.tensor,  # or None
    rows: tl.tensor,
    PACK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    expert, offs = tl.program_id(1).to(tl.int64), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    for row in range(
        tl.program_id(0), rows if counts is None else tl.load(counts + expert), tl.num_programs(0)
    ):
        start = (expert * rows + row) * WIDTH
        inputs = tl.load(x + start + unpacking_order(offs, PACK), offs < WIDTH)
        tl.store(output + start + offs, inputs, offs < WIDTH)


@triton.jit
def mx_gemm_mainloop(
    a: tl.tensor,
    a_mask: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    b_rows: tl.tensor,
    PACK: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`dense_mainloop` with `a` in unpacking order. `b_rows`, [BLOCK_N], index through a stack and all exist."""
    SCALED: tl.constexpr = _MX_BLOCK * _SCALES_IN_WORD
    words = b.to(tl.pointer_type(tl.uint16)) + b_rows[:, None] * (K // PACK)
    # Triton loads nothing smaller than 32 bits ahead of its use.
    b_scales = b_scales.to(tl.pointer_type(tl.uint32)) + b_rows[:, None] * (K // SCALED)
    BY_BITS: tl.constexpr = a.dtype.element_ty == tl.bfloat16 and cuda_capability_geq(9)
    acc_t = tl.zeros((b_rows.shape[0], a.shape[0]), tl.float32)
    for k in range((K + BLOCK_K - 1) // BLOCK_K):
        a_tile = load_tile(a, a_mask, k * BLOCK_K, K, BLOCK_K)
        packed = load_tile(words, True, k * (BLOCK_K // PACK), K // PACK, BLOCK_K // PACK)
        exponents = load_tile(b_scales, True, k * (BLOCK_K // SCALED), K // SCALED, BLOCK_K // SCALED)
        if BY_BITS:
            unpacked = _unpack_by_bits(packed, exponents, PACK)
        else:
            unpacked = _unpack(packed, exponents, b.dtype.element_ty)
        acc_t = tl.dot(
            join_unpacked(unpacked).to(a_tile.dtype), tl.trans(a_tile), acc_t, input_precision="ieee"
        )
    return tl.trans(acc_t) * (2.0**ACC_EXPONENT if BY_BITS else 1.0)


@triton.jit
def _unpack_by_bits(words: tl.tensor, exponents: tl.tensor, PACK: tl.constexpr) -> tl.tuple:
    factors = _expand_scales(exponents, (126 if PACK == 4 else 120) - ACC_EXPONENT, words.shape[1])
    if PACK == 4:
        unpacked = tl.inline_asm_elementwise(
            FP4_TO_BFLOAT16, "=r,=r,=r,=r,r,r", [words, factors], [tl.bfloat16] * 4, is_pure=True, pack=2
        )
    else:
        unpacked = tl.inline_asm_elementwise(
            _FP8_TO_BFLOAT16, "=r,=r,r,r", [words, factors], [tl.bfloat16] * 2, is_pure=True, pack=2
        )
    return unpacked


@triton.jit
def _unpack(words: tl.tensor, exponents: tl.tensor, STORED: tl.constexpr) -> tl.tuple:
    """Dequantizes the first value of each word, then the second, and so on."""
    factors = (_expand_scales(exponents, 0, words.shape[1]).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    unpacked = ()
    for shift in tl.static_range(0, 16, 4 if tl.uint8 == STORED else 8):
        if tl.uint8 == STORED:
            w = decode_fp4(words >> shift)
        else:
            w = (words >> shift).to(tl.uint8).to(STORED, bitcast=True).to(tl.float32)
        unpacked += (w * factors,)  # type: ignore[assignment]
    return unpacked


@triton.jit
def _expand_scales(exponents: tl.tensor, RAISED_BY: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """Expands four E8M0 scales per int32 to [rows, WORDS]: each word's scale, as the bits of a bfloat16."""
    BLOCK_N: tl.constexpr = exponents.shape[0]
    BLOCKS: tl.constexpr = exponents.shape[1] * _SCALES_IN_WORD
    two_each = ((tl.join(exponents, exponents >> 8) & 0x00FF00FF) + RAISED_BY * 0x00010001) << 7
    each = tl.permute(tl.join(two_each.to(tl.uint16), (two_each >> 16).to(tl.uint16)), (0, 1, 3, 2))
    spread = tl.broadcast_to(tl.reshape(each, (BLOCK_N, BLOCKS, 1)), (BLOCK_N, BLOCKS, WORDS // BLOCKS))
    return tl.reshape(spread, (BLOCK_N, WORDS))


@triton.jit
def join_unpacked(unpacked: tl.tuple) -> tl.tensor:
    """Joins into [rows, values] in unpacking order. This only renames registers."""
    BLOCK_N: tl.constexpr = unpacked[0].shape[0]
    WORDS: tl.constexpr = unpacked[0].shape[1]
    if len(unpacked) == 4:
        joined = tl.join(tl.join(unpacked[0], unpacked[2]), tl.join(unpacked[1], unpacked[3]))
    else:
        joined = tl.join(unpacked[0], unpacked[1])
    by_eights = tl.reshape(joined, (BLOCK_N, WORDS // 8, 8, len(unpacked)))
    return tl.reshape(tl.permute(by_eights, (0, 1, 3, 2)), (BLOCK_N, WORDS * len(unpacked)))
