"""Rotary position embedding and the write into pages. A program takes some of one token's heads."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.rope import HeadNorm, Rotary
from crossfeed.models.kernels.triton.paged_cache import TOKEN_PLACES, entry_offset, token_places
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import ceil_div, power_of_two

_MAX_HEADS = 32
_WARPS = 2  # few, since every warp repeats the sines


def rotate(x: Tensor, rotary: Rotary, positions: Tensor, backwards: bool = False) -> None:
    tokens, heads, channels = x.shape
    if x.stride(2) != 1:
        raise ValueError("a head's rotary channels must lie side by side")
    block = min(_MAX_HEADS, power_of_two(heads))
    _rotate[tokens, ceil_div(heads, block)](
        x,
        rotary.frequencies,
        positions,
        x.stride(0),
        x.stride(1),
        DIRECTION=-1 if backwards else 1,
        MAGNITUDE=rotary.magnitude,
        ADJACENT=rotary.adjacent,
        PAIRS=channels // 2,
        HEADS=heads,
        HEAD_BLOCK=block,
        num_warps=_WARPS,
    )


def rotate_and_store(
    qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch, norm: HeadNorm | None = None
) -> Tensor:
    qkv = qkv.contiguous()
    tokens, all_heads, head_size = qkv.shape
    _, kv_heads, page_size, _ = cache.shape
    query_heads, block = all_heads - 2 * kv_heads, min(_MAX_HEADS, power_of_two(all_heads))
    _rotate_and_store[tokens, ceil_div(all_heads, block)](
        qkv,
        rotary.frequencies,
        *(norm or (None, 0.0)),
        cache,
        *token_places(batch),
        PAGE_STRIDE=cache.stride(0),
        HEAD_STRIDE=cache.stride(1),
        PAGE_SIZE=page_size,
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        MAGNITUDE=rotary.magnitude,
        ADJACENT=rotary.adjacent,
        PAIRS=rotary.channels // 2,
        HEAD_BLOCK=block,
        num_warps=_WARPS,
    )
    return qkv[:, :query_heads]


@triton.jit
def load_pairs(heads: tl.tensor, is_head: tl.tensor, PAIRS: tl.constexpr, ADJACENT: tl.constexpr) -> tl.tuple:
    """Each pair's first and second channel, [heads, pairs] in float32. `heads` is [heads, 1] pointers."""
    BLOCK: tl.constexpr = triton.next_power_of_2(PAIRS)
    if ADJACENT:
        channels = tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.load(heads + channels, is_head & (channels < 2 * PAIRS), 0.0)
        first, second = tl.split(tl.reshape(both, (heads.shape[0], BLOCK, 2)))
    else:
        pairs = tl.arange(0, BLOCK)[None, :]
        inside = is_head & (pairs < PAIRS)
        first, second = tl.load(heads + pairs, inside, 0.0), tl.load(heads + PAIRS + pairs, inside, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def store_pairs(
    heads: tl.tensor,
    is_head: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> None:
    if ADJACENT:
        channels = tl.arange(0, 2 * first.shape[1])[None, :]
        tl.store(heads + channels, tl.interleave(first, second), is_head & (channels < 2 * PAIRS))
    else:
        pairs = tl.arange(0, first.shape[1])[None, :]
        tl.store(heads + pairs, first, is_head & (pairs < PAIRS))
        tl.store(heads + PAIRS + pairs, second, is_head & (pairs < PAIRS))


@triton.jit
def turn(
    first: tl.tensor,
    second: tl.tensor,
    position: tl.tensor,
    frequencies: tl.tensor,
    MAGNITUDE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tuple:
    pairs = tl.arange(0, first.shape[1])[None, :]
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, pairs < PAIRS, 0.0)
    cos, sin = tl.cos(angles) * MAGNITUDE, tl.sin(angles) * MAGNITUDE
    return first * cos - second * sin, second * cos + first * sin


@pdl_kernel
@triton.jit(do_not_specialize=["positions"])
def _rotate(
    x: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    DIRECTION: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    ADJACENT: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    own = x + token * token_stride + heads.to(tl.int64) * head_stride
    first, second = load_pairs(own, heads < HEADS, PAIRS, ADJACENT)
    first, second = turn(first, second, DIRECTION * tl.load(positions + token), frequencies, MAGNITUDE, PAIRS)
    store_pairs(own, heads < HEADS, first, second, PAIRS, ADJACENT)


@pdl_kernel
@triton.jit(do_not_specialize=TOKEN_PLACES)
def _rotate_and_store(
    qkv: tl.tensor,
    frequencies: tl.tensor,
    gains: tl.tensor,  # or None
    eps: tl.tensor,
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
    HEAD_SIZE: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    ADJACENT: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    ALL_HEADS: tl.constexpr = QUERY_HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    position, pages = tl.load(positions + token), page_table + tl.load(slots + token) * table_stride
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    is_head, is_value = heads < ALL_HEADS, heads >= QUERY_HEADS + KV_HEADS

    # Queries go back where they were. Keys and values go to their page, side by side.
    source = qkv + (token * ALL_HEADS + heads) * HEAD_SIZE
    entry = cache + entry_offset(pages, position, PAGE_STRIDE, PAGE_SIZE, 2 * HEAD_SIZE)
    kv_head = heads - QUERY_HEADS - tl.where(is_value, KV_HEADS, 0)
    stored = entry + kv_head * HEAD_STRIDE + tl.where(is_value, HEAD_SIZE, 0)
    if cache.dtype == qkv.dtype:  # one store serves both
        targets = ((tl.where(heads < QUERY_HEADS, source, stored), is_head),)
    else:
        targets = ((source, heads < QUERY_HEADS), (stored, is_head & (heads >= QUERY_HEADS)))  # type: ignore[assignment]

    first, second = load_pairs(source, is_head, PAIRS, ADJACENT)
    if gains is not None or HEAD_SIZE > 2 * PAIRS:
        channels = tl.arange(0, triton.next_power_of_2(HEAD_SIZE))[None, :]
        inside = is_head & (channels < HEAD_SIZE)
        whole = tl.load(source + channels, inside, 0.0).to(tl.float32)
        if gains is not None:
            own_gains = gains + heads * HEAD_SIZE
            unit = tl.rsqrt(tl.sum(whole * whole, 1, keep_dims=True) / HEAD_SIZE + eps)
            first_gains, second_gains = load_pairs(own_gains, ~is_value, PAIRS, ADJACENT)
            first *= tl.where(is_value, 1.0, unit * first_gains)
            second *= tl.where(is_value, 1.0, unit * second_gains)
            whole *= tl.where(is_value, 1.0, unit * tl.load(own_gains + channels, inside & ~is_value))
            tl.debug_barrier()  # one warp may overwrite what another has to sum
        for n in tl.static_range(len(targets)):
            target, is_its = targets[n]
            tl.store(target + channels, whole, is_its & (channels < HEAD_SIZE) & (channels >= 2 * PAIRS))
    new_first, new_second = turn(first, second, position, frequencies, MAGNITUDE, PAIRS)
    first, second = tl.where(is_value, first, new_first), tl.where(is_value, second, new_second)
    for n in tl.static_range(len(targets)):
        target, is_its = targets[n]
        store_pairs(target, is_its, first, second, PAIRS, ADJACENT)
