"""The fused MoE's grouped GEMM for large M: 16-bit experts that have hundreds of tokens each.

With narrow experts, much of a tile's time goes into finding its tokens and waiting for its first loads. So a
program takes several N tiles, and loads the next while it stores the last.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.triton.activation import gated_activation
from crossfeed.models.kernels.triton.gemm import dense_mainloop
from crossfeed.models.kernels.triton.moe_align import load_token_tile
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, cdiv


def large_m_grouped_gemm(
    inputs: Tensor,
    weights: Tensor,
    sorted_token_ids: Tensor,
    expert_counts: Tensor,
    top_k: int,
    tile: Tile,
    max_n_tiles: int,
    activation: GatedActivation | None,
) -> Tensor:
    """Returns [tokens * top_k, out]. The w13 GEMM reads one row per token, and the w2 GEMM one per token id."""
    (experts, n, k), tokens = weights.shape, sorted_token_ids.shape[1]
    output = inputs.new_empty(tokens * top_k, n // 2 if activation else n)
    m_tiles, total_n_tiles = tokens * top_k // tile.block_m + experts, cdiv(n, tile.block_n)
    n_tiles = math.gcd(max_n_tiles, total_n_tiles)
    _fused_moe_large_m_kernel[(m_tiles * total_n_tiles // n_tiles,)](
        inputs,
        output,
        sorted_token_ids,
        expert_counts,
        tokens,
        weights.contiguous(),
        *(activation or SILU),
        GATED=activation is not None,
        K=k,
        N=n,
        TOP_K=top_k,
        EXPERTS=experts,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        N_TILES=n_tiles,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


@triton.jit
def _input_rows(token_ids: tl.tensor, tokens: tl.tensor, IDS_PER_ROW: tl.constexpr) -> tl.tensor:
    """The input rows, [rows, 1]. To save a mask, padding reads real rows: not all the same, or loads would queue."""
    return tl.where(
        token_ids >= 0, token_ids // IDS_PER_ROW, tl.arange(0, token_ids.shape[0])[:, None] % tokens
    )


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _fused_moe_large_m_kernel(
    a: tl.tensor,
    output: tl.tensor,
    sorted_token_ids: tl.tensor,
    expert_counts: tl.tensor,
    tokens: tl.tensor,
    b: tl.tensor,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    GATED: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    N_TILES: tl.constexpr,
) -> None:
    pdl_wait()
    N_PROGRAMS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N // N_TILES
    HALF: tl.constexpr = BLOCK_N // 2
    WIDTH: tl.constexpr = N // 2 if GATED else N
    expert, token_ids = load_token_tile(
        sorted_token_ids, expert_counts, tl.program_id(0) // N_PROGRAMS, tokens, EXPERTS, BLOCK_M
    )
    if expert == EXPERTS:
        return

    token_mask, token_ids = token_ids[:, None] >= 0, token_ids[:, None].to(tl.int64)
    a += _input_rows(token_ids, tokens, TOP_K if GATED else 1) * K
    output += token_ids * WIDTH
    b += expert.to(tl.int64) * (N * K)
    # A gated tile's left half is gate rows and its right half up rows, which one thread then holds together.
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    offs_n = offs_n % HALF + offs_n // HALF * (WIDTH if GATED else HALF)
    for n_tile in tl.range(0, N_TILES, flatten=N_TILES > 1):
        n_start = (tl.program_id(0) % N_PROGRAMS * N_TILES + n_tile) * (HALF if GATED else BLOCK_N)
        b_rows = n_start + offs_n if N % BLOCK_N == 0 else tl.minimum(n_start + offs_n, N - 1)
        acc = dense_mainloop(a, True, b + b_rows * K, True, K, BLOCK_K)
        left, right = tl.split(tl.permute(tl.reshape(acc, (BLOCK_M, 2, HALF)), (0, 2, 1)))
        if GATED:
            _store_tile(
                output, gated_activation(left, right, LIMIT, ALPHA, UP_OFFSET), token_mask, n_start, WIDTH
            )
        else:
            _store_tile(output, left, token_mask, n_start, WIDTH)
            _store_tile(output, right, token_mask, n_start + HALF, WIDTH)


@triton.jit
def _store_tile(
    rows: tl.tensor, tile: tl.tensor, row_mask: tl.tensor, n_start: tl.tensor, WIDTH: tl.constexpr
) -> None:
    offs_n = n_start + tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows + offs_n, tile, row_mask & (offs_n < WIDTH))
