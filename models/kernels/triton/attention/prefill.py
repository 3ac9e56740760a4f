"""Attention for chunks. A program's rows are consecutive tokens times the heads that share a KV head.

A short chunk after a long context would leave most of the GPU idle, so its context is cut into parts.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.decode import merge_means, room_for_means
from crossfeed.models.kernels.triton.attention.online_softmax import attend, no_keys_yet
from crossfeed.models.kernels.triton.attention.split_kv import PROCESSORS, part_bounds
from crossfeed.models.kernels.triton.hopper import prefill as hopper
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div

_MAX_PARTS = 32
_SHORTEST_PART = 512  # keys
# Up to this context, narrow heads mostly wait for a tile's start, which many small programs hide.
_SHORT_CONTEXT = 1536


def attend_chunks(queries: Tensor, cache: Tensor, batch: Batch, scale: float, output: Tensor) -> None:
    _, heads, head_size = queries.shape
    _, kv_heads, page_size, _ = cache.shape
    group = heads // kv_heads
    is_short = head_size <= 64 and max(map(batch.context, batch.chunks)) <= _SHORT_CONTEXT
    tile = _tile(head_size, queries.itemsize, is_short)
    tokens = len(queries) - batch.decodes
    fills_the_gpu = tokens * heads > PROCESSORS * tile.rows
    if fills_the_gpu and not is_short and hopper.suits(queries, cache, head_size, head_size):
        hopper.attend(queries, cache, batch, scale, output)
        return

    row_tiles = [ceil_div(chunk.length * group, tile.rows) for chunk in batch.chunks]
    programs, earlier = kv_heads * sum(row_tiles), max(chunk.position for chunk in batch.chunks)
    parts = max(1, min(_MAX_PARTS, 2 * PROCESSORS // programs, earlier // _SHORTEST_PART))
    means, log_totals = room_for_means(tokens if parts > 1 else 1, output, parts)
    _attend_chunks[kv_heads * parts, len(batch.chunks), max(row_tiles)](
        queries,
        cache,
        output,
        means,
        log_totals,
        batch.chunk_table,
        batch.page_table,
        batch.page_table.stride(0),
        batch.decodes,
        parts,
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
    if parts > 1:
        merge_means(means, log_totals, output[batch.decodes :], _MAX_PARTS)


@functools.cache
def _tile(head_size: int, itemsize: int, is_short: bool) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, head_size, warps=4, stages=2)
    return Tile(64 if is_short else 128, 64, head_size, warps=4 if head_size <= 64 else 8, stages=3)


@pdl_kernel
@triton.jit(do_not_specialize=["chunk_table", "page_table", "table_stride", "decodes", "parts"])
def _attend_chunks(
    queries: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    chunk_table: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    decodes: tl.tensor,
    parts: tl.tensor,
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
    pdl_wait()
    kv_head, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    span = chunk_table + 4 * tl.program_id(1)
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
    start, stop = part_bounds(diagonal, part, parts, KEYS)
    sums = no_keys_yet(ROWS, HEAD_SIZE)
    sums = attend(sums, own, head_cache, pages, start, stop, None, scale, PAGE_STRIDE, PAGE_SIZE, KEYS)
    # The first part also has the rest.
    stop = tl.where(part == 0, position + tl.minimum(tl.cdiv(first_row + ROWS, GROUP), length), diagonal)
    peak, total, weighted = attend(
        sums, own, head_cache, pages, diagonal, stop, position + tokens, scale, PAGE_STRIDE, PAGE_SIZE, KEYS
    )
    if parts == 1:
        tl.store(
            output + in_batch * (HEADS * HEAD_SIZE) + channels, weighted / total[:, None], tokens < length
        )
    else:
        results = ((offset - decodes + tokens) * HEADS + kv_head * GROUP + rows % GROUP) * parts + part
        mean = weighted / tl.where(total == 0, 1.0, total)[:, None]
        tl.store(means + results * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :], mean, tokens < length)
        tl.store(log_totals + results, (peak + tl.log2(total))[:, None], tokens < length)
