"""Attention for chunks. A program's rows are consecutive tokens times the heads that share a KV head."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.softmax import attend, no_keys_yet
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div


def attend_chunks(queries: Tensor, cache: Tensor, batch: Batch, scale: float, output: Tensor) -> None:
    _, heads, head_size = queries.shape
    _, kv_heads, page_size, _ = cache.shape
    group = heads // kv_heads
    tile = _tile(head_size, queries.itemsize)
    longest = max(chunk.length for chunk in batch.chunks)
    _attend_chunks[kv_heads, len(batch.chunks), ceil_div(longest * group, tile.rows)](
        queries,
        cache,
        output,
        batch.chunk_table,
        batch.page_table,
        batch.page_table.stride(0),
        scale,
        QUERY_STRIDE=queries.stride(0),
        PAGE_STRIDE=cache.stride(0),
        HEAD_STRIDE=cache.stride(1),
        PAGE_SIZE=page_size,
        HEADS=heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        ROWS=tile.rows,
        KEYS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@functools.cache
def _tile(head_size: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, head_size, warps=4, stages=2)
    return Tile(128, 64, head_size, warps=4 if head_size <= 64 else 8, stages=3)


@triton.jit(do_not_specialize=["chunk_table", "page_table", "table_stride"])
def _attend_chunks(
    queries: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    chunk_table: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head, span = tl.program_id(0), chunk_table + 4 * tl.program_id(1)
    offset, length, slot, position = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    # The last rows have the most keys, so they start first.
    first_row = (tl.cdiv(length * GROUP, ROWS) - 1 - tl.program_id(2)) * ROWS
    if first_row < 0:
        return

    rows = first_row + tl.arange(0, ROWS)[:, None]
    tokens = rows // GROUP
    in_batch = (offset + tokens).to(tl.int64)
    channels = (kv_head * GROUP + rows % GROUP) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
    own = tl.load(queries + in_batch * QUERY_STRIDE + channels, tokens < length, 0.0)

    head_cache, pages = cache + kv_head * HEAD_STRIDE, page_table + slot * table_stride
    diagonal = (position + first_row // GROUP) // KEYS * KEYS  # every row sees all keys before this
    stop = position + tl.minimum(tl.cdiv(first_row + ROWS, GROUP), length)
    sums = no_keys_yet(ROWS, HEAD_SIZE)
    sums = attend(sums, own, head_cache, pages, 0, diagonal, None, scale, PAGE_STRIDE, PAGE_SIZE, KEYS)
    _, total, weighted = attend(
        sums, own, head_cache, pages, diagonal, stop, position + tokens, scale, PAGE_STRIDE, PAGE_SIZE, KEYS
    )
    tl.store(output + in_batch * (HEADS * HEAD_SIZE) + channels, weighted / total[:, None], tokens < length)
