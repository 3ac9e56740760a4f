"""NVFP4 and INT4 weight-only GEMM main loops. As in `mx_gemm`, whose unpacking order their inputs have, weights are
unpacked in the registers that the tensor cores read."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from crossfeed.models.kernels.triton.dequantize import decode_fp4, load_tile, repeat_columns
from crossfeed.models.kernels.triton.mx_gemm import ACC_EXPONENT, FP4_TO_BFLOAT16, join_unpacked

_PACK = tl.constexpr(4)  # values in a 16-bit word

# Takes two words, their scales, and 128 + their zero points. Under the bits 0x4300, a code is the bfloat16 128 + code.
INT4_TO_BFLOAT16 = tl.constexpr("""{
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
    GROUP_K: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """As `mx_gemm_mainloop`. An FP4 value times an E4M3 scale is exact in 16 bits, and the row's scale comes last."""
    words = b.to(tl.pointer_type(tl.uint16)) + b_rows[:, None] * (K // _PACK)
    BY_BITS: tl.constexpr = a.dtype.element_ty == tl.bfloat16 and cuda_capability_geq(9)
    acc_t = tl.zeros((b_rows.shape[0], a.shape[0]), tl.float32)
    for k in range((K + BLOCK_K - 1) // BLOCK_K):
        a_tile = load_tile(a, a_mask, k * BLOCK_K, K, BLOCK_K)
        packed = load_tile(words, True, k * (BLOCK_K // _PACK), K // _PACK, BLOCK_K // _PACK)
        scales = _load_groups(b_scales, b_rows, k, GROUP_K, K, BLOCK_K).to(tl.float32)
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
    BY_BITS: tl.constexpr = a.dtype.element_ty == tl.bfloat16 and cuda_capability_geq(9)
    acc_t = tl.zeros((b_rows.shape[0], a.shape[0]), tl.float32)
    for k in range((K + BLOCK_K - 1) // BLOCK_K):
        a_tile = load_tile(a, a_mask, k * BLOCK_K, K, BLOCK_K)
        packed = load_tile(words, True, k * (BLOCK_K // _PACK), K // _PACK, BLOCK_K // _PACK)
        scales = _load_groups(b_scales, b_rows, k, GROUP_K, K, BLOCK_K)
        scales = repeat_columns(scales.to(a_tile.dtype), BLOCK_K // _PACK)
        if zero_points is None:
            zeros = tl.full(packed.shape, 8, tl.uint16)
        else:
            zeros = _load_groups(zero_points, b_rows, k, GROUP_K, K, BLOCK_K)
            zeros = repeat_columns(zeros.to(tl.uint16), BLOCK_K // _PACK)
        if BY_BITS:
            unpacked = tl.inline_asm_elementwise(
                INT4_TO_BFLOAT16,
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
def _load_groups(
    start: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    GROUP_K: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads [rows, spans] scales or zero points for the `k`th BLOCK_K columns, where a span lies within one group.

    They are read as 32-bit words, since Triton loads nothing smaller ahead of its use.
    """
    ITEM: tl.constexpr = start.dtype.element_ty
    BITS: tl.constexpr = ITEM.primitive_bitwidth
    COVERED: tl.constexpr = 32 // BITS * GROUP_K  # columns, by one word
    words = start.to(tl.pointer_type(tl.uint32))
    if BITS < 32 and K % COVERED == 0 and BLOCK_K % COVERED == 0:
        words += rows[:, None] * (K // COVERED)
        items = load_tile(words, True, k * (BLOCK_K // COVERED), K // COVERED, BLOCK_K // COVERED)
        if BITS == 16:
            items = tl.join(items, items >> 16)
        else:
            items = tl.join(tl.join(items, items >> 16), tl.join(items >> 8, items >> 24))
        items = tl.reshape(items, (rows.shape[0], BLOCK_K // GROUP_K))
    else:
        SPAN: tl.constexpr = min(BLOCK_K // 2, GROUP_K & -GROUP_K)  # as in `load_scales`
        columns = tl.minimum(k * BLOCK_K + tl.arange(0, BLOCK_K // SPAN)[None, :] * SPAN, K - 1)
        offsets = rows[:, None] * ((K + GROUP_K - 1) // GROUP_K) + columns // GROUP_K
        items = tl.load(words + offsets // (32 // BITS)) >> (offsets.to(tl.uint32) % (32 // BITS) * BITS)
    return items.to(tl.uint32 if BITS == 32 else tl.uint16 if BITS == 16 else tl.uint8).to(ITEM, bitcast=True)
