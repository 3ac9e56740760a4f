"""Block-sparse attention for chunks. A program's rows are consecutive tokens times the heads that share a KV head.

A program reads each block that any of its tokens chose, once, and hides it from the others.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.online_softmax import LOG2_E, add_keys, for_cache, no_keys_yet
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div, power_of_two

_MAX_TOKENS = 8
_CHOOSERS = tl.constexpr(_MAX_TOKENS)  # the low bits of a listed block: one for each token


def attend_by_tile(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    blocks: Tensor,
    block_size: int,
    output: Tensor,
) -> None:
    """As `block_sparse_attention`. Fills the chunks' rows of `output`."""
    (_, heads, head_size), (_, kv_heads, page_size, _) = queries.shape, cache.shape
    group, chosen = heads // kv_heads, blocks.shape[2]
    tile = _tile(head_size, queries.itemsize)
    tokens = max(1, min(_MAX_TOKENS, tile.rows // power_of_two(group)))
    lists = blocks.new_empty(len(queries), kv_heads, chosen)
    longest = max(chunk.length for chunk in batch.chunks)
    _attend_by_tile[ceil_div(longest, tokens), kv_heads, len(batch.chunks)](
        queries,
        cache,
        blocks,
        lists,
        output,
        batch.chunk_table,
        batch.page_table,
        batch.page_table.stride(0),
        *queries.stride()[:2],
        scale,
        PAGE_STRIDE=cache.stride(0),
        HEAD_STRIDE=cache.stride(1),
        PAGE_SIZE=page_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        CHOSEN=chosen,
        BLOCK_SIZE=block_size,
        TOKENS=tokens,
        ROWS=max(16, tokens * power_of_two(group)),
        KEYS=max(16, min(tile.columns, power_of_two(block_size))),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@functools.cache
def _tile(head_size: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, head_size, warps=4, stages=2)
    return Tile(64, 64, head_size, warps=4, stages=3)


@pdl_kernel
@triton.jit(do_not_specialize=["chunk_table", "page_table", "table_stride"])
def _attend_by_tile(
    queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    lists: tl.tensor,  # scratch, as large as `blocks`
    output: tl.tensor,
    chunk_table: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    token_stride: tl.tensor,
    query_stride: tl.tensor,
    scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    pdl_wait()
    kv_head, span = tl.program_id(1), chunk_table + 4 * tl.program_id(2)
    offset, length, slot, position = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    first = (tl.cdiv(length, TOKENS) - 1 - tl.program_id(0)) * TOKENS
    if first < 0:
        return
    offset, position, length = offset + first, position + first, tl.minimum(length - first, TOKENS)
    listed = lists + (offset * KV_HEADS + kv_head * length) * CHOSEN
    choices = blocks + (offset * KV_HEADS + kv_head) * CHOSEN
    count = _list_blocks(choices, listed, length, KV_HEADS * CHOSEN, CHOSEN, TOKENS)

    tokens, in_group = (
        tl.arange(0, ROWS)[:, None] // (ROWS // TOKENS),
        tl.arange(0, ROWS)[:, None] % (ROWS // TOKENS),
    )
    is_row, heads = (tokens < length) & (in_group < GROUP), (kv_head * GROUP + in_group).to(tl.int64)
    in_batch, channels = (offset + tokens).to(tl.int64), tl.arange(0, HEAD_SIZE)[None, :]
    own = for_cache(
        tl.load(queries + in_batch * token_stride + heads * query_stride + channels, is_row, 0.0), cache
    )

    STEPS: tl.constexpr = (BLOCK_SIZE + KEYS - 1) // KEYS  # in a block
    head_cache, pages = cache + kv_head * HEAD_STRIDE, page_table + slot * table_stride
    in_step, context = tl.arange(0, KEYS), position + length
    # Pages are looked up one step ahead, and blocks two, so that loading keys waits for neither.
    block, following = tl.load(listed, count > 0, 0), tl.load(listed + 1 // STEPS, count > 1 // STEPS, 0)
    block_start, is_chosen = (block >> _CHOOSERS) * BLOCK_SIZE, (block >> tokens) & 1
    ahead = block_start + in_step
    page = tl.load(pages + ahead // PAGE_SIZE, ahead < context, 0)
    sums = no_keys_yet(ROWS, HEAD_SIZE)
    for step in range(count * STEPS):
        start, stop = block_start + step % STEPS * KEYS, tl.minimum(block_start + BLOCK_SIZE, context)
        last_visible = tl.where(is_chosen != 0, tl.minimum(position + tokens, stop - 1) - start, -1)
        offsets = page.to(tl.int64) * PAGE_STRIDE + (start + in_step) % PAGE_SIZE * (2 * HEAD_SIZE)
        block_start, is_chosen = (following >> _CHOOSERS) * BLOCK_SIZE, (following >> tokens) & 1
        following = tl.load(listed + (step + 2) // STEPS, step + 2 < count * STEPS, 0)
        ahead = block_start + (step + 1) % STEPS * KEYS + in_step
        page = tl.load(pages + ahead // PAGE_SIZE, ahead < context, 0)

        # What lies past a sequence's end may be NaN, which even a weight of 0 would spread.
        entries, written = head_cache + offsets[:, None] + channels, in_step[:, None] < stop - start
        keys, values = tl.load(entries, written, 0.0), tl.load(entries + HEAD_SIZE, written, 0.0)
        scores = tl.dot(own, tl.trans(keys.to(own.dtype)), input_precision="ieee")
        scores = tl.where(in_step[None, :] <= last_visible, scores, -float("inf"))
        sums = add_keys(sums, scores, values.to(own.dtype), scale * LOG2_E)
    _, total, weighted = sums
    means = weighted * (1 / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(output + (in_batch * KV_HEADS * GROUP + heads) * HEAD_SIZE + channels, means, is_row)


@triton.jit
def _list_blocks(
    choices: tl.tensor,
    listed: tl.tensor,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """Lists each block among the tokens' choices once, with who chose it. Returns how many there are."""
    PLACES: tl.constexpr = triton.next_power_of_2(CHOSEN)
    token, place = tl.arange(0, TOKENS * PLACES) // PLACES, tl.arange(0, TOKENS * PLACES) % PLACES
    blocks = tl.load(choices + token * TOKEN_STRIDE + place, (token < tokens) & (place < CHOSEN), -1)
    choosers = tl.sum(tl.where(blocks[:, None] == blocks[None, :], 1 << token[None, :], 0), 1)
    is_first = (blocks >= 0) & (choosers & ((1 << token) - 1) == 0)
    tl.store(listed + tl.cumsum(is_first.to(tl.int32)) - 1, (blocks << _CHOOSERS) | choosers, is_first)
    tl.debug_barrier()
    return tl.sum(is_first.to(tl.int32))
