"""NVFP4 and INT4 weight-only GEMM main loops. As in `mx_gemm`, whose unpacking order their inputs have, weights are
unpacked in the registers that the tensor cores read."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from crossfeed.models.kernels.triton.dequantize import decode_fp4, load_tile, repeat_columns
from crossfeed.models.kernels.triton.mx_gemm import ACC_EXPONENT, FP4_TO_BFLOAT16, join_unpacked

_PACK = tl.constexpr(4)  # values in a 16-bit word
_NVFP4_GROUP = tl.constexpr(16)

# Takes two words, their scales, and 128 + their zero points. Under the bits 0x4300, a code is the bfloat16 128 + code.
_INT4_TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 a, b, c, d;
shr.u32 b, $4, 4; shr.u32 c, $4, 8; shr.u32 d, $4, 12;
lop3.b32 a, $4, 0x000f000f, 0x43004300, 0xea; lop3.b32 b, b, 0x000f000f, 0x43004300, 0xea;
lop3.b32 c, c, 0x000f000f, 0x43004300, 0xea; lop3.b32 d, d, 0x000f000f, 0x43004300, 0xea;
sub.bf16x2 a, a, $6; sub.bf16x2 b, b, $6; sub.bf16x2 c, c, $6; sub.bf16x2 d, d, $6;
mul.bf16x2 a, a, $5; mul.bf16x2 b, b, $5; mul.bf16x2 c, c, $5; mul.bf16x2 d, d, $5;
mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c; mov.b32 $3, d;
}""")


@triton.jit
def nvfp4_gemm_mainloop(
    a: tl.tensor,
    a_mask: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    row_scales: tl.tensor,
    b_rows: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """As `mx_gemm_mainloop`. An FP4 value times an E4M3 scale is exact in 16 bits, and the row's scale comes last."""
    SCALED: tl.constexpr = 4 * _NVFP4_GROUP  # values whose scales fill 32 bits
    words = b.to(tl.pointer_type(tl.uint16)) + b_rows[:, None] * (K // _PACK)
    b_scales = b_scales.to(tl.pointer_type(tl.uint32)) + b_rows[:, None] * (K // SCALED)
    BY_BITS: tl.constexpr = a.dtype.element_ty == tl.bfloat16 and cuda_capability_geq(9)
    acc_t = tl.zeros((b_rows.shape[0], a.shape[0]), tl.float32)
    for k in range((K + BLOCK_K - 1) // BLOCK_K):
        a_tile = load_tile(a, a_mask, k * BLOCK_K, K, BLOCK_K)
        packed = load_tile(words, True, k * (BLOCK_K // _PACK), K // _PACK, BLOCK_K // _PACK)
        scales = _decode_e4m3(
            load_tile(b_scales, True, k * (BLOCK_K // SCALED), K // SCALED, BLOCK_K // SCALED)
        )
        if BY_BITS:
            factors = repeat_columns((scales * 2.0 ** (126 - ACC_EXPONENT)).to(tl.bfloat16), BLOCK_K // _PACK)
            unpacked = tl.inline_asm_elementwise(
                FP4_TO_BFLOAT16, "=r,=r,=r,=r,r,r", [packed, factors], [tl.bfloat16] * 4, is_pure=True, pack=2
            )
        else:
            factors, unpacked = repeat_columns(scales, BLOCK_K // _PACK), ()
            for shift in tl.static_range(0, 16, 4):
                unpacked += (decode_fp4(packed >> shift) * factors,)
        acc_t = tl.dot(
            join_unpacked(unpacked).to(a_tile.dtype), tl.trans(a_tile), acc_t, input_precision="ieee"
        )
    return tl.trans(acc_t) * (2.0**ACC_EXPONENT if BY_BITS else 1.0) * tl.load(row_scales + b_rows)[None, :]


@triton.jit
def _decode_e4m3(words: tl.tensor) -> tl.tensor:
    """[rows, words] of four E4M3 values each -> [rows, values], float32"""
    each = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.uint8)
    values = each.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    return tl.reshape(values, (words.shape[0], 4 * words.shape[1]))


@triton.jit
def int4_gemm_mainloop(
    a: tl.tensor,
    a_mask: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    zero_points: tl.tensor,  # or None
    b_rows: tl.tensor,
    GROUP_K: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """As `mx_gemm_mainloop`. GROUP_K is a multiple of 32."""
    words = b.to(tl.pointer_type(tl.uint16)) + b_rows[:, None] * (K // _PACK)
    first_groups = b_rows[:, None] * ((K + GROUP_K - 1) // GROUP_K)
    SPAN: tl.constexpr = min(BLOCK_K // 2, GROUP_K & -GROUP_K)  # as in `load_scales`
    spans = tl.arange(0, BLOCK_K // SPAN)[None, :] * SPAN
    BY_BITS: tl.constexpr = a.dtype.element_ty == tl.bfloat16 and cuda_capability_geq(9)
    acc_t = tl.zeros((b_rows.shape[0], a.shape[0]), tl.float32)
    for k in range((K + BLOCK_K - 1) // BLOCK_K):
        a_tile = load_tile(a, a_mask, k * BLOCK_K, K, BLOCK_K)
        packed = load_tile(words, True, k * (BLOCK_K // _PACK), K // _PACK, BLOCK_K // _PACK)
        groups = first_groups + tl.minimum(k * BLOCK_K + spans, K - 1) // GROUP_K
        scales = repeat_columns(_load_by_words(b_scales, groups).to(a_tile.dtype), BLOCK_K // _PACK)
        if zero_points is None:
            zeros = tl.full(packed.shape, 8, tl.uint16)
        else:
            zeros = repeat_columns(_load_by_words(zero_points, groups).to(tl.uint16), BLOCK_K // _PACK)
        if BY_BITS:
            unpacked = tl.inline_asm_elementwise(
                _INT4_TO_BFLOAT16,
                "=r,=r,=r,=r,r,r,r",
                [packed, scales, zeros | 0x4300],
                [tl.bfloat16] * 4,
                is_pure=True,
                pack=2,
            )
        else:
            unpacked = ()
            for shift in tl.static_range(0, 16, 4):
                unpacked += (((packed >> shift & 15).to(tl.float32) - zeros.to(tl.float32)) * scales,)
        acc_t = tl.dot(
            join_unpacked(unpacked).to(a_tile.dtype), tl.trans(a_tile), acc_t, input_precision="ieee"
        )
    return tl.trans(acc_t)


@triton.jit
def _load_by_words(start: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """`tl.load(start + offsets)` by way of each item's 32 bits, since Triton loads nothing smaller ahead of its use."""
    ITEM: tl.constexpr = start.dtype.element_ty
    if ITEM.primitive_bitwidth == 32:
        items = tl.load(start + offsets)
    else:
        IN_WORD: tl.constexpr = 32 // ITEM.primitive_bitwidth
        words = tl.load(start.to(tl.pointer_type(tl.uint32)) + offsets // IN_WORD)
        shifted = words >> (offsets.to(tl.uint32) % IN_WORD * ITEM.primitive_bitwidth)
        items = shifted.to(tl.uint16 if IN_WORD == 2 else tl.uint8).to(ITEM, bitcast=True)
    return items
