"""Warp-specialized MLA decode: 64 heads of one token attend to a sliding window and to cached latents.

The keys are also the values. Three partitions work on different blocks of keys: a producer loads them, one warp
group computes QK and the softmax, and two compute PV. In batch-invariant mode, the 64 rows may be the heads of
several tokens of a prefill chunk.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.mla_decode import LatentCache
from crossfeed.models.kernels.paged_cache import is_packed, packed_width
from crossfeed.models.kernels.partial_attention import PartialAttention, empty_partial
from crossfeed.models.kernels.triton.attention.interleaved_split_kv import (
    QUERY_TILE_ARGS,
    find_query_tile,
    run_interleaved_splits,
    split_length,
)
from crossfeed.models.kernels.triton.attention.online_softmax import LOG2_E
from crossfeed.models.kernels.triton.attention.split_kv import (
    MAX_SPLIT_TOKENS,
    SplitLaunch,
    find_split,
    run_balanced_splits,
    split_bounds,
)
from crossfeed.models.kernels.triton.hopper import can_use_wgmma
from crossfeed.models.kernels.triton.hopper.mla_decode.bf16 import attend_bf16
from crossfeed.models.kernels.triton.hopper.mla_decode.fp8 import FP8_STAGES, attend_fp8
from crossfeed.models.kernels.triton.hopper.mla_decode.producer import BLOCK_N, V_HEAD_DIM, key_layout
from crossfeed.models.kernels.triton.hopper.shared_memory import WGMMA_M, alloc_vectors, copy_layout
from crossfeed.models.kernels.triton.paged_cache import PAGING_ARGS, paging_args
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import NUM_SMS, cdiv, next_power_of_2

_MIN_HEADS = 32  # for a 16-bit cache
_SMALL_BATCH = 128  # each warp assigns these tokens' splits by itself, without barriers
_KEYS_PER_MERGE = 384  # that a program gets through in the time that a merge adds
_SHORT_INTERLEAVE, _LONG_INTERLEAVE = (
    128,
    512,
)  # keys. With many heads, each split has a large output to merge


class WindowKV(NamedTuple):
    """The window's arguments of `sliding_window_attention`."""

    rows: Tensor
    ring: Tensor
    size: int
    sinks: Tensor


def is_supported(
    queries: Tensor, v_head_dim: int, latents: LatentCache | None, window: WindowKV | None = None
) -> bool:
    (_, heads, width), keys = queries.shape, [*(window[:2] if window else ())]
    if v_head_dim != V_HEAD_DIM.value or width - v_head_dim not in (0, 64) or queries.stride(1) % 16:
        return False
    if latents and is_packed(latents.cache):
        has_16_bit_rope = latents.cache.shape[3] == packed_width(width, rope_dim=width - v_head_dim)
        window_fits = not window or window.size <= FP8_STAGES.value * BLOCK_N.value
        return (
            queries.dtype == torch.bfloat16
            and has_16_bit_rope
            and window_fits
            and can_use_wgmma(queries, *keys)
        )
    fills_a_tile = heads >= _MIN_HEADS or (MODE.is_on and not window)  # with the tokens of a chunk
    return fills_a_tile and can_use_wgmma(queries, *keys, *(latents[:1] if latents else ()))


def mla_decode(
    queries: Tensor, latents: LatentCache | None, batch: Batch, scale: float, window: WindowKV | None = None
) -> PartialAttention:
    """Attends with split-KV. queries: [tokens, heads, 512 or 576], for the batch's first tokens."""
    tokens, heads, width = queries.shape
    cache, tokens_per_entry, selected = latents or (None, 1, None)
    rows, ring, size, sinks = window or (None, None, 0, None)
    if packed := cache is not None and is_packed(cache):
        cache = cache.view(queries.dtype)
    head_tiles, topk = cdiv(heads, WGMMA_M.value), 0 if selected is None else selected.shape[1]
    interleave, block_q, block_tokens = 0, 1, _SMALL_BATCH if tokens <= _SMALL_BATCH else MAX_SPLIT_TOKENS
    if MODE.is_on:
        interleave, block_tokens = _LONG_INTERLEAVE if heads > _MIN_HEADS else _SHORT_INTERLEAVE, 0
        if not (topk or window):  # a chunk's tokens then share their keys
            queries, block_q = queries.contiguous(), max(1, WGMMA_M.value // heads)
    result = empty_partial(queries, V_HEAD_DIM.value)

    def launch(split: SplitLaunch) -> None:
        _hopper_mla_decode_kernel[split.programs * head_tiles, split.splits](
            queries,
            cache,
            None if selected is None else selected.contiguous(),
            rows,
            ring,
            sinks,
            *result,
            *split.scratch,
            split.split_info,
            *paging_args(batch),
            split.end_token,
            split.split_budget,
            *queries.stride()[:2],
            0 if rows is None else rows.stride(0),
            scale,
            *split.query_tiles,
            PAGE_STRIDE=0 if cache is None else cache.stride(0),
            PAGE_SIZE=0 if cache is None else cache.shape[2],
            TOKENS_PER_ENTRY=tokens_per_entry,
            TOPK=topk,
            RING_STRIDE=0 if ring is None else ring.stride(0),
            RING_LEN=0 if ring is None else ring.shape[1],
            WINDOW=size,
            BLOCK_TOKENS=block_tokens,
            INTERLEAVE=interleave,
            BLOCK_Q=block_q,
            HEADS=heads,
            ENTRY_WIDTH=0 if cache is None else cache.shape[3],
            ROPE_DIM=width - V_HEAD_DIM.value,
            PACKED=packed,
            num_warps=8,
        )

    def max_keys(context: int) -> int:
        return 0 if cache is None else topk or context // tokens_per_entry

    if interleave:
        run_interleaved_splits(launch, result, batch, max_keys, interleave, block_q)
    else:
        run_balanced_splits(launch, result, _split_budget(tokens, head_tiles, size, latents), torch.float16)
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


@pdl_kernel
@gluon.jit(do_not_specialize=[*PAGING_ARGS, *QUERY_TILE_ARGS, "tokens", "split_budget"])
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
    split_info: gl.tensor,  # None with INTERLEAVE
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
    chunk_table: gl.tensor,  # these three are None without INTERLEAVE
    first_token: gl.tensor,
    tile_tokens: gl.tensor,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    TOKENS_PER_ENTRY: gl.constexpr,
    TOPK: gl.constexpr,
    RING_STRIDE: gl.constexpr,
    RING_LEN: gl.constexpr,
    WINDOW: gl.constexpr,
    BLOCK_TOKENS: gl.constexpr,  # at least `tokens`, with load-balanced split-KV
    INTERLEAVE: gl.constexpr,
    BLOCK_Q: gl.constexpr,
    HEADS: gl.constexpr,
    ENTRY_WIDTH: gl.constexpr,
    ROPE_DIM: gl.constexpr,
    PACKED: gl.constexpr,
) -> None:
    pdl_wait()
    KEYS: gl.constexpr = key_layout(
        WINDOW, RING_STRIDE, RING_LEN, PAGE_STRIDE, PAGE_SIZE, ENTRY_WIDTH, ROPE_DIM, PACKED, INTERLEAVE
    )
    HEAD_TILES: gl.constexpr = (HEADS + WGMMA_M - 1) // WGMMA_M
    FLAT: gl.constexpr = gl.BlockedLayout([2], [32], [8], [0])
    first_head, token = gl.program_id(0) % HEAD_TILES * WGMMA_M, gl.program_id(0) // HEAD_TILES
    BY_HEAD: gl.constexpr = gl.BlockedLayout([1], [32], [8], [0])
    split, num_splits, first_row, query_rows = 0, 1, 0, HEADS
    if INTERLEAVE:
        split, offs_q = gl.program_id(1), gl.arange(0, triton.next_power_of_2(BLOCK_Q), BY_HEAD)
        token, length = find_query_tile(token, offs_q, slots, chunk_table, first_token, tokens, tile_tokens)
        query_rows = length * HEADS
    elif split_budget > 0:
        offs_t = gl.arange(0, BLOCK_TOKENS, gl.BlockedLayout([4], [32], [8], [0]))
        counts = (gl.load(positions + offs_t, offs_t < tokens, -1) + 1) // TOKENS_PER_ENTRY
        if selected is not None:
            counts = gl.minimum(counts, TOPK)
        counts = gl.where(offs_t < tokens, KEYS.window_keys + counts, 0)
        token, split, num_splits, first_row = find_split(token, offs_t, counts, split_budget, MIN_LEN=BLOCK_N)
    if token >= tokens:
        return
    position, slot = gl.load(positions + token), gl.load(slots + token)
    if not INTERLEAVE:
        gl.store(split_info + 2 * token, first_row)
        gl.store(split_info + 2 * token + 1, num_splits)

    count = 0 if cache is None else (position + 1) // TOKENS_PER_ENTRY
    if selected is not None:
        selected += token.to(gl.int64) * TOPK
        offs_topk = gl.arange(0, triton.next_power_of_2(TOPK), FLAT)
        count = gl.max(gl.where(gl.load(selected + offs_topk, offs_topk < TOPK, -1) >= 0, offs_topk + 1, 0))
    if INTERLEAVE:
        offs_m = first_head + gl.arange(0, WGMMA_M, BY_HEAD)  # past HEADS come the tile's later tokens
        if BLOCK_Q > 1:
            row_positions = gl.load(positions + token + offs_m // HEADS, offs_m < query_rows, -1)
            row_counts = (row_positions + 1) // TOKENS_PER_ENTRY
            count = gl.max(row_counts)
        start = gl.where(split == 0, 0, KEYS.window_keys)  # the first split has the window
        stop = KEYS.window_keys + split_length(count, split, INTERLEAVE)
        split_row = split * (tokens - first_token) + token - first_token
        if start == stop:
            gl.store(partial_lse + split_row * HEADS + offs_m, -float("inf"), offs_m < query_rows)
            return
    else:
        start, stop = split_bounds(KEYS.window_keys + count, split, num_splits, BLOCK_N)

    first_query = queries + token.to(gl.int64) * token_stride + first_head.to(gl.int64) * query_stride
    q_args = first_query, query_stride, query_rows - first_head
    window_args = rows, row_stride, ring, slots, token, slot, position
    cache_args = cache, selected, page_table + slot * table_stride, split if INTERLEAVE else None
    stats, row_stops = alloc_vectors(2, WGMMA_M), None
    if BLOCK_Q > 1:
        row_stops = alloc_vectors(1, WGMMA_M).index(0)
        row_stops.store(split_length(row_counts, split, INTERLEAVE).to(gl.float32))
    if PACKED:
        acc = attend_fp8(q_args, start, stop, row_stops, window_args, cache_args, stats, scale * LOG2_E, KEYS)
    else:
        acc = attend_bf16(
            q_args, start, stop, row_stops, window_args, cache_args, stats, scale * LOG2_E, KEYS
        )

    m_i, l_i, alpha = stats.index(0).load(BY_HEAD), stats.index(1).load(BY_HEAD), 1.0
    heads = first_head + gl.arange(0, WGMMA_M, BY_HEAD)
    if sinks is not None:
        sink = gl.load(sinks + heads, (split == 0) & (heads < HEADS), -float("inf")) * LOG2_E
        m_new = gl.maximum(m_i, sink)
        alpha = gl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * alpha + gl.exp2(sink - m_new)
    factor = gl.convert_layout(gl.where(l_i == 0, 0.0, alpha / l_i), gl.SliceLayout(1, acc.type.layout))
    out = acc * factor[:, None]
    row_lse = (m_i + gl.log2(l_i)) / LOG2_E
    if INTERLEAVE:
        gl.store(partial_lse + split_row * HEADS + heads, row_lse, heads < query_rows)
        _store_output(out, partial_out, split_row, first_head, query_rows, HEADS)
    elif num_splits == 1:
        gl.store(lse + token * HEADS + heads, row_lse, heads < HEADS)
        _store_output(out, output, token, first_head, HEADS, HEADS)
    else:
        gl.store(partial_lse + (first_row + split) * HEADS + heads, row_lse, heads < HEADS)
        _store_output(out, partial_out, first_row + split, first_head, HEADS, HEADS)


@gluon.jit
def _store_output(
    out: gl.tensor,
    output: gl.tensor,
    row: gl.tensor,
    first_head: gl.tensor,
    query_rows: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    out = gl.convert_layout(out.to(output.dtype.element_ty), copy_layout(8))
    heads = first_head + gl.arange(0, WGMMA_M, gl.SliceLayout(1, out.type.layout))[:, None]
    offs_d = gl.arange(0, V_HEAD_DIM, gl.SliceLayout(0, out.type.layout))[None, :]
    gl.store(output + (row.to(gl.int64) * HEADS + heads) * V_HEAD_DIM + offs_d, out, heads < query_rows)
