"""Query-major block-sparse prefill. A program's rows are consecutive tokens times a GQA group's heads.

A program reads the union of its tokens' blocks once, and masks each block for the tokens that did not select it.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.chunk_tiles import (
    CHUNK_ARGS,
    find_chunk_tile,
    load_span,
    max_chunk_tiles,
)
from crossfeed.models.kernels.triton.attention.online_softmax import (
    LOG2_E,
    cast_q,
    init_softmax,
    update_softmax,
)
from crossfeed.models.kernels.triton.paged_cache import kv_width, load_kv
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, next_power_of_2

_MAX_BLOCK_Q = 8
_MASK_BITS = tl.constexpr(_MAX_BLOCK_Q)  # the low bits of a block in a union: one for each token


def q_major_attention(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    blocks: Tensor,
    block_size: int,
    output: Tensor,
) -> None:
    """Fills the prefill chunks' rows of `output`, as `block_sparse_attention` defines them."""
    (_, heads, head_size), (_, kv_heads, page_size, _) = queries.shape, cache.shape
    gqa_group, topk = heads // kv_heads, blocks.shape[2]
    tile = _tile_config(head_size, queries.itemsize)
    block_q = max(1, min(_MAX_BLOCK_Q, tile.block_m // next_power_of_2(gqa_group)))
    unions = blocks.new_empty(len(queries), kv_heads, topk)
    _block_sparse_q_major_kernel[max_chunk_tiles(batch, 1, block_q), kv_heads](
        queries,
        cache,
        blocks,
        unions,
        output,
        batch.chunk_table,
        len(batch.chunk_table),
        batch.page_table,
        batch.page_table.stride(0),
        *queries.stride()[:2],
        scale,
        PAGE_STRIDE=cache.stride(0),
        HEAD_STRIDE=cache.stride(1),
        PAGE_SIZE=page_size,
        KV_HEADS=kv_heads,
        GQA_GROUP=gqa_group,
        HEAD_SIZE=head_size,
        TOPK=topk,
        BLOCK_SIZE=block_size,
        BLOCK_Q=block_q,
        BLOCK_M=max(16, block_q * next_power_of_2(gqa_group)),
        BLOCK_N=max(16, min(tile.block_n, next_power_of_2(block_size))),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@functools.cache
def _tile_config(head_size: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, head_size, warps=4, stages=2)
    return Tile(64, 64, head_size, warps=4, stages=3)


@pdl_kernel
@triton.jit(do_not_specialize=[*CHUNK_ARGS, "page_table", "table_stride"])
def _block_sparse_q_major_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    unions: tl.tensor,  # scratch, as large as `blocks`
    output: tl.tensor,
    chunk_table: tl.tensor,
    chunks: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    token_stride: tl.tensor,
    query_stride: tl.tensor,
    scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    pdl_wait()
    kv_head = tl.program_id(1)
    chunk, first = find_chunk_tile(chunk_table, chunks, tl.program_id(0), 1, BLOCK_Q)
    if first < 0:
        return
    offset, length, slot, position = load_span(chunk_table, chunk)
    offset, position, length = offset + first, position + first, tl.minimum(length - first, BLOCK_Q)
    union = unions + (offset * KV_HEADS + kv_head * length) * TOPK
    topk_blocks = blocks + (offset * KV_HEADS + kv_head) * TOPK
    count = _union_blocks(topk_blocks, union, length, KV_HEADS * TOPK, TOPK, BLOCK_Q)

    tokens = tl.arange(0, BLOCK_M)[:, None] // (BLOCK_M // BLOCK_Q)
    group_head = tl.arange(0, BLOCK_M)[:, None] % (BLOCK_M // BLOCK_Q)
    row_mask = (tokens < length) & (group_head < GQA_GROUP)
    heads = (kv_head * GQA_GROUP + group_head).to(tl.int64)
    token_idx, offs_d = (offset + tokens).to(tl.int64), tl.arange(0, HEAD_SIZE)[None, :]
    q = cast_q(
        tl.load(queries + token_idx * token_stride + heads * query_stride + offs_d, row_mask, 0.0), cache
    )

    STEPS: tl.constexpr = (BLOCK_SIZE + BLOCK_N - 1) // BLOCK_N  # in a block
    head_cache, pages = cache + kv_head * HEAD_STRIDE, page_table + slot * table_stride
    offs_n, context = tl.arange(0, BLOCK_N), position + length
    # Pages are looked up one step ahead, and blocks two, so that loading keys waits for neither.
    block, next_block = tl.load(union, count > 0, 0), tl.load(union + 1 // STEPS, count > 1 // STEPS, 0)
    block_start, is_selected = (block >> _MASK_BITS) * BLOCK_SIZE, (block >> tokens) & 1
    next_pos = block_start + offs_n
    page = tl.load(pages + next_pos // PAGE_SIZE, next_pos < context, 0)
    state = init_softmax(BLOCK_M, HEAD_SIZE)
    for step in range(count * STEPS):
        start, stop = block_start + step % STEPS * BLOCK_N, tl.minimum(block_start + BLOCK_SIZE, context)
        last_visible = tl.where(is_selected != 0, tl.minimum(position + tokens, stop - 1) - start, -1)
        offsets = page.to(tl.int64) * PAGE_STRIDE + (start + offs_n) % PAGE_SIZE * kv_width(
            cache.dtype, HEAD_SIZE
        )
        block_start, is_selected = (next_block >> _MASK_BITS) * BLOCK_SIZE, (next_block >> tokens) & 1
        next_block = tl.load(union + (step + 2) // STEPS, step + 2 < count * STEPS, 0)
        next_pos = block_start + (step + 1) % STEPS * BLOCK_N + offs_n
        page = tl.load(pages + next_pos // PAGE_SIZE, next_pos < context, 0)

        # What lies past a sequence's end may be NaN, which even a weight of 0 would spread.
        keys, values = load_kv(
            head_cache + offsets[:, None], offs_n[:, None] < stop - start, q.dtype, HEAD_SIZE
        )
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        scores = tl.where(offs_n[None, :] <= last_visible, scores, -float("inf"))
        state = update_softmax(state, scores, values, scale * LOG2_E)
    _, l_i, acc = state
    out = acc * (1 / tl.where(l_i == 0, 1.0, l_i))[:, None]
    tl.store(output + (token_idx * KV_HEADS * GQA_GROUP + heads) * HEAD_SIZE + offs_d, out, row_mask)


@triton.jit
def _union_blocks(
    topk_blocks: tl.tensor,
    union: tl.tensor,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_Q: tl.constexpr,
) -> tl.tensor:
    """Writes each selected block once, with a bit mask of the tokens that selected it. Returns their number."""
    PADDED_TOPK: tl.constexpr = triton.next_power_of_2(TOPK)
    token = tl.arange(0, BLOCK_Q * PADDED_TOPK) // PADDED_TOPK
    k = tl.arange(0, BLOCK_Q * PADDED_TOPK) % PADDED_TOPK
    blocks = tl.load(topk_blocks + token * TOKEN_STRIDE + k, (token < tokens) & (k < TOPK), -1)
    token_masks = tl.sum(tl.where(blocks[:, None] == blocks[None, :], 1 << token[None, :], 0), 1)
    is_first = (blocks >= 0) & (token_masks & ((1 << token) - 1) == 0)
    tl.store(union + tl.cumsum(is_first.to(tl.int32)) - 1, (blocks << _MASK_BITS) | token_masks, is_first)
    tl.debug_barrier()
    return tl.sum(is_first.to(tl.int32))
