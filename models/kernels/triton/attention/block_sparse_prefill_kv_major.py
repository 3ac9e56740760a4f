"""Block-sparse attention for chunks late in a long context, where neighbours choose few blocks in common.

A *visit* is a token's KV head reading one block. Visits are sorted by block, so that a program reads a block once for
many of them: a visit's queries and result are far smaller than the block. Each token's results are merged afterwards.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.decode import merge_means
from crossfeed.models.kernels.triton.attention.online_softmax import LOG2_E, for_cache
from crossfeed.models.kernels.triton.attention.split_kv import PROCESSORS
from crossfeed.models.kernels.triton.paged_cache import entry_offset
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div, has_hoppers_shared_memory, power_of_two

_MAX_RESULTS = 2**28  # values that wait to be merged
_LONGEST_RUN = 128  # one program's visits


def attend_by_block(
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
    keys = max(16, min(tile.columns, power_of_two(block_size)))
    pieces = ceil_div(block_size, keys)  # of a block, each with a result of its own
    parts = chosen * pieces
    at_once = min(len(queries) - batch.decodes, max(1, _MAX_RESULTS // (heads * parts * head_size)))
    room = queries.new_empty(at_once, heads, parts, head_size)

    for first in range(batch.decodes, len(queries), at_once):
        tokens = slice(first, first + at_once)
        names, visits = _name_blocks(blocks[tokens], batch.slots[tokens], batch, page_size, block_size).sort()
        run = max(1, min(_LONGEST_RUN, len(visits) // (2 * PROCESSORS)))
        means = room[: len(blocks[tokens])]
        log_totals = means.new_full(means.shape[:3], -torch.inf, dtype=torch.float32)
        _attend_by_block[ceil_div(len(visits), run), pieces](
            queries,
            cache,
            blocks,
            names,
            visits,
            means,
            log_totals,
            batch.positions,
            batch.slots,
            batch.page_table,
            batch.page_table.stride(0),
            first,
            len(visits),
            run,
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
            RUN=_LONGEST_RUN,
            ROWS=max(tile.rows, power_of_two(group)),
            KEYS=keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        merge_means(means, log_totals, output[tokens], power_of_two(parts))


def _name_blocks(blocks: Tensor, slots: Tensor, batch: Batch, page_size: int, block_size: int) -> Tensor:
    """[visits]: equal for those that read the same keys."""
    (sequences, pages), kv_heads = batch.page_table.shape, blocks.shape[1]
    each = 1 + ceil_div(pages * page_size, block_size)  # -1 is a block too
    dtype = torch.int32 if sequences * kv_heads * each < 2**31 else torch.int64  # half as long to sort
    by_head = torch.arange(0, kv_heads * each, each, dtype=dtype, device=blocks.device)
    return (by_head.add(slots[:, None], alpha=kv_heads * each)[:, :, None] + blocks).flatten()


@functools.cache
def _tile(head_size: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, head_size, warps=4, stages=1)
    return Tile(64, 128 if has_hoppers_shared_memory() else 64, head_size, warps=4, stages=2)


_COUNTS = ["table_stride", "first_token", "count", "run"]


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "slots", "page_table", *_COUNTS])
def _attend_by_block(
    queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    names: tl.tensor,  # sorted
    visits: tl.tensor,  # in the same order: places in `blocks`, counted from the first token's
    means: tl.tensor,
    log_totals: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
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
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    pdl_wait()
    PIECES: tl.constexpr = (BLOCK_SIZE + KEYS - 1) // KEYS
    EACH: tl.constexpr = triton.next_power_of_2(GROUP)  # a visit's rows
    start, piece = tl.program_id(0) * run, tl.program_id(1)
    end, in_run = tl.minimum(start + run, count), start + tl.arange(0, RUN)
    own_names = tl.load(names + in_run, in_run < end, -2)
    own_tokens = first_token + tl.load(visits + in_run, in_run < end, 0).to(tl.int32) // (KV_HEADS * CHOSEN)
    own_positions = tl.load(positions + own_tokens)
    rows, channels = tl.arange(0, ROWS), tl.arange(0, HEAD_SIZE)[None, :]
    while start < end:
        are_alike, leader = own_names == tl.load(names + start), tl.load(visits + start).to(tl.int32)
        stop = start + tl.sum(are_alike.to(tl.int32))
        block = tl.load(blocks + first_token * (KV_HEADS * CHOSEN) + leader)
        if block >= 0:
            kv_head = leader // CHOSEN % KV_HEADS
            pages = page_table + tl.load(slots + first_token + leader // (KV_HEADS * CHOSEN)) * table_stride
            # What lies past a sequence's end may be NaN, which even a weight of 0 would spread.
            last = tl.minimum(tl.max(tl.where(are_alike, own_positions, 0)), (block + 1) * BLOCK_SIZE - 1)
            places = block * BLOCK_SIZE + piece * KEYS + tl.arange(0, KEYS)
            offsets = entry_offset(pages, tl.minimum(places, last), PAGE_STRIDE, PAGE_SIZE, 2 * HEAD_SIZE)
            last_place, earliest = tl.max(places), tl.min(tl.where(are_alike, own_positions, last))
            is_seen_whole = last_place <= tl.minimum(earliest, last)
            entries = cache + kv_head * HEAD_STRIDE + offsets[:, None] + channels
            keys, values = tl.load(entries), tl.load(entries + HEAD_SIZE)
            for step in range(start, stop, ROWS // EACH):
                is_row = (step + rows // EACH < stop) & (rows % EACH < GROUP)
                visit = tl.load(visits + step + rows // EACH, is_row, 0).to(tl.int32)
                tokens, heads = visit // (KV_HEADS * CHOSEN), kv_head * GROUP + rows % EACH
                sources = (first_token + tokens).to(tl.int64) * token_stride
                sources += heads.to(tl.int64) * query_stride
                own = for_cache(tl.load(queries + sources[:, None] + channels, is_row[:, None], 0.0), cache)
                scores = tl.dot(own, tl.trans(keys.to(own.dtype)), input_precision="ieee")
                if not is_seen_whole:
                    last_visible = tl.minimum(tl.load(positions + first_token + tokens), last)
                    scores = tl.where(places[None, :] <= last_visible[:, None], scores, -float("inf"))
                peak = tl.maximum(tl.max(scores, 1) * (scale * LOG2_E), -1e38)
                weights = tl.exp2(scores * (scale * LOG2_E) - peak[:, None])
                total = tl.sum(weights, 1)
                weighted = tl.dot(weights.to(own.dtype), values.to(own.dtype), input_precision="ieee")

                results = ((tokens * (KV_HEADS * GROUP) + heads) * CHOSEN + visit % CHOSEN) * PIECES + piece
                is_row &= total != 0
                total = tl.where(is_row, total, 1.0)
                mean = weighted * (1 / total)[:, None]
                tl.store(means + results[:, None] * HEAD_SIZE + channels, mean, is_row[:, None])
                tl.store(log_totals + results, peak + tl.log2(total), is_row)
        start = stop
