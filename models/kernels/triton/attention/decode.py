"""Attention for one-token sequences. Each context is cut into parts, whose results are then merged.

The grid depends only on the number of sequences, so a CUDA graph can replay it for any context. The
programs work out the parts' length themselves, and those left without a part end at once.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.online_softmax import attend, no_keys_yet
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, power_of_two


class Plan(NamedTuple):
    max_parts: int
    shortest_part: int  # tokens
    tile: Tile


def attend_decodes(queries: Tensor, cache: Tensor, batch: Batch, scale: float, output: Tensor) -> None:
    _, heads, head_size = queries.shape
    _, kv_heads, page_size, _ = cache.shape
    group = heads // kv_heads
    parts, shortest, tile = _plan(power_of_two(batch.decodes), kv_heads, group, head_size, queries.itemsize)
    means, log_totals = room_for_means(batch.decodes, output, parts)
    _attend_part[kv_heads, batch.decodes, parts](
        queries,
        cache,
        means,
        log_totals,
        batch.positions,
        batch.slots,
        batch.page_table,
        batch.page_table.stride(0),
        shortest,
        scale,
        QUERY_STRIDE=queries.stride(0),
        PAGE_STRIDE=cache.stride(0),
        HEAD_STRIDE=cache.stride(1),
        PAGE_SIZE=page_size,
        GROUP=group,
        HEAD_SIZE=head_size,
        ROWS=tile.rows,
        KEYS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    merge_means(means, log_totals, output, parts)


def room_for_means(tokens: int, output: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    """For each token, head and part: the mean of its values, and log2 of the total of its weights."""
    _, heads, head_size = output.shape
    means = output.new_empty(tokens, heads, parts, head_size, dtype=torch.float32)
    return means, means.new_empty(tokens, heads, parts)


def merge_means(means: Tensor, log_totals: Tensor, output: Tensor, max_parts: int) -> None:
    tokens, heads, parts, head_size = means.shape
    _merge_parts[(tokens * heads,)](
        means, log_totals, output, parts, max_parts, head_size, num_warps=4 if max_parts > 16 else 1
    )


@functools.cache
def _plan(sequences: int, kv_heads: int, group: int, head_size: int, itemsize: int) -> Plan:
    """Few sequences need many short parts to fill the GPU. Many need parts only to share out a long one."""
    contexts = sequences * power_of_two(kv_heads)
    warps = 4 if itemsize == 4 else max(1, head_size // 64)
    return Plan(
        max_parts=min(64, max(8, 2048 // contexts)),
        shortest_part=min(512, max(64, contexts)),
        tile=Tile(max(16, power_of_two(group)), 32, head_size, warps, stages=3),
    )


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "slots", "page_table", "table_stride", "shortest_part"])
def _attend_part(
    queries: tl.tensor,
    cache: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    shortest_part: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    pdl_wait()
    kv_head, token, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, parts = tl.num_programs(0), tl.num_programs(2)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    part_length = tl.cdiv(tl.maximum(tl.cdiv(position + 1, parts), shortest_part), KEYS) * KEYS
    start = part * part_length

    rows, channels = tl.arange(0, ROWS), tl.arange(0, HEAD_SIZE)[None, :]
    heads, is_head = kv_head * GROUP + rows, rows < GROUP
    results = (token * kv_heads * GROUP + heads) * parts + part
    if start > position:
        tl.store(log_totals + results, -float("inf"), is_head)
        return

    own = tl.load(
        queries + token * QUERY_STRIDE + heads[:, None] * HEAD_SIZE + channels, is_head[:, None], 0.0
    )
    head_cache, pages = cache + kv_head * HEAD_STRIDE, page_table + slot * table_stride
    stop = tl.minimum(start + part_length, position + 1)
    sums = no_keys_yet(ROWS, HEAD_SIZE)
    peak, total, weighted = attend(
        sums, own, head_cache, pages, start, stop, position, scale, PAGE_STRIDE, PAGE_SIZE, KEYS
    )
    tl.store(means + results[:, None] * HEAD_SIZE + channels, weighted / total[:, None], is_head[:, None])
    tl.store(log_totals + results, peak + tl.log2(total), is_head)


@pdl_kernel
@triton.jit(do_not_specialize=["count"])
def _merge_parts(
    means: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    PARTS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """One program per token and head. A part with a total of 0 has no mean."""
    pdl_wait()
    head, channels = tl.program_id(0), tl.arange(0, HEAD_SIZE)
    each = tl.arange(0, PARTS)[:, None]
    parts = head * count + each
    logs = tl.load(log_totals + parts, each < count, -float("inf"))
    part_means = tl.where(
        logs == -float("inf"), 0.0, tl.load(means + parts * HEAD_SIZE + channels[None, :], each < count)
    )
    shares = tl.exp2(logs - tl.maximum(tl.max(logs), -1e38))  # the largest is 1, unless all are 0
    mean = tl.sum(shares * part_means, 0) / tl.maximum(tl.sum(shares), 1.0)
    tl.store(output + head * HEAD_SIZE + channels, mean)
