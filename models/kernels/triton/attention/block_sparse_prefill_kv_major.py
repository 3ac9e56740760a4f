"""KV-major block-sparse prefill, for chunks late in a long context, where neighbours select few blocks in common.

The (query, block) pairs of each KV head are sorted by block, so that a program reads a block once for many pairs:
a pair's queries and output are far smaller than the block. Each token's partial outputs are merged afterwards.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.decode import merge_splits
from crossfeed.models.kernels.triton.attention.online_softmax import LOG2_E, cast_q, qk_dtype
from crossfeed.models.kernels.triton.paged_cache import (
    PAGING_ARGS,
    entry_offset,
    kv_width,
    load_kv,
    paging_args,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import NUM_SMS, Tile, cdiv, has_hopper_smem, next_power_of_2

_MAX_SCRATCH = 2**28  # values that wait to be merged
_MAX_PAIRS_PER_PROGRAM = 128


def kv_major_attention(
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
    block_n = max(16, min(tile.block_n, next_power_of_2(block_size)))
    n_tiles = cdiv(block_size, block_n)  # of a block, each with its own partial output
    num_splits = topk * n_tiles
    max_tokens = min(len(queries) - batch.decodes, max(1, _MAX_SCRATCH // (heads * num_splits * head_size)))
    scratch = queries.new_empty(max_tokens, heads, num_splits, head_size)

    for first in range(batch.decodes, len(queries), max_tokens):
        tokens = slice(first, first + max_tokens)
        block_keys, pairs = _sort_keys(
            blocks[tokens], batch.slots[tokens], batch, page_size, block_size
        ).sort()
        per_program = max(1, min(_MAX_PAIRS_PER_PROGRAM, len(pairs) // (2 * NUM_SMS)))
        partial_out = scratch[: len(blocks[tokens])]
        partial_lse = partial_out.new_full(partial_out.shape[:3], -torch.inf, dtype=torch.float32)
        _block_sparse_kv_major_kernel[cdiv(len(pairs), per_program), n_tiles](
            queries,
            cache,
            blocks,
            block_keys,
            pairs,
            partial_out,
            partial_lse,
            *paging_args(batch),
            first,
            len(pairs),
            per_program,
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
            BLOCK_PAIRS=_MAX_PAIRS_PER_PROGRAM,
            BLOCK_M=max(tile.block_m, next_power_of_2(gqa_group)),
            BLOCK_N=block_n,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        merge_splits(partial_out, partial_lse, output[tokens], next_power_of_2(num_splits))


def _sort_keys(blocks: Tensor, slots: Tensor, batch: Batch, page_size: int, block_size: int) -> Tensor:
    """A sort key for each pair, [pairs]. Pairs that read the same KV block have equal keys."""
    (sequences, pages), kv_heads = batch.page_table.shape, blocks.shape[1]
    max_blocks = 1 + cdiv(pages * page_size, block_size)  # -1 is a block too
    dtype = torch.int32 if sequences * kv_heads * max_blocks < 2**31 else torch.int64  # half as long to sort
    by_head = torch.arange(0, kv_heads * max_blocks, max_blocks, dtype=dtype, device=blocks.device)
    return (by_head.add(slots[:, None], alpha=kv_heads * max_blocks)[:, :, None] + blocks).flatten()


@functools.cache
def _tile_config(head_size: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, head_size, warps=4, stages=1)
    return Tile(64, 128 if has_hopper_smem() else 64, head_size, warps=4, stages=2)


@pdl_kernel
@triton.jit(do_not_specialize=[*PAGING_ARGS, "first_token", "count", "per_program"])
def _block_sparse_kv_major_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    block_keys: tl.tensor,  # sorted
    pairs: tl.tensor,  # in the same order: indices into `blocks`, counted from the first token's
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    per_program: tl.tensor,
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
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    pdl_wait()
    N_TILES: tl.constexpr = (BLOCK_SIZE + BLOCK_N - 1) // BLOCK_N
    PAIR_ROWS: tl.constexpr = triton.next_power_of_2(GQA_GROUP)
    start, n_tile = tl.program_id(0) * per_program, tl.program_id(1)
    end, offs = tl.minimum(start + per_program, count), start + tl.arange(0, BLOCK_PAIRS)
    pair_keys = tl.load(block_keys + offs, offs < end, -2)
    pair_tokens = first_token + tl.load(pairs + offs, offs < end, 0).to(tl.int32) // (KV_HEADS * TOPK)
    pair_positions = tl.load(positions + pair_tokens)
    rows, offs_d = tl.arange(0, BLOCK_M), tl.arange(0, HEAD_SIZE)[None, :]
    while start < end:
        same_block, first_pair = pair_keys == tl.load(block_keys + start), tl.load(pairs + start).to(tl.int32)
        stop = start + tl.sum(same_block.to(tl.int32))
        block = tl.load(blocks + first_token * (KV_HEADS * TOPK) + first_pair)
        if block >= 0:
            kv_head = first_pair // TOPK % KV_HEADS
            pages = page_table + tl.load(slots + first_token + first_pair // (KV_HEADS * TOPK)) * table_stride
            # What lies past a sequence's end may be NaN, which even a weight of 0 would spread.
            last = tl.minimum(tl.max(tl.where(same_block, pair_positions, 0)), (block + 1) * BLOCK_SIZE - 1)
            offs_n = block * BLOCK_SIZE + n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
            offsets = entry_offset(
                pages, tl.minimum(offs_n, last), PAGE_STRIDE, PAGE_SIZE, kv_width(cache.dtype, HEAD_SIZE)
            )
            last_key, earliest = tl.max(offs_n), tl.min(tl.where(same_block, pair_positions, last))
            is_unmasked = last_key <= tl.minimum(earliest, last)
            entries = cache + kv_head * HEAD_STRIDE + offsets[:, None]
            keys, values = load_kv(entries, True, qk_dtype(queries.dtype.element_ty, cache.dtype), HEAD_SIZE)
            for step in range(start, stop, BLOCK_M // PAIR_ROWS):
                row_mask = (step + rows // PAIR_ROWS < stop) & (rows % PAIR_ROWS < GQA_GROUP)
                pair = tl.load(pairs + step + rows // PAIR_ROWS, row_mask, 0).to(tl.int32)
                tokens, heads = pair // (KV_HEADS * TOPK), kv_head * GQA_GROUP + rows % PAIR_ROWS
                q_offs = (first_token + tokens).to(tl.int64) * token_stride
                q_offs += heads.to(tl.int64) * query_stride
                q = cast_q(tl.load(queries + q_offs[:, None] + offs_d, row_mask[:, None], 0.0), cache)
                scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
                if not is_unmasked:
                    last_visible = tl.minimum(tl.load(positions + first_token + tokens), last)
                    scores = tl.where(offs_n[None, :] <= last_visible[:, None], scores, -float("inf"))
                m_i = tl.maximum(tl.max(scores, 1) * (scale * LOG2_E), -1e38)
                p = tl.exp2(scores * (scale * LOG2_E) - m_i[:, None])
                l_i = tl.sum(p, 1)
                acc = tl.dot(p.to(q.dtype), values, input_precision="ieee")

                out_rows = ((tokens * (KV_HEADS * GQA_GROUP) + heads) * TOPK + pair % TOPK) * N_TILES + n_tile
                row_mask &= l_i != 0
                l_i = tl.where(row_mask, l_i, 1.0)
                out = acc * (1 / l_i)[:, None]
                tl.store(partial_out + out_rows[:, None] * HEAD_SIZE + offs_d, out, row_mask[:, None])
                tl.store(partial_lse + out_rows, m_i + tl.log2(l_i), row_mask)
        start = stop
