"""DeepSeek V4's sliding-window attention, KV compressor and ring buffer write.

A sequence's tokens are consecutive in a batch, so two tokens with the same slot are as far apart there as
in their sequence. The scratch slot breaks that rule, but its results are never used.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.mla_decode import LatentCache
from crossfeed.models.kernels.sliding_window import Compression
from crossfeed.models.kernels.triton.attention.online_softmax import LOG2_E, mask_scores, update_softmax
from crossfeed.models.kernels.triton.attention.sparse_decode import contiguous_rows, decode_config
from crossfeed.models.kernels.triton.hopper import mla_decode as hopper
from crossfeed.models.kernels.triton.paged_cache import PAGING_ARGS, entry_offset, paging_args, store_values
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

_MAX_POOLED = 2**13  # values, by one program


def sliding_window_attention(
    queries: Tensor,
    rows: Tensor,
    ring: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    sinks: Tensor,
    latents: LatentCache | None,
) -> Tensor:
    queries, rows, (tokens, heads, width) = contiguous_rows(queries), contiguous_rows(rows), queries.shape
    window_kv = hopper.WindowKV(rows, ring, window, sinks)
    if hopper.is_supported(queries, width, latents, window_kv):
        return hopper.mla_decode(queries, latents, batch, scale, window_kv).output

    tile, _ = decode_config(heads, width, queries.itemsize)
    if tile.block_m == 64:  # a window is too short to gain from a deep pipeline
        tile = replace(tile, block_n=64, stages=2)
    output, lse = (
        latents.attend(queries, batch, scale) if latents else (queries.new_empty(queries.shape), None)
    )
    _sliding_window_kernel[tokens, cdiv(heads, tile.block_m)](
        queries,
        rows,
        ring,
        sinks,
        output,
        lse,
        batch.positions,
        batch.slots,
        *queries.stride()[:2],
        rows.stride(0),
        scale,
        RING_STRIDE=ring.stride(0),
        RING_LEN=ring.shape[1],
        WINDOW=window,
        HEADS=heads,
        WIDTH=width,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "slots"])
def _sliding_window_kernel(
    queries: tl.tensor,
    rows: tl.tensor,
    ring: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,  # of the compressed entries, whose output is in `output`; or None
    positions: tl.tensor,
    slots: tl.tensor,
    token_stride: tl.tensor,
    query_stride: tl.tensor,
    row_stride: tl.tensor,
    scale: tl.tensor,
    RING_STRIDE: tl.constexpr,
    RING_LEN: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Continues the compressed entries' softmax over the window. A program's rows are heads of one token."""
    pdl_wait()
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    position, in_batch = tl.load(positions + token), _tokens_before(slots, token, WINDOW)
    token_row, slot_ring = rows + token * row_stride, ring + tl.load(slots + token).to(tl.int64) * RING_STRIDE
    offs_d = tl.arange(0, WIDTH)[None, :]
    q_ptrs = queries + token * token_stride + heads[:, None].to(tl.int64) * query_stride
    q = tl.load(q_ptrs + offs_d, heads[:, None] < HEADS, 0.0)

    out_ptrs = output + (token * HEADS + heads[:, None]) * WIDTH + offs_d
    m_i = tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E
    l_i, acc = tl.full((BLOCK_M,), 1.0, tl.float32), tl.zeros((BLOCK_M, WIDTH), tl.float32)
    if lse is not None:
        sink, prev_lse = m_i, tl.load(lse + token * HEADS + heads, heads < HEADS, 0.0) * LOG2_E
        m_i = tl.maximum(sink, prev_lse)
        l_i = tl.exp2(sink - m_i) + tl.exp2(prev_lse - m_i)
        acc = tl.load(out_ptrs, heads[:, None] < HEADS, 0.0) * tl.exp2(prev_lse - m_i)[:, None]

    count, state = tl.minimum(position + 1, WINDOW), (m_i, l_i, acc)
    for start in range(0, count, BLOCK_N):
        back = start + tl.arange(0, BLOCK_N)
        sources = _earlier_rows(
            token_row, row_stride, slot_ring, position, in_batch, back[:, None], RING_LEN, WIDTH
        )
        keys = tl.load(sources + offs_d, back[:, None] < count, 0.0)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        state = update_softmax(state, mask_scores(scores, back < count, start < count), keys, scale * LOG2_E)
    _, l_i, acc = state
    tl.store(out_ptrs, acc * (1 / l_i)[:, None], heads[:, None] < HEADS)


def compress(rows: Tensor, ring: Tensor, cache: Tensor, batch: Batch, config: Compression) -> None:
    rows, width, groups = contiguous_rows(rows), len(config.weight), 2 if config.overlaps else 1
    group_rows = next_power_of_2(groups * config.ratio)
    block_d = min(next_power_of_2(width), max(1, _MAX_POOLED // group_rows))
    is_split = block_d < width
    _compress_kernel[len(rows), cdiv(width, block_d)](
        rows,
        ring,
        cache,
        rows.new_empty(len(rows), width, dtype=torch.float32) if is_split else None,
        rows.new_zeros(len(rows), dtype=torch.int32) if is_split else None,
        config.gate_bias.contiguous(),
        config.weight,
        config.rotary.frequencies,
        *paging_args(batch),
        rows.stride(0),
        config.eps,
        config.rotary.magnitude,
        RING_STRIDE=ring.stride(0),
        RING_LEN=ring.shape[1],
        PAGE_STRIDE=cache.stride(0),
        PAGE_SIZE=cache.shape[2],
        ENTRY_WIDTH=cache.shape[3],
        RATIO=config.ratio,
        GROUPS=groups,
        WIDTH=width,
        PAIRS=len(config.rotary.frequencies),
        INTERLEAVED=config.rotary.adjacent,
        BLOCK_M=group_rows,
        BLOCK_D=block_d,
        num_warps=8 if is_split else 4,
    )


@pdl_kernel
@triton.jit(do_not_specialize=PAGING_ARGS)
def _compress_kernel(
    rows: tl.tensor,
    ring: tl.tensor,
    cache: tl.tensor,
    pooled: tl.tensor,  # these two are None if a program has all the channels
    arrivals: tl.tensor,
    gate_bias: tl.tensor,
    norm_w: tl.tensor,
    inv_freq: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    row_stride: tl.tensor,
    eps: tl.tensor,
    mscale: tl.tensor,
    RING_STRIDE: tl.constexpr,
    RING_LEN: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Pools, normalises, applies RoPE to and stores an entry. A token's programs work only if it ends a group.

    A long group is too much for one program, so several pool some of the channels each.
    """
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    if (position + 1) % RATIO != 0:
        return

    GATE: tl.constexpr = GROUPS * WIDTH  # where a row's gate starts
    token_row, slot_ring = rows + token * row_stride, ring + slot.to(tl.int64) * RING_STRIDE
    in_batch, count = _tokens_before(slots, token, GROUPS * RATIO), tl.minimum(position + 1, GROUPS * RATIO)
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    back = tl.arange(0, BLOCK_M)[:, None]
    sources = _earlier_rows(token_row, row_stride, slot_ring, position, in_batch, back, RING_LEN, 2 * GATE)
    columns = (GROUPS - 1 - back // RATIO) * WIDTH + offs_d[None, :]
    mask = (back < count) & (offs_d[None, :] < WIDTH)
    content = tl.load(sources + columns, mask, 0.0).to(tl.float32)
    gate = tl.load(sources + GATE + columns, mask, 0.0).to(tl.float32)
    gate += tl.load(gate_bias + (position - back) % RATIO * GATE + columns, mask, 0.0)
    gate = tl.where(back < count, gate, -float("inf"))
    weights = tl.exp(gate - tl.max(gate, 0)[None, :])
    entry, index = tl.sum(weights * content, 0) / tl.sum(weights, 0), position // RATIO

    if BLOCK_D < WIDTH:  # the token's last program to get here goes on with all the channels
        tl.store(pooled + token * WIDTH + offs_d, entry, offs_d < WIDTH)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + token, 1) < tl.num_programs(1) - 1:
            return
        offs_d = tl.arange(0, triton.next_power_of_2(WIDTH))
        entry = tl.load(pooled + token * WIDTH + offs_d, offs_d < WIDTH, 0.0, cache_modifier=".cg")
    entry *= tl.rsqrt(tl.sum(entry * entry) / WIDTH + eps) * tl.load(norm_w + offs_d, offs_d < WIDTH, 0.0)
    entry = _rope_tail(entry, index * RATIO, inv_freq, mscale, WIDTH, PAIRS, INTERLEAVED)
    target = cache + entry_offset(
        page_table + slot * table_stride, index, PAGE_STRIDE, PAGE_SIZE, ENTRY_WIDTH
    )
    store_values(target, entry, offs_d, offs_d < WIDTH, ENTRY_WIDTH)


@triton.jit
def _rope_tail(
    entry: tl.tensor,
    position: tl.tensor,
    inv_freq: tl.tensor,
    mscale: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Applies RoPE to the last 2 * PAIRS of WIDTH channels."""
    offs_d = tl.arange(0, entry.shape[0])
    rotary = offs_d - (WIDTH - 2 * PAIRS)
    is_rope = (rotary >= 0) & (offs_d < WIDTH)
    if INTERLEAVED:
        pair, direction, distance = rotary // 2, tl.where(rotary % 2 == 0, 1, -1), 1
    else:
        pair, direction, distance = rotary % PAIRS, tl.where(rotary < PAIRS, 1, -1), PAIRS
    partner = tl.gather(entry, tl.where(is_rope, offs_d + direction * distance, offs_d), 0)
    angles = position.to(tl.float32) * tl.load(inv_freq + pair, is_rope, 0.0)
    return tl.where(is_rope, (entry * tl.cos(angles) - direction * partner * tl.sin(angles)) * mscale, entry)


def push(rows: Tensor, ring: Tensor, batch: Batch) -> None:
    rows, (_, length, width) = contiguous_rows(rows), ring.shape
    _ring_write_kernel[(len(rows),)](
        rows,
        ring,
        batch.positions,
        batch.slots,
        rows.stride(0),
        RING_STRIDE=ring.stride(0),
        RING_LEN=length,
        WIDTH=width,
        BLOCK_D=next_power_of_2(width),
    )


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "slots"])
def _ring_write_kernel(
    rows: tl.tensor,
    ring: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    row_stride: tl.tensor,
    RING_STRIDE: tl.constexpr,
    RING_LEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    pdl_wait()
    token, offs_d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    is_overwritten = tl.load(slots + token + RING_LEN, token + RING_LEN < tl.num_programs(0), -1) == slot
    if not is_overwritten:
        row = tl.load(rows + token * row_stride + offs_d, offs_d < WIDTH)
        offset = slot.to(tl.int64) * RING_STRIDE + position % RING_LEN * WIDTH
        tl.store(ring + offset + offs_d, row, offs_d < WIDTH)


@triton.jit
def _tokens_before(slots: tl.tensor, token: tl.tensor, LOOKBACK: tl.constexpr) -> tl.tensor:
    """How many of the LOOKBACK tokens before this one in the batch are of its sequence."""
    back = 1 + tl.arange(0, triton.next_power_of_2(LOOKBACK))
    return tl.sum((tl.load(slots + token - back, back <= token, -1) == tl.load(slots + token)).to(tl.int32))


@triton.jit
def _earlier_rows(
    token_row: tl.tensor,
    row_stride: tl.tensor,
    slot_ring: tl.tensor,
    position: tl.tensor,
    in_batch: tl.tensor,
    back: tl.tensor,
    RING_LEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Pointers to the rows `back` positions before a token's. `in_batch` is from `_tokens_before`."""
    in_ring = slot_ring + (position - back) % RING_LEN * WIDTH
    return tl.where(back <= in_batch, token_row - back * row_stride, in_ring)
