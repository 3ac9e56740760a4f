"""Pools, normalises, rotates and stores an entry. Each token has programs, which work if it ends a group.

A long group is too much for one, so several pool some of the channels each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.sliding_window import Compression
from crossfeed.models.kernels.triton.attention.sparse_decode import with_dense_rows
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.sliding_window.ring import earlier_rows, tokens_before
from crossfeed.models.kernels.triton.tiles import ceil_div, power_of_two

_POOLED_AT_ONCE = 2**13  # values, by one program


def compress(rows: Tensor, ring: Tensor, cache: Tensor, batch: Batch, rule: Compression) -> None:
    rows, width, groups = with_dense_rows(rows), len(rule.weight), 2 if rule.overlaps else 1
    group_rows = power_of_two(groups * rule.ratio)
    channels = min(power_of_two(width), max(1, _POOLED_AT_ONCE // group_rows))
    is_shared = channels < width
    _compress[len(rows), ceil_div(width, channels)](
        rows,
        ring,
        cache,
        rows.new_empty(len(rows), width, dtype=torch.float32) if is_shared else None,
        rows.new_zeros(len(rows), dtype=torch.int32) if is_shared else None,
        rule.gate_bias.contiguous(),
        rule.weight,
        rule.rotary.frequencies,
        batch.positions,
        batch.slots,
        batch.page_table,
        batch.page_table.stride(0),
        rows.stride(0),
        rule.eps,
        rule.rotary.magnitude,
        RING_STRIDE=ring.stride(0),
        LENGTH=ring.shape[1],
        PAGE_STRIDE=cache.stride(0),
        PAGE_SIZE=cache.shape[2],
        RATIO=rule.ratio,
        GROUPS=groups,
        WIDTH=width,
        PAIRS=len(rule.rotary.frequencies),
        ADJACENT=rule.rotary.adjacent,
        ROWS=group_rows,
        CHANNELS=channels,
        num_warps=8 if is_shared else 4,
    )


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "slots", "page_table", "table_stride"])
def _compress(
    rows: tl.tensor,
    ring: tl.tensor,
    cache: tl.tensor,
    pooled: tl.tensor,  # these two are None if a program has all the channels
    arrivals: tl.tensor,
    gate_bias: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    row_stride: tl.tensor,
    eps: tl.tensor,
    magnitude: tl.tensor,
    RING_STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    if (position + 1) % RATIO != 0:
        return

    GATE: tl.constexpr = GROUPS * WIDTH  # where a row's gate starts
    own_row, own_ring = rows + token * row_stride, ring + slot.to(tl.int64) * RING_STRIDE
    in_batch, count = tokens_before(slots, token, GROUPS * RATIO), tl.minimum(position + 1, GROUPS * RATIO)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    back = tl.arange(0, ROWS)[:, None]
    sources = earlier_rows(own_row, row_stride, own_ring, position, in_batch, back, LENGTH, 2 * GATE)
    columns = (GROUPS - 1 - back // RATIO) * WIDTH + channels[None, :]
    inside = (back < count) & (channels[None, :] < WIDTH)
    content = tl.load(sources + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(sources + GATE + columns, inside, 0.0).to(tl.float32)
    gate += tl.load(gate_bias + (position - back) % RATIO * GATE + columns, inside, 0.0)
    gate = tl.where(back < count, gate, -float("inf"))
    shares = tl.exp(gate - tl.max(gate, 0)[None, :])
    entry, index = tl.sum(shares * content, 0) / tl.sum(shares, 0), position // RATIO

    if CHANNELS < WIDTH:  # the token's last program to get here goes on with all the channels
        tl.store(pooled + token * WIDTH + channels, entry, channels < WIDTH)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + token, 1) < tl.num_programs(1) - 1:
            return
        channels = tl.arange(0, triton.next_power_of_2(WIDTH))
        entry = tl.load(pooled + token * WIDTH + channels, channels < WIDTH, 0.0, cache_modifier=".cg")
    entry *= tl.rsqrt(tl.sum(entry * entry) / WIDTH + eps) * tl.load(gain + channels, channels < WIDTH, 0.0)
    entry = _rotate_end(entry, index * RATIO, frequencies, magnitude, WIDTH, PAIRS, ADJACENT)
    page = tl.load(page_table + slot * table_stride + index // PAGE_SIZE).to(tl.int64)
    tl.store(cache + page * PAGE_STRIDE + index % PAGE_SIZE * WIDTH + channels, entry, channels < WIDTH)


@triton.jit
def _rotate_end(
    entry: tl.tensor,
    position: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tensor:
    """Rotates the last 2 * PAIRS of WIDTH channels."""
    channels = tl.arange(0, entry.shape[0])
    rotary = channels - (WIDTH - 2 * PAIRS)
    turns = (rotary >= 0) & (channels < WIDTH)
    if ADJACENT:
        pair, direction, distance = rotary // 2, tl.where(rotary % 2 == 0, 1, -1), 1
    else:
        pair, direction, distance = rotary % PAIRS, tl.where(rotary < PAIRS, 1, -1), PAIRS
    partner = tl.gather(entry, tl.where(turns, channels + direction * distance, channels), 0)
    angles = position.to(tl.float32) * tl.load(frequencies + pair, turns, 0.0)
    return tl.where(turns, (entry * tl.cos(angles) - direction * partner * tl.sin(angles)) * magnitude, entry)
