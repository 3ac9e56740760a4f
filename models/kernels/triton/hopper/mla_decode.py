"""Warp-specialized MLA decode: 64 heads of one token attend to a sliding window and to cached latents.

The keys are also the values. Three partitions work on different blocks of keys: a producer loads them, one warp
group computes QK and the softmax, and two compute PV. Shared memory holds the queries and two stages of keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.mla_decode import LatentCache
from crossfeed.models.kernels.partial_attention import PartialAttention, empty_partial
from crossfeed.models.kernels.triton.attention.online_softmax import LOG2_E
from crossfeed.models.kernels.triton.attention.split_kv import (
    MAX_SPLIT_TOKENS,
    alloc_ragged_splits,
    find_split,
    merge_ragged_splits,
    split_bounds,
)
from crossfeed.models.kernels.triton.hopper import can_use_wgmma
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    WGMMA_M,
    alloc_tile_pairs,
    alloc_tiles,
    alloc_vectors,
    arrive,
    arrive_after_copy,
    copy_layout,
    copy_pair_rows,
    issue_qk,
    mbarriers,
    stage_of,
    wait,
    wgmma_layout,
)
from crossfeed.models.kernels.triton.paged_cache import PAGING_ARGS, paging_args
from crossfeed.models.kernels.triton.tiles import NUM_SMS, cdiv, next_power_of_2

_V_HEAD_DIM, _BLOCK_N, _STAGES = gl.constexpr(512), gl.constexpr(64), gl.constexpr(2)
_MIN_HEADS = 32
_KEYS_PER_MERGE = 384  # that a program gets through in the time that a merge adds


class WindowKV(NamedTuple):
    """The window's arguments of `sliding_window_attention`."""

    rows: Tensor
    ring: Tensor
    size: int
    sinks: Tensor


def is_supported(queries: Tensor, v_head_dim: int, *keys: Tensor) -> bool:
    _, heads, width = queries.shape
    is_wide = heads >= _MIN_HEADS and v_head_dim == _V_HEAD_DIM.value and width - v_head_dim in (0, 64)
    return is_wide and queries.stride(1) % 16 == 0 and can_use_wgmma(queries, *keys)


def mla_decode(
    queries: Tensor, latents: LatentCache | None, batch: Batch, scale: float, window: WindowKV | None = None
) -> PartialAttention:
    """Attends with split-KV. queries: [tokens, heads, 512 or 576], for the batch's first tokens."""
    tokens, heads, width = queries.shape
    cache, tokens_per_entry, selected = latents or (None, 1, None)
    rows, ring, size, sinks = window or (None, None, 0, None)
    head_tiles = cdiv(heads, WGMMA_M.value)
    split_budget = _split_budget(tokens, head_tiles, size, latents)
    result = empty_partial(queries, _V_HEAD_DIM.value)
    scratch, split_info = alloc_ragged_splits(result, split_budget)
    _hopper_mla_decode_kernel[((tokens + split_budget) * head_tiles,)](
        queries,
        cache,
        None if selected is None else selected.contiguous(),
        rows,
        ring,
        sinks,
        *result,
        *scratch,
        split_info,
        *paging_args(batch),
        tokens,
        split_budget,
        *queries.stride()[:2],
        0 if rows is None else rows.stride(0),
        scale,
        PAGE_STRIDE=0 if cache is None else cache.stride(0),
        PAGE_SIZE=0 if cache is None else cache.shape[2],
        TOKENS_PER_ENTRY=tokens_per_entry,
        TOPK=0 if selected is None else selected.shape[1],
        RING_STRIDE=0 if ring is None else ring.stride(0),
        RING_LEN=0 if ring is None else ring.shape[1],
        WINDOW=size,
        BLOCK_TOKENS=MAX_SPLIT_TOKENS,
        HEADS=heads,
        ENTRY_WIDTH=width,
        num_warps=8,
    )
    if split_budget:
        merge_ragged_splits(scratch, split_info, result, split_budget)
    return result


def _split_budget(tokens: int, head_tiles: int, window: int, latents: LatentCache | None) -> int:
    """The budget for `find_split`, or 0 if merging splits would take longer than they save."""
    if latents is None or tokens > MAX_SPLIT_TOKENS:
        return 0
    split_budget = max(1, NUM_SMS // head_tiles)
    if latents.selected is None:
        return split_budget
    keys, num_splits = window + latents.selected.shape[1], max(1, split_budget // next_power_of_2(tokens))
    return split_budget if keys - keys // num_splits >= _KEYS_PER_MERGE else 0


@gluon.jit(do_not_specialize=[*PAGING_ARGS, "tokens", "split_budget"])
def _hopper_mla_decode_kernel(
    queries: gl.tensor,
    cache: gl.tensor,  # these five may be None
    selected: gl.tensor,
    rows: gl.tensor,
    ring: gl.tensor,
    sinks: gl.tensor,
    output: gl.tensor,
    lse: gl.tensor,
    partial_out: gl.tensor,
    partial_lse: gl.tensor,
    split_info: gl.tensor,
    positions: gl.tensor,
    slots: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    tokens: gl.tensor,
    split_budget: gl.tensor,
    token_stride: gl.tensor,
    query_stride: gl.tensor,
    row_stride: gl.tensor,
    scale: gl.tensor,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    TOKENS_PER_ENTRY: gl.constexpr,
    TOPK: gl.constexpr,
    RING_STRIDE: gl.constexpr,
    RING_LEN: gl.constexpr,
    WINDOW: gl.constexpr,
    BLOCK_TOKENS: gl.constexpr,  # at least `tokens`, with split-KV
    HEADS: gl.constexpr,
    ENTRY_WIDTH: gl.constexpr,
) -> None:
    """A token's keys are numbered through its window, in whole blocks, and then through its cache entries."""
    WINDOW_KEYS: gl.constexpr = (WINDOW + _BLOCK_N - 1) // _BLOCK_N * _BLOCK_N
    HEAD_TILES: gl.constexpr = (HEADS + WGMMA_M - 1) // WGMMA_M
    FLAT: gl.constexpr = gl.BlockedLayout([2], [32], [8], [0])
    first_head, token = gl.program_id(0) % HEAD_TILES * WGMMA_M, gl.program_id(0) // HEAD_TILES
    split, num_splits, first_row = 0, 1, 0
    if split_budget > 0:
        offs_t = gl.arange(0, BLOCK_TOKENS, FLAT)
        counts = (gl.load(positions + offs_t, offs_t < tokens, -1) + 1) // TOKENS_PER_ENTRY
        if selected is not None:
            counts = gl.minimum(counts, TOPK)
        counts = gl.where(offs_t < tokens, WINDOW_KEYS + counts, 0)
        token, split, num_splits, first_row = find_split(token, offs_t, counts, split_budget, 2 * _BLOCK_N)
    if token >= tokens:
        return
    gl.store(split_info + 2 * token, first_row)
    gl.store(split_info + 2 * token + 1, num_splits)

    q = alloc_tile_pairs(queries, 1, WGMMA_M, _V_HEAD_DIM, ENTRY_WIDTH - _V_HEAD_DIM)
    keys = alloc_tile_pairs(queries, _STAGES, _BLOCK_N, _V_HEAD_DIM, ENTRY_WIDTH - _V_HEAD_DIM)
    # The keys, their mask as 0 or -inf, and each stage's full and empty mbarriers.
    kv_pipe = keys, alloc_vectors(_STAGES, _BLOCK_N), mbarriers(_STAGES, 128 + 1), mbarriers(_STAGES, 1)
    # One step's probabilities, the accumulator's rescale factor, and their full mbarrier.
    p_pipe = (
        alloc_tiles(queries, 1, WGMMA_M, _BLOCK_N).index(0),
        alloc_vectors(1, WGMMA_M).index(0),
        mbarriers(1, 1),
    )
    q_full, stats = mbarriers(1, 256), alloc_vectors(2, WGMMA_M)
    tl.debug_barrier()

    heads = first_head + gl.arange(0, WGMMA_M, gl.SliceLayout(1, copy_layout(8)))
    q_rows = queries + token.to(gl.int64) * token_stride + heads.to(gl.int64) * query_stride
    copy_pair_rows(q, 0, q_rows, heads < HEADS)
    arrive_after_copy(q_full, 0)

    position, slot = gl.load(positions + token), gl.load(slots + token)
    count = 0 if cache is None else (position + 1) // TOKENS_PER_ENTRY
    if selected is not None:
        selected += token.to(gl.int64) * TOPK
        offs_topk = gl.arange(0, triton.next_power_of_2(TOPK), FLAT)
        count = gl.max(gl.where(gl.load(selected + offs_topk, offs_topk < TOPK, -1) >= 0, offs_topk + 1, 0))
    start, stop = split_bounds(WINDOW_KEYS + count, split, num_splits, _BLOCK_N)
    steps = gl.cdiv(stop - start, _BLOCK_N)

    window_args = rows, row_stride, ring, slots, token, slot, position
    cache_args = cache, selected, page_table + slot * table_stride
    (acc,) = gl.warp_specialize(
        [
            (_pv_consumer, (kv_pipe, p_pipe, steps)),
            (_softmax_consumer, (kv_pipe, p_pipe, steps, q, q_full, stats, scale * LOG2_E)),
            (
                _producer,
                (
                    kv_pipe,
                    start,
                    stop,
                    window_args,
                    cache_args,
                    WINDOW,
                    RING_STRIDE,
                    RING_LEN,
                    PAGE_STRIDE,
                    PAGE_SIZE,
                    ENTRY_WIDTH,
                ),
            ),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[104, 56],
    )

    BY_ROW: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    m_i, l_i, alpha = stats.index(0).load(BY_ROW), stats.index(1).load(BY_ROW), 1.0
    heads = first_head + gl.arange(0, WGMMA_M, BY_ROW)
    if sinks is not None:
        sink = gl.load(sinks + heads, (split == 0) & (heads < HEADS), -float("inf")) * LOG2_E
        m_new = gl.maximum(m_i, sink)
        alpha = gl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * alpha + gl.exp2(sink - m_new)
    out = acc * gl.where(l_i == 0, 0.0, alpha / l_i)[:, None]
    row_lse = (m_i + gl.log2(l_i)) / LOG2_E
    if num_splits == 1:
        gl.store(lse + token * HEADS + heads, row_lse, heads < HEADS)
        out16 = gl.convert_layout(out.to(output.dtype.element_ty), copy_layout(8))
        _store_output(out16, output, token, first_head, HEADS)
    else:
        gl.store(partial_lse + (first_row + split) * HEADS + heads, row_lse, heads < HEADS)
        _store_output(out, partial_out, first_row + split, first_head, HEADS)


@gluon.jit
def _store_output(
    out: gl.tensor, output: gl.tensor, row: gl.tensor, first_head: gl.tensor, HEADS: gl.constexpr
) -> None:
    heads = first_head + gl.arange(0, WGMMA_M, gl.SliceLayout(1, out.type.layout))[:, None]
    offs_d = gl.arange(0, _V_HEAD_DIM, gl.SliceLayout(0, out.type.layout))[None, :]
    gl.store(output + (row.to(gl.int64) * HEADS + heads) * _V_HEAD_DIM + offs_d, out, heads < HEADS)


@gluon.jit
def _producer(
    kv_pipe: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    window_args: gl.tuple,
    cache_args: gl.tuple,
    WINDOW: gl.constexpr,
    RING_STRIDE: gl.constexpr,
    RING_LEN: gl.constexpr,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    ENTRY_WIDTH: gl.constexpr,
) -> None:
    WINDOW_KEYS: gl.constexpr = (WINDOW + _BLOCK_N - 1) // _BLOCK_N * _BLOCK_N
    rows, row_stride, ring, slots, token, slot, position = window_args
    cache, selected, pages = cache_args
    offs_n, step = gl.arange(0, _BLOCK_N, gl.SliceLayout(1, copy_layout(4))), 0
    if WINDOW:
        for first in range(start, gl.minimum(stop, WINDOW_KEYS), _BLOCK_N):
            back = first + offs_n
            is_in_batch = gl.load(slots + token - back, back <= token, -1) == slot
            in_ring = ring + slot.to(gl.int64) * RING_STRIDE + (position - back) % RING_LEN * ENTRY_WIDTH
            sources = gl.where(is_in_batch, rows + (token - back).to(gl.int64) * row_stride, in_ring)
            _load_stage(kv_pipe, step, gl.multiple_of(sources, 16), (back < WINDOW) & (back <= position))
            step += 1
    if cache is not None:
        start, stop = gl.maximum(start - WINDOW_KEYS, 0), stop - WINDOW_KEYS
        # Pages are looked up one step ahead, and entries two, so that copying waits for neither.
        entries = _entry_indices(selected, start + offs_n, stop)
        next_entries = _entry_indices(selected, start + _BLOCK_N + offs_n, stop)
        page = gl.load(pages + entries // PAGE_SIZE, entries >= 0, 0)
        for first in range(start, stop, _BLOCK_N):
            sources = (
                cache + page.to(gl.int64) * PAGE_STRIDE + gl.maximum(entries, 0) % PAGE_SIZE * ENTRY_WIDTH
            )
            kv_mask = entries >= 0
            entries = next_entries
            next_entries = _entry_indices(selected, first + 2 * _BLOCK_N + offs_n, stop)
            page = gl.load(pages + entries // PAGE_SIZE, entries >= 0, 0)
            _load_stage(kv_pipe, step, sources, kv_mask)
            step += 1


@gluon.jit
def _entry_indices(selected: gl.tensor, offs_n: gl.tensor, stop: gl.tensor) -> gl.tensor:
    """The keys' indices in their sequence, or -1."""
    if selected is None:  # noqa: SIM108 (this one is decided when compiling)
        entries = gl.where(offs_n < stop, offs_n, -1)
    else:
        entries = gl.load(selected + offs_n, offs_n < stop, -1)
    return entries


@gluon.jit
def _load_stage(kv_pipe: gl.tuple, step: gl.tensor, sources: gl.tensor, kv_mask: gl.tensor) -> None:
    keys, mask_bias, kv_full, kv_empty = kv_pipe
    wait(kv_empty, step - _STAGES)
    copy_pair_rows(keys, step, sources, kv_mask)
    arrive_after_copy(kv_full, step)
    stage_of(mask_bias, step).store(gl.where(kv_mask, 0.0, -float("inf")))
    arrive(kv_full, step)


@gluon.jit
def _softmax_consumer(
    kv_pipe: gl.tuple,
    p_pipe: gl.tuple,
    steps: gl.tensor,
    q: gl.tuple,
    q_full: gl.tensor,
    stats: gl.tensor,
    scale: gl.tensor,
) -> None:
    """Computes QK and the online softmax. Leaves each row's m_i and l_i in `stats`."""
    keys, mask_bias, kv_full, kv_empty = kv_pipe
    p_smem, alpha_smem, p_full = p_pipe
    LAYOUT: gl.constexpr = wgmma_layout(_BLOCK_N)
    m_i = gl.full([WGMMA_M], -1e38, gl.float32, gl.SliceLayout(1, LAYOUT))
    l_i = gl.zeros_like(m_i)
    wait(q_full, 0)
    for step in range(steps):
        wait(kv_full, step)
        pending, bias = issue_qk(q, 0, keys, step), stage_of(mask_bias, step).load(gl.SliceLayout(0, LAYOUT))
        scores = warpgroup_mma_wait(0, deps=[pending]) * scale + bias[None, :]
        m_new = gl.maximum(m_i, gl.max(scores, 1))
        p, alpha = gl.exp2(scores - m_new[:, None]), gl.exp2(m_i - m_new)
        wait(kv_empty, step - 1)
        p_smem.store(p.to(p_smem.dtype))
        alpha_smem.store(alpha)
        fence_async_shared()
        arrive(p_full, step)
        m_i, l_i = m_new, l_i * alpha + gl.sum(p, 1)
    stats.index(0).store(m_i)
    stats.index(1).store(l_i)


@gluon.jit
def _pv_consumer(kv_pipe: gl.tuple, p_pipe: gl.tuple, steps: gl.tensor) -> gl.tuple:
    keys, _, _, kv_empty = kv_pipe
    p, alpha, p_full = p_pipe
    LAYOUT: gl.constexpr = wgmma_layout(_V_HEAD_DIM, 8)
    acc = gl.zeros([WGMMA_M, _V_HEAD_DIM], gl.float32, LAYOUT)
    for step in range(steps):
        wait(p_full, step)
        acc *= alpha.load(gl.SliceLayout(1, LAYOUT))[:, None]
        acc = warpgroup_mma(p, stage_of(keys[0], step), acc)
        arrive(kv_empty, step)
    return (acc,)
