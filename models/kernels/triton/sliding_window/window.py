"""Attention over a sliding window, which goes on from that over the past. A program's rows are heads of one token."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.mla_decode import LatentCache
from crossfeed.models.kernels.triton.attention.online_softmax import LOG2_E, add_keys, hide
from crossfeed.models.kernels.triton.attention.sparse_decode import plan, with_dense_rows
from crossfeed.models.kernels.triton.hopper import mla_decode as hopper
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.sliding_window.ring import earlier_rows, tokens_before
from crossfeed.models.kernels.triton.tiles import ceil_div


def sliding_window_attention(
    queries: Tensor,
    rows: Tensor,
    ring: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    sinks: Tensor,
    past: LatentCache | None,
) -> Tensor:
    queries, rows, (tokens, heads, width) = with_dense_rows(queries), with_dense_rows(rows), queries.shape
    if hopper.suits(queries, width, rows, ring, *(past[:1] if past else ())):
        return hopper.attend(queries, past, batch, scale, hopper.Window(rows, ring, window, sinks)).output

    tile = plan(heads, width, queries.itemsize).tile
    if tile.rows == 64:  # a window is too short to gain from a deep pipeline
        tile = replace(tile, columns=64, stages=2)
    output, log_mass = (
        past.attend(queries, batch, scale) if past else (queries.new_empty(queries.shape), None)
    )
    _attend_to_window[tokens, ceil_div(heads, tile.rows)](
        queries,
        rows,
        ring,
        sinks,
        output,
        log_mass,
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
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "slots"])
def _attend_to_window(
    queries: tl.tensor,
    rows: tl.tensor,
    ring: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    log_mass: tl.tensor,  # of the past, whose result is in `output`; or None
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
    pdl_wait()
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    position, in_batch = tl.load(positions + token), tokens_before(slots, token, WINDOW)
    own_row, own_ring = rows + token * row_stride, ring + tl.load(slots + token).to(tl.int64) * RING_STRIDE
    channels = tl.arange(0, WIDTH)[None, :]
    own_heads = queries + token * token_stride + heads[:, None].to(tl.int64) * query_stride
    own = tl.load(own_heads + channels, heads[:, None] < HEADS, 0.0)

    results = output + (token * HEADS + heads[:, None]) * WIDTH + channels
    peak = tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E
    total, weighted = tl.full((ROWS,), 1.0, tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    if log_mass is not None:
        sink, past = peak, tl.load(log_mass + token * HEADS + heads, heads < HEADS, 0.0) * LOG2_E
        peak = tl.maximum(sink, past)
        total = tl.exp2(sink - peak) + tl.exp2(past - peak)
        weighted = tl.load(results, heads[:, None] < HEADS, 0.0) * tl.exp2(past - peak)[:, None]

    count, sums = tl.minimum(position + 1, WINDOW), (peak, total, weighted)
    for start in range(0, count, KEYS):
        back = start + tl.arange(0, KEYS)
        sources = earlier_rows(
            own_row, row_stride, own_ring, position, in_batch, back[:, None], LENGTH, WIDTH
        )
        keys = tl.load(sources + channels, back[:, None] < count, 0.0)
        scores = tl.dot(own, tl.trans(keys), input_precision="ieee")
        sums = add_keys(sums, hide(scores, back < count, start < count), keys, scale * LOG2_E)
    _, total, weighted = sums
    tl.store(results, weighted * (1 / total)[:, None], heads[:, None] < HEADS)
