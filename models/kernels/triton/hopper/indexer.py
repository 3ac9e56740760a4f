"""Warp-specialized FP8 indexer logits, for prefill.

A producer copies blocks of index keys. Two consumers multiply each block by the heads of four tokens each, so that
one's wgmma runs while the other sums its heads.
"""

import functools

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.split_kv import split_bounds
from crossfeed.models.kernels.triton.hopper import is_hopper
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    WGMMA_M,
    alloc_vectors,
    arrive,
    arrive_after_copy,
    copy_rows,
    copy_vector,
    mbarriers,
    stage_of,
    wait,
)
from crossfeed.models.kernels.triton.paged_cache import PAGING_ARGS, as_values, paging_args, scale_pointers
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import NUM_SMS, cdiv

_HEADS, _WIDTH, _STAGES = gl.constexpr(64), gl.constexpr(128), gl.constexpr(8)
_CONSUMER_TOKENS, _BLOCK_Q = gl.constexpr(4), gl.constexpr(8)
_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_START_COST = 0.03  # of a program, relative to all of a typical token's keys


def is_supported(queries: Tensor) -> bool:
    is_fp8 = queries.dtype == torch.float8_e4m3fn and queries.is_contiguous()
    return is_fp8 and queries.shape[1:] == (_HEADS.value, _WIDTH.value) and queries.is_cuda and is_hopper()


def indexer_scores(
    queries: Tensor,
    weights: Tensor,
    cache: Tensor,
    batch: Batch,
    tokens: range,
    scores: Tensor,
    row_length: int,
    tokens_per_entry: int,
    dense_limit: int,
) -> None:
    """As the portable `indexer_scores`. Tokens with a context of up to `dense_limit` may be left out."""
    q_tiles = cdiv(len(tokens), _BLOCK_Q.value)
    _hopper_indexer_kernel[q_tiles, _num_splits(q_tiles)](
        queries,
        weights.contiguous(),
        cache,
        scores,
        *paging_args(batch),
        tokens.start,
        tokens.stop,
        row_length,
        PAGE_STRIDE=cache.stride(0),
        PAGE_SIZE=cache.shape[2],
        ENTRY_WIDTH=cache.shape[3],
        TOKENS_PER_ENTRY=tokens_per_entry,
        DENSE_LIMIT=dense_limit,
        num_warps=4,
    )


@functools.cache
def _num_splits(q_tiles: int) -> int:
    """The number of splits of the keys whose waves end soonest."""
    return min(range(1, NUM_SMS + 1), key=lambda n: cdiv(q_tiles * n, NUM_SMS) * (1 / n + _START_COST))


@pdl_kernel
@gluon.jit(do_not_specialize=[*PAGING_ARGS, "first_token", "end_token", "row_length"])
def _hopper_indexer_kernel(
    queries: gl.tensor,
    weights: gl.tensor,
    cache: gl.tensor,
    scores: gl.tensor,
    positions: gl.tensor,
    slots: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    first_token: gl.tensor,
    end_token: gl.tensor,
    row_length: gl.tensor,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    ENTRY_WIDTH: gl.constexpr,
    TOKENS_PER_ENTRY: gl.constexpr,
    DENSE_LIMIT: gl.constexpr,
) -> None:
    pdl_wait()
    base = first_token + gl.program_id(0) * _BLOCK_Q
    end = gl.minimum(base + _BLOCK_Q, end_token)
    tokens = base + gl.arange(0, _BLOCK_Q, gl.BlockedLayout([1], [32], [4], [0]))
    if gl.max(gl.load(positions + tokens, tokens < end, 0)) < DENSE_LIMIT:
        return

    TILE: gl.constexpr = gl.NVMMASharedLayout(128, 8)
    q = gl.allocate_shared_memory(gl.float8e4nv, [2, _CONSUMER_TOKENS * _HEADS, _WIDTH], TILE)
    keys = gl.allocate_shared_memory(gl.float8e4nv, [_STAGES, WGMMA_M, _WIDTH], TILE)
    # The keys, their scales, and each stage's full and empty mbarriers.
    pipe = keys, alloc_vectors(_STAGES, WGMMA_M), mbarriers(_STAGES, 128), mbarriers(_STAGES, 2)
    tl.debug_barrier()
    tile, paging = (positions, slots, base, end), (cache, page_table, table_stride)
    data = queries, weights, scores + (base - first_token) * row_length, row_length
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    gl.warp_specialize(
        [
            (_consumer, (pipe, q, tile, data, FIRST, TOKENS_PER_ENTRY)),
            (_consumer, (pipe, q, tile, data, SECOND, TOKENS_PER_ENTRY)),
            (_producer, (pipe, tile, paging, TOKENS_PER_ENTRY, PAGE_STRIDE, PAGE_SIZE, ENTRY_WIDTH)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _sequence_at(tile: gl.tuple, first: gl.tensor, TOKENS_PER_ENTRY: gl.constexpr) -> gl.tuple:
    """Where the sequence of the tile's token `first` ends, and the start and stop of this program's keys."""
    positions, slots, base, end = tile
    tokens = base + gl.arange(0, _BLOCK_Q, gl.BlockedLayout([1], [32], [4], [0]))
    is_other = (tokens > first) & (gl.load(slots + tokens, tokens < end, -1) != gl.load(slots + first))
    after = gl.min(gl.where(is_other, tokens, end))
    visible = (gl.load(positions + after - 1) + 1) // TOKENS_PER_ENTRY
    start, stop = split_bounds(visible, gl.program_id(1), gl.num_programs(1), WGMMA_M)
    return after, start, stop


@gluon.jit
def _producer(
    pipe: gl.tuple,
    tile: gl.tuple,
    paging: gl.tuple,
    TOKENS_PER_ENTRY: gl.constexpr,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    ENTRY_WIDTH: gl.constexpr,
) -> None:
    keys, key_scales, full, empty = pipe
    cache, page_table, table_stride = paging
    _, slots, first, end = tile
    offs_n, step = gl.arange(0, WGMMA_M, gl.SliceLayout(1, _COPY_LAYOUT)), 0
    while first < end:
        after, start, stop = _sequence_at(tile, first, TOKENS_PER_ENTRY)
        pages = page_table + gl.load(slots + first) * table_stride
        for n_start in range(start, stop, WGMMA_M):
            entries = gl.minimum(n_start + offs_n, stop - 1).to(
                gl.uint32
            )  # the last stands in for those past it
            page = gl.load(pages + entries // PAGE_SIZE).to(gl.int64)
            sources = cache + page * PAGE_STRIDE + entries % PAGE_SIZE * ENTRY_WIDTH
            wait(empty, step - _STAGES)
            copy_rows(stage_of(keys, step), as_values(sources), None)
            copy_vector(stage_of(key_scales, step), scale_pointers(sources, ENTRY_WIDTH), None)
            arrive_after_copy(full, step)
            step += 1
        first = after


@gluon.jit
def _consumer(
    pipe: gl.tuple,
    q_tiles: gl.tensor,
    tile: gl.tuple,
    data: gl.tuple,
    CONSUMER: gl.constexpr,
    TOKENS_PER_ENTRY: gl.constexpr,
) -> None:
    keys, key_scales, full, empty = pipe
    queries, weights, scores, row_length = data
    _, _, base, end = tile
    COLUMNS: gl.constexpr = _CONSUMER_TOKENS * _HEADS
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 32])
    q, first_row = q_tiles.index(CONSUMER), base * _HEADS + CONSUMER * COLUMNS
    q_rows = first_row + gl.arange(0, COLUMNS, gl.SliceLayout(1, _COPY_LAYOUT))
    copy_rows(q, queries + q_rows.to(gl.int64) * _WIDTH, q_rows < end * _HEADS)
    async_copy.commit_group()
    columns = first_row + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    head_weights = gl.load(weights + columns, columns < end * _HEADS, 0.0).to(gl.float32)[None, :]
    async_copy.wait_group(0)
    fence_async_shared()
    tl.debug_barrier()

    first, step = base, 0
    while first < end:
        after, start, stop = _sequence_at(tile, first, TOKENS_PER_ENTRY)
        for n_start in range(start, stop, WGMMA_M):
            wait(full, step)
            zeros = gl.zeros([WGMMA_M, COLUMNS], gl.float32, LAYOUT)
            pending = warpgroup_mma(
                stage_of(keys, step), q.permute((1, 0)), zeros, use_acc=False, is_async=True
            )
            scales = stage_of(key_scales, step).load(gl.SliceLayout(1, LAYOUT))
            logits = warpgroup_mma_wait(0, deps=[pending])
            arrive(empty, step)
            sums = _sum_over_heads(gl.maximum(logits, 0.0) * head_weights)
            sums *= gl.convert_layout(scales, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[
                :, None
            ]
            entries = n_start + gl.arange(0, WGMMA_M, gl.SliceLayout(1, sums.type.layout))[:, None]
            offs_t = gl.arange(0, _CONSUMER_TOKENS, gl.SliceLayout(0, sums.type.layout))[None, :]
            offs_t += CONSUMER * _CONSUMER_TOKENS
            mask = (entries < stop) & (base + offs_t >= first) & (base + offs_t < after)
            gl.store(scores + (offs_t * row_length + entries), sums, mask)
            step += 1
        first = after


@gluon.jit
def _sum_over_heads(weighted: gl.tensor) -> gl.tensor:
    """[keys, tokens * heads] -> [keys, tokens]

    A thread has two of every eight columns. It sums those, and then swaps its sums with its three neighbours, so
    that each finishes one token.
    """
    by_thread = gl.reshape(weighted, (WGMMA_M, _CONSUMER_TOKENS, _HEADS // 8, 4, 2))
    partial = gl.reshape(gl.permute(by_thread, (0, 1, 3, 2, 4)), (WGMMA_M, _CONSUMER_TOKENS, 4, _HEADS // 4))
    partial = gl.sum(partial, 3)
    return gl.sum(gl.convert_layout(partial, gl.permute(partial, (0, 2, 1)).type.layout), 2)
