"""Rotary position embedding and the write into pages: one program per token."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.tiles import power_of_two


def rotate_and_store(qkv: Tensor, frequencies: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    qkv = qkv.contiguous()
    tokens, all_heads, head_size = qkv.shape
    _, kv_heads, page_size, _ = cache.shape
    query_heads = all_heads - 2 * kv_heads
    _rotate_and_store[(tokens,)](
        qkv,
        frequencies,
        cache,
        batch.positions,
        batch.slots,
        batch.page_table,
        batch.page_table.stride(0),
        PAGE_STRIDE=cache.stride(0),
        HEAD_STRIDE=cache.stride(1),
        PAGE_SIZE=page_size,
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        HALF=head_size // 2,
        HEAD_BLOCK=power_of_two(all_heads),
        HALF_BLOCK=power_of_two(head_size // 2),
        num_warps=2 if all_heads * head_size <= 2048 else 8,  # every warp repeats the sines
    )
    return qkv[:, :query_heads]


@triton.jit(do_not_specialize=["positions", "slots", "page_table", "table_stride"])
def _rotate_and_store(
    qkv: tl.tensor,
    frequencies: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    page = tl.load(page_table + tl.load(slots + token) * table_stride + position // PAGE_SIZE)

    ALL_HEADS: tl.constexpr = QUERY_HEADS + 2 * KV_HEADS
    heads = tl.arange(0, HEAD_BLOCK)[:, None]
    channels = tl.arange(0, HALF_BLOCK)[None, :]
    inside = (heads < ALL_HEADS) & (channels < HALF)
    source = qkv + (token * ALL_HEADS + heads) * 2 * HALF + channels
    first, second = tl.load(source, inside), tl.load(source + HALF, inside)

    angles = position.to(tl.float32) * tl.load(frequencies + channels, channels < HALF, 0.0)
    cos, sin = tl.cos(angles), tl.sin(angles)
    is_value = heads >= QUERY_HEADS + KV_HEADS
    new_first = tl.where(is_value, first, first * cos - second * sin)
    new_second = tl.where(is_value, second, second * cos + first * sin)

    # Queries go back where they were. Keys and values go to their page, side by side.
    kv_head = heads - QUERY_HEADS - tl.where(is_value, KV_HEADS, 0)
    entry = cache + page.to(tl.int64) * PAGE_STRIDE + position % PAGE_SIZE * 4 * HALF
    stored = entry + kv_head * HEAD_STRIDE + tl.where(is_value, 2 * HALF, 0) + channels
    is_query = heads < QUERY_HEADS
    tl.store(source, new_first, inside & is_query)
    tl.store(source + HALF, new_second, inside & is_query)
    tl.store(stored, new_first, inside & ~is_query)
    tl.store(stored + HALF, new_second, inside & ~is_query)
