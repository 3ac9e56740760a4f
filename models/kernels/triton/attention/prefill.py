"""GQA attention for chunked prefill. A program's rows are consecutive tokens times a GQA group's heads.

A short chunk after a long context would leave most of the GPU idle, so it takes split-KV.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.paged_cache import is_packed
from crossfeed.models.kernels.triton.attention.chunk_tiles import (
    CHUNK_ARGS,
    find_chunk_tile,
    load_span,
    max_chunk_tiles,
)
from crossfeed.models.kernels.triton.attention.decode import alloc_splits, merge_splits
from crossfeed.models.kernels.triton.attention.fp8_prefill import fp8_prefill_attention, tokens_per_segment
from crossfeed.models.kernels.triton.attention.online_softmax import attend_paged, init_softmax
from crossfeed.models.kernels.triton.attention.split_kv import split_bounds
from crossfeed.models.kernels.triton.hopper import can_use_wgmma
from crossfeed.models.kernels.triton.hopper import prefill as hopper
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import NUM_SMS, Tile, cdiv

_MAX_SPLITS = 32
_MIN_SPLIT_LEN = 512  # keys
# Up to this context, small heads mostly wait for a tile's prologue, which many small programs hide.
_SHORT_CONTEXT = 1536
_MIN_GQA_GROUP_64 = 8  # at head size 64 with a smaller GQA group, this kernel is as fast as Hopper's


def prefill_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float, output: Tensor) -> None:
    _, heads, head_size = queries.shape
    _, kv_heads, page_size, _ = cache.shape
    gqa_group = heads // kv_heads
    is_short = head_size <= 64 and max(map(batch.context, batch.chunks)) <= _SHORT_CONTEXT
    tile = _tile_config(head_size, queries.itemsize, is_short)
    tokens = len(queries) - batch.decodes
    if not is_short and hopper.is_supported(queries, head_size, head_size):
        min_tokens = NUM_SMS * tile.block_m // heads  # that fill the GPU
        if is_packed(cache) and tokens_per_segment(cache, head_size, batch) > min_tokens:
            return fp8_prefill_attention(queries, cache, batch, scale, output)
        is_faster = head_size > 64 or gqa_group >= _MIN_GQA_GROUP_64
        if is_faster and tokens > min_tokens and can_use_wgmma(queries, cache):
            return hopper.prefill_attention(queries, cache, batch, scale, output)

    m_tiles = sum(cdiv(chunk.length * gqa_group, tile.block_m) for chunk in batch.chunks)
    programs, max_prefix = kv_heads * m_tiles, max(chunk.position for chunk in batch.chunks)
    num_splits = max(1, min(_MAX_SPLITS, 2 * NUM_SMS // programs, max_prefix // _MIN_SPLIT_LEN))
    partial_out, partial_lse = alloc_splits(tokens if num_splits > 1 else 1, output, num_splits)
    _prefill_attention_kernel[kv_heads * num_splits, max_chunk_tiles(batch, gqa_group, tile.block_m)](
        queries,
        cache,
        output,
        partial_out,
        partial_lse,
        batch.chunk_table,
        len(batch.chunk_table),
        batch.page_table,
        batch.page_table.stride(0),
        batch.decodes,
        num_splits,
        scale,
        QUERY_STRIDE=queries.stride(0),
        PAGE_STRIDE=cache.stride(0),
        HEAD_STRIDE=cache.stride(1),
        PAGE_SIZE=page_size,
        HEADS=heads,
        GQA_GROUP=gqa_group,
        HEAD_SIZE=head_size,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if num_splits > 1:
        merge_splits(partial_out, partial_lse, output[batch.decodes :], _MAX_SPLITS)


@functools.cache
def _tile_config(head_size: int, itemsize: int, is_short: bool) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, head_size, warps=4, stages=2)
    return Tile(64 if is_short else 128, 64, head_size, warps=4 if head_size <= 64 else 8, stages=3)


@pdl_kernel
@triton.jit(do_not_specialize=[*CHUNK_ARGS, "page_table", "table_stride", "decodes", "num_splits"])
def _prefill_attention_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    chunk_table: tl.tensor,
    chunks: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    decodes: tl.tensor,
    num_splits: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    pdl_wait()
    kv_head, split = tl.program_id(0) // num_splits, tl.program_id(0) % num_splits
    chunk, m_start = find_chunk_tile(chunk_table, chunks, tl.program_id(1), GQA_GROUP, BLOCK_M)
    if m_start < 0:
        return
    offset, length, slot, position = load_span(chunk_table, chunk)

    rows = m_start + tl.arange(0, BLOCK_M)[:, None]
    tokens = rows // GQA_GROUP
    token_idx = (offset + tokens).to(tl.int64)
    offs_d = (kv_head * GQA_GROUP + rows % GQA_GROUP) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
    q = tl.load(queries + token_idx * QUERY_STRIDE + offs_d, tokens < length, 0.0)

    head_cache, pages = cache + kv_head * HEAD_STRIDE, page_table + slot * table_stride
    diagonal = (position + m_start // GQA_GROUP) // BLOCK_N * BLOCK_N  # every row sees all keys before this
    start, stop = split_bounds(diagonal, split, num_splits, BLOCK_N)
    state = init_softmax(BLOCK_M, HEAD_SIZE)
    state = attend_paged(
        state, q, head_cache, pages, start, stop, None, scale, PAGE_STRIDE, PAGE_SIZE, BLOCK_N
    )
    # The first split also takes the diagonal.
    stop = tl.where(
        split == 0, position + tl.minimum(tl.cdiv(m_start + BLOCK_M, GQA_GROUP), length), diagonal
    )
    m_i, l_i, acc = attend_paged(
        state, q, head_cache, pages, diagonal, stop, position + tokens, scale, PAGE_STRIDE, PAGE_SIZE, BLOCK_N
    )
    if num_splits == 1:
        tl.store(output + token_idx * (HEADS * HEAD_SIZE) + offs_d, acc / l_i[:, None], tokens < length)
    else:
        out_rows = (
            (offset - decodes + tokens) * HEADS + kv_head * GQA_GROUP + rows % GQA_GROUP
        ) * num_splits + split
        out = acc / tl.where(l_i == 0, 1.0, l_i)[:, None]
        tl.store(partial_out + out_rows * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :], out, tokens < length)
        tl.store(partial_lse + out_rows, (m_i + tl.log2(l_i))[:, None], tokens < length)
