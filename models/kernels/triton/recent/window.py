"""Attention over a sliding window. A program's rows are heads of one token."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.partial import Partial, empty_partial
from crossfeed.models.kernels.triton.attention.by_token import plan, with_dense_rows
from crossfeed.models.kernels.triton.attention.softmax import (
    LOG2_E,
    add_keys,
    hide,
    no_keys_yet,
    store_partial,
)
from crossfeed.models.kernels.triton.recent.ring import earlier_rows, tokens_before
from crossfeed.models.kernels.triton.tiles import ceil_div


def attend_to_window(
    queries: Tensor, rows: Tensor, ring: Tensor, batch: Batch, scale: float, window: int
) -> Partial:
    queries, rows, (tokens, heads, width) = with_dense_rows(queries), with_dense_rows(rows), queries.shape
    tile = plan(heads, width, queries.itemsize).tile
    if tile.rows == 64:  # a window is too short to gain from a deep pipeline
        tile = replace(tile, columns=64, stages=2)
    result = empty_partial(queries, width)
    _attend_to_window[tokens, ceil_div(heads, tile.rows)](
        queries,
        rows,
        ring,
        *result,
        batch.positions,
        batch.slots,
        *queries.stride()[:2],
        rows.stride(0),
        scale,
        RING_STRIDE=ring.stride(0),
        LENGTH=ring.shape[1],
        WINDOW=window,
        HEADS=heads,
        WIDTH=width,
        ROWS=tile.rows,
        KEYS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result


@triton.jit(do_not_specialize=["positions", "slots"])
def _attend_to_window(
    queries: tl.tensor,
    rows: tl.tensor,
    ring: tl.tensor,
    output: tl.tensor,
    log_mass: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    token_stride: tl.tensor,
    query_stride: tl.tensor,
    row_stride: tl.tensor,
    scale: tl.tensor,
    RING_STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    position, in_batch = tl.load(positions + token), tokens_before(slots, token, WINDOW)
    own_row, own_ring = rows + token * row_stride, ring + tl.load(slots + token).to(tl.int64) * RING_STRIDE
    channels = tl.arange(0, WIDTH)[None, :]
    own_heads = queries + token * token_stride + heads[:, None].to(tl.int64) * query_stride
    own = tl.load(own_heads + channels, heads[:, None] < HEADS, 0.0)

    count, sums = tl.minimum(position + 1, WINDOW), no_keys_yet(ROWS, WIDTH)
    for start in range(0, count, KEYS):
        back = start + tl.arange(0, KEYS)
        sources = earlier_rows(
            own_row, row_stride, own_ring, position, in_batch, back[:, None], LENGTH, WIDTH
        )
        keys = tl.load(sources + channels, back[:, None] < count, 0.0)
        scores = tl.dot(own, tl.trans(keys), input_precision="ieee")
        sums = add_keys(sums, hide(scores, back < count, start < count), keys, scale * LOG2_E)
    store_partial(sums, output, log_mass, token * HEADS + heads, heads < HEADS)
