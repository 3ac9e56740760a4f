"""RoPE, alone and fused with QK norm and the KV cache write. A program takes some of one token's heads."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.paged_cache import is_packed
from crossfeed.models.kernels.rope import HeadNorm, Rotary
from crossfeed.models.kernels.triton.paged_cache import (
    PAGING_ARGS,
    as_values,
    e4m3_scales,
    entry_offset,
    kv_width,
    paging_args,
    scale_pointers,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

_MAX_HEADS = 32
_WARPS = 2  # few, since every warp repeats the sines


def rotate(x: Tensor, rotary: Rotary, positions: Tensor, backwards: bool = False) -> None:
    tokens, heads, rotary_dim = x.shape
    if x.stride(2) != 1:
        raise ValueError("a head's rotary channels must lie side by side")
    block = min(_MAX_HEADS, next_power_of_2(heads))
    _rope_kernel[tokens, cdiv(heads, block)](
        x,
        rotary.frequencies,
        positions,
        x.stride(0),
        x.stride(1),
        DIRECTION=-1 if backwards else 1,
        MSCALE=rotary.magnitude,
        INTERLEAVED=rotary.adjacent,
        PAIRS=rotary_dim // 2,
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
    max_heads = (
        _MAX_HEADS // 4 if is_packed(cache) else _MAX_HEADS
    )  # quantizing keeps whole rows in registers
    query_heads, block = all_heads - 2 * kv_heads, min(max_heads, next_power_of_2(all_heads))
    _rope_and_cache_kernel[tokens, cdiv(all_heads, block)](
        qkv,
        rotary.frequencies,
        *(norm or (None, 0.0)),
        cache,
        *paging_args(batch),
        PAGE_STRIDE=cache.stride(0),
        HEAD_STRIDE=cache.stride(1),
        PAGE_SIZE=page_size,
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        MSCALE=rotary.magnitude,
        INTERLEAVED=rotary.adjacent,
        PAIRS=rotary.channels // 2,
        HEAD_BLOCK=block,
        num_warps=_WARPS,
    )
    return qkv[:, :query_heads]


@triton.jit
def load_pairs(
    heads: tl.tensor, valid: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    """Loads each RoPE pair's two channels, [heads, pairs] in float32. `heads` is [heads, 1] pointers."""
    BLOCK: tl.constexpr = triton.next_power_of_2(PAIRS)
    if INTERLEAVED:
        offs_d = tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.load(heads + offs_d, valid & (offs_d < 2 * PAIRS), 0.0)
        x1, x2 = tl.split(tl.reshape(both, (heads.shape[0], BLOCK, 2)))
    else:
        pairs = tl.arange(0, BLOCK)[None, :]
        mask = valid & (pairs < PAIRS)
        x1, x2 = tl.load(heads + pairs, mask, 0.0), tl.load(heads + PAIRS + pairs, mask, 0.0)
    return x1.to(tl.float32), x2.to(tl.float32)


@triton.jit
def store_pairs(
    heads: tl.tensor,
    valid: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    if INTERLEAVED:
        offs_d = tl.arange(0, 2 * x1.shape[1])[None, :]
        tl.store(heads + offs_d, tl.interleave(x1, x2), valid & (offs_d < 2 * PAIRS))
    else:
        pairs = tl.arange(0, x1.shape[1])[None, :]
        tl.store(heads + pairs, x1, valid & (pairs < PAIRS))
        tl.store(heads + PAIRS + pairs, x2, valid & (pairs < PAIRS))


@triton.jit
def rotate_pairs(
    x1: tl.tensor,
    x2: tl.tensor,
    position: tl.tensor,
    inv_freq: tl.tensor,
    MSCALE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tuple:
    pairs = tl.arange(0, x1.shape[1])[None, :]
    angles = position.to(tl.float32) * tl.load(inv_freq + pairs, pairs < PAIRS, 0.0)
    cos, sin = tl.cos(angles) * MSCALE, tl.sin(angles) * MSCALE
    return x1 * cos - x2 * sin, x2 * cos + x1 * sin


@pdl_kernel
@triton.jit(do_not_specialize=["positions"])
def _rope_kernel(
    x: tl.tensor,
    inv_freq: tl.tensor,
    positions: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    DIRECTION: tl.constexpr,
    MSCALE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    ptrs = x + token * token_stride + heads.to(tl.int64) * head_stride
    x1, x2 = load_pairs(ptrs, heads < HEADS, PAIRS, INTERLEAVED)
    x1, x2 = rotate_pairs(x1, x2, DIRECTION * tl.load(positions + token), inv_freq, MSCALE, PAIRS)
    store_pairs(ptrs, heads < HEADS, x1, x2, PAIRS, INTERLEAVED)


@pdl_kernel
@triton.jit(do_not_specialize=PAGING_ARGS)
def _rope_and_cache_kernel(
    qkv: tl.tensor,
    inv_freq: tl.tensor,
    norm_weights: tl.tensor,  # or None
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
    MSCALE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    ALL_HEADS: tl.constexpr = QUERY_HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    position, pages = tl.load(positions + token), page_table + tl.load(slots + token) * table_stride
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    valid, is_value = heads < ALL_HEADS, heads >= QUERY_HEADS + KV_HEADS

    # Queries go back where they were. Keys and values go to their page, side by side.
    source = qkv + (token * ALL_HEADS + heads) * HEAD_SIZE
    ENTRY_WIDTH: tl.constexpr = kv_width(cache.dtype, HEAD_SIZE)
    kv_head, is_query = heads - QUERY_HEADS - tl.where(is_value, KV_HEADS, 0), heads < QUERY_HEADS
    entry = cache + entry_offset(pages, position, PAGE_STRIDE, PAGE_SIZE, ENTRY_WIDTH) + kv_head * HEAD_STRIDE
    stored = as_values(entry) + tl.where(is_value, HEAD_SIZE, 0)
    PACKED: tl.constexpr = cache.dtype.element_ty == tl.uint8
    if not PACKED:  # one store serves both
        targets = ((tl.where(is_query, source, stored), valid),)
    else:
        targets = ((source, is_query), (stored, valid & ~is_query))  # type: ignore[assignment]

    x1, x2 = load_pairs(source, valid, PAIRS, INTERLEAVED)
    offs_d = tl.arange(0, triton.next_power_of_2(HEAD_SIZE))[None, :]
    is_plain = (offs_d < HEAD_SIZE) & (offs_d >= 2 * PAIRS)
    x = tl.zeros((HEAD_BLOCK, offs_d.shape[1]), tl.float32)
    if norm_weights is not None or HEAD_SIZE > 2 * PAIRS:
        mask = valid & (offs_d < HEAD_SIZE)
        x = tl.load(source + offs_d, mask, 0.0).to(tl.float32)
        if norm_weights is not None:
            weight_ptrs = norm_weights + heads * HEAD_SIZE
            inv_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_SIZE + eps)
            w1, w2 = load_pairs(weight_ptrs, ~is_value, PAIRS, INTERLEAVED)
            x1 *= tl.where(is_value, 1.0, inv_rms * w1)
            x2 *= tl.where(is_value, 1.0, inv_rms * w2)
            x *= tl.where(is_value, 1.0, inv_rms * tl.load(weight_ptrs + offs_d, mask & ~is_value))
            tl.debug_barrier()  # one warp may overwrite what another has to sum
        if not PACKED:  # at once, which frees the registers
            tl.store(targets[0][0] + offs_d, x, valid & is_plain)
    o1, o2 = rotate_pairs(x1, x2, position, inv_freq, MSCALE, PAIRS)
    x1, x2 = tl.where(is_value, x1, o1), tl.where(is_value, x2, o2)
    if PACKED:
        amax = tl.maximum(
            tl.max(tl.where(is_plain, tl.abs(x), 0.0), 1), tl.max(tl.maximum(tl.abs(x1), tl.abs(x2)), 1)
        )
        scales, inverse = e4m3_scales(amax[:, None])
        tl.store(scale_pointers(entry, ENTRY_WIDTH) + is_value.to(tl.int32), scales, valid & ~is_query)
        inverse = tl.where(is_query, 1.0, inverse)
        x, x1, x2 = x * inverse, x1 * inverse, x2 * inverse
    for n in tl.static_range(len(targets)):
        target, target_mask = targets[n]
        if PACKED and HEAD_SIZE > 2 * PAIRS:
            tl.store(target + offs_d, x, target_mask & is_plain)
        store_pairs(target, target_mask, x1, x2, PAIRS, INTERLEAVED)
