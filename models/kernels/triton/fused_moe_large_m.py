"""The grouped product for 16-bit experts that have hundreds of pairs each.

With narrow experts, much of a tile's time goes into finding its pairs and waiting for its first loads. So a program
*spans* several tiles of columns, and loads for the next one while it stores the last.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.triton.activation import apply_gate
from crossfeed.models.kernels.triton.gemm import multiply_rows
from crossfeed.models.kernels.triton.moe_align import listed_pairs
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div


def multiply_for_busy_experts(
    inputs: Tensor,
    matrices: Tensor,
    lists: Tensor,
    counts: Tensor,
    top_k: int,
    tile: Tile,
    longest_span: int,
    gating: GatedActivation | None,
) -> Tensor:
    """[pairs, out]. The gated product reads one row per token, and the other one row per pair."""
    (experts, columns, width), tokens = matrices.shape, lists.shape[1]
    output = inputs.new_empty(tokens * top_k, columns // 2 if gating else columns)
    row_tiles, column_tiles = tokens * top_k // tile.rows + experts, ceil_div(columns, tile.columns)
    span = math.gcd(longest_span, column_tiles)
    _spanning_product[(row_tiles * column_tiles // span,)](
        inputs,
        output,
        lists,
        counts,
        tokens,
        matrices.contiguous(),
        *(gating or SILU),
        GATED=gating is not None,
        IN=width,
        OUT=columns,
        TOP_K=top_k,
        EXPERTS=experts,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        SPAN=span,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


@triton.jit
def rows_to_read(pairs: tl.tensor, tokens: tl.tensor, PAIRS_PER_ROW: tl.constexpr) -> tl.tensor:
    """[rows, 1]. To save a mask, missing pairs read other rows: not all the same one, or the loads would queue."""
    return tl.where(pairs >= 0, pairs // PAIRS_PER_ROW, tl.arange(0, pairs.shape[0])[:, None] % tokens)


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _spanning_product(
    inputs: tl.tensor,
    output: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    matrices: tl.tensor,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    GATED: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    pdl_wait()
    SPANS: tl.constexpr = (OUT + COLUMNS - 1) // COLUMNS // SPAN
    HALF: tl.constexpr = COLUMNS // 2
    WIDTH: tl.constexpr = OUT // 2 if GATED else OUT
    expert, pairs = listed_pairs(lists, counts, tl.program_id(0) // SPANS, tokens, EXPERTS, ROWS)
    if expert == EXPERTS:
        return

    has_pair, pairs = pairs[:, None] >= 0, pairs[:, None].to(tl.int64)
    inputs += rows_to_read(pairs, tokens, TOP_K if GATED else 1) * IN
    output += pairs * WIDTH
    matrices += expert.to(tl.int64) * (OUT * IN)
    # A gated tile's left half is gate rows and its right half up rows, which one thread then holds together.
    columns = tl.arange(0, COLUMNS)[None, :]
    columns = columns % HALF + columns // HALF * (WIDTH if GATED else HALF)
    for part in tl.range(0, SPAN, flatten=SPAN > 1):
        first = (tl.program_id(0) % SPANS * SPAN + part) * (HALF if GATED else COLUMNS)
        rows = first + columns if OUT % COLUMNS == 0 else tl.minimum(first + columns, OUT - 1)
        sums = multiply_rows(inputs, True, matrices + rows * IN, True, IN, DEPTH)
        left, right = tl.split(tl.permute(tl.reshape(sums, (ROWS, 2, HALF)), (0, 2, 1)))
        if GATED:
            _store(output, apply_gate(left, right, LIMIT, ALPHA, UP_OFFSET), has_pair, first, WIDTH)
        else:
            _store(output, left, has_pair, first, WIDTH)
            _store(output, right, has_pair, first + HALF, WIDTH)


@triton.jit
def _store(
    rows: tl.tensor, tile: tl.tensor, has_row: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> None:
    channels = first + tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows + channels, tile, has_row & (channels < WIDTH))
