"""GEMM main loops, for 16-bit and for weight-only quantized (W8A16, W4A16) matrices."""

import triton
import triton.language as tl

from crossfeed.models.kernels.triton.dequantize import load_scales, load_tile, load_weights, row_ptrs
from crossfeed.models.kernels.triton.tiles import Tile, has_hopper_smem


def quantized_tile(block_m: int) -> Tile:
    """The tile for quantized weights and 16-bit inputs, as measured on an H200. `block_m` is a power of two."""
    if block_m <= 64:
        return Tile(max(16, block_m), 64, 128, warps=4, stages=3)
    if block_m == 128 or not has_hopper_smem():
        return Tile(128, 128, 64, warps=8, stages=3)
    return Tile(block_m, 128, 64, warps=8, stages=4)


@triton.jit
def gemm_mainloop(
    a: tl.tensor,
    a_mask: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,  # or None
    matrix: tl.tensor,
    offs_n: tl.tensor,
    n_mask: tl.tensor,
    k_start: tl.tensor,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    zero_points: tl.tensor,  # or None
    row_scales: tl.tensor,  # or None
    INT4: tl.constexpr,
) -> tl.tensor:
    """`dense_mainloop` with the rows `offs_n`, [BLOCK_N], of one [N, K] matrix in a stack of any format.

    Sums K_PER_SPLIT inputs from `k_start`. With split-K, both are multiples of BLOCK_K.
    """
    if b_scales is None:
        b_ptrs = b + matrix * (N * K) + k_start + offs_n[None, :] * K
        acc = dense_mainloop(a + k_start, a_mask, b_ptrs, n_mask[None, :], K_PER_SPLIT, BLOCK_K)
    else:
        rows, row_mask = offs_n[:, None], n_mask[:, None]
        b, b_scales = row_ptrs(b, b_scales, matrix, rows, GROUP_N, GROUP_K, N, K)
        if zero_points is not None:
            zero_points += (matrix * N + rows) * ((K + GROUP_K - 1) // GROUP_K)
        acc = _dequant_mainloop(
            a, a_mask, b, b_scales, row_mask, k_start, GROUP_K, K, K_PER_SPLIT, BLOCK_K, zero_points, INT4
        )
        if row_scales is not None:
            acc *= tl.load(row_scales + matrix * N + offs_n, n_mask, 0.0)[None, :]
    return acc


@triton.jit
def _dequant_mainloop(
    a: tl.tensor,
    a_mask: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    GROUP_K: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    zero_points: tl.tensor,  # or None
    INT4: tl.constexpr,
) -> tl.tensor:
    """Dequantizes and multiplies. The weights are the left operand, which wgmma can take straight from registers."""
    acc_t = tl.zeros((b.shape[0], a.shape[0]), tl.float32)
    block_scales = load_scales(b_scales, row_mask, k_start, GROUP_K, K, BLOCK_K)
    for k in range(0, K_PER_SPLIT, BLOCK_K):
        a_tile = load_tile(a, a_mask, k_start + k, K, BLOCK_K)
        block_zeros = None
        if zero_points is not None:
            block_zeros = load_scales(zero_points, row_mask, k_start + k, GROUP_K, K, BLOCK_K)
        b_tile = load_weights(b, block_scales, row_mask, k_start + k, K, BLOCK_K, block_zeros, INT4)
        acc_t = tl.dot(b_tile.to(a_tile.dtype), tl.trans(a_tile), acc_t, input_precision="ieee")
        # Scales are loaded a step ahead, which Triton does not do for single bytes.
        block_scales = load_scales(b_scales, row_mask, k_start + k + BLOCK_K, GROUP_K, K, BLOCK_K)
    return tl.trans(acc_t)


@triton.jit
def dense_mainloop(
    a: tl.tensor, a_mask: tl.tensor, b: tl.tensor, b_mask: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Multiplies rows of `a` by rows of `b`, into [BLOCK_M, BLOCK_N] float32.

    a: [BLOCK_M, 1] and b: [1, BLOCK_N] point to rows of K values. Masked rows count as zeros.
    """
    offs_k = tl.arange(0, BLOCK_K)
    a += offs_k[None, :]
    b += offs_k[:, None]
    acc = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    for k in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a_tile, b_tile = tl.load(a + k, a_mask, 0.0), tl.load(b + k, b_mask, 0.0)
        else:
            k_mask = k + offs_k < K
            a_tile = tl.load(a + k, a_mask & k_mask[None, :], 0.0)
            b_tile = tl.load(b + k, b_mask & k_mask[:, None], 0.0)
        acc = tl.dot(a_tile, b_tile, acc, input_precision="ieee")
    return acc
