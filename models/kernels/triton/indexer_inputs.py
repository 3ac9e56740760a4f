"""Prepares the lightning indexer's inputs in one launch. A program takes a token's key, or some of its queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.indexer_inputs import IndexKeys
from crossfeed.models.kernels.paged_cache import E4M3, is_packed
from crossfeed.models.kernels.rope import Rotary
from crossfeed.models.kernels.triton.attention.sparse_decode import contiguous_rows, require_width
from crossfeed.models.kernels.triton.paged_cache import (
    PAGING_ARGS,
    as_values,
    e4m3_scales,
    entry_offset,
    paging_args,
    scale_pointers,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.rope import load_pairs, rotate_pairs, store_pairs
from crossfeed.models.kernels.triton.tiles import cdiv

_HEAD_BLOCK = 16


def prepare_indexer_inputs(
    queries: Tensor,
    weights: Tensor,
    cache: Tensor,
    batch: Batch,
    rotary: Rotary,
    rope_start: int,
    keys: IndexKeys | None = None,
) -> tuple[Tensor, Tensor]:
    queries, weights, (tokens, heads, width) = (
        contiguous_rows(queries),
        contiguous_rows(weights),
        queries.shape,
    )
    require_width("index keys", width)
    rotated = queries.new_empty(queries.shape, dtype=E4M3 if is_packed(cache) else queries.dtype)
    scaled_weights = weights.new_empty(weights.shape, dtype=torch.float32) if is_packed(cache) else None
    projected = keys and contiguous_rows(keys.projected)
    _indexer_inputs_kernel[tokens, cdiv(heads, _HEAD_BLOCK) + bool(keys)](
        queries,
        weights,
        rotated,
        scaled_weights,
        projected,
        *(keys[1:] if keys else (None, None, 0.0)),
        rotary.frequencies,
        cache,
        *paging_args(batch),
        *queries.stride()[:2],
        weights.stride(0),
        0 if projected is None else projected.stride(0),
        PAGE_STRIDE=cache.stride(0),
        PAGE_SIZE=cache.shape[2],
        ENTRY_WIDTH=cache.shape[3],
        WIDTH=width,
        ROPE_START=rope_start,
        MSCALE=rotary.magnitude,
        INTERLEAVED=rotary.adjacent,
        PAIRS=rotary.channels // 2,
        HEADS=heads,
        HEAD_BLOCK=_HEAD_BLOCK,
        num_warps=1,
    )
    return rotated, weights if scaled_weights is None else scaled_weights


@pdl_kernel
@triton.jit(do_not_specialize=PAGING_ARGS)
def _indexer_inputs_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    rotated: tl.tensor,
    scaled_weights: tl.tensor,  # None unless the cache is packed
    keys: tl.tensor,  # these three may be None
    norm_w: tl.tensor,
    norm_b: tl.tensor,
    eps: tl.tensor,
    inv_freq: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    weights_stride: tl.tensor,
    key_stride: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_START: tl.constexpr,
    MSCALE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    token, offs_d = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    position, first_head = tl.load(positions + token), tl.program_id(1) * HEAD_BLOCK
    is_plain = (offs_d < ROPE_START) | (offs_d >= ROPE_START + 2 * PAIRS)
    if first_head < HEADS:
        heads = first_head + tl.arange(0, HEAD_BLOCK)[:, None]
        valid, sources = heads < HEADS, queries + token * token_stride + heads * head_stride
        q = tl.load(sources + offs_d, valid & is_plain, 0.0).to(tl.float32)
        q1, q2 = load_pairs(sources + ROPE_START, valid, PAIRS, INTERLEAVED)
        head_weights = tl.load(weights + token * weights_stride + heads, valid)
        q1, q2 = rotate_pairs(q1, q2, position, inv_freq, MSCALE, PAIRS)
        targets = rotated + (token * HEADS + heads) * WIDTH
        q_scales = _store_rows(targets, valid, is_plain, q, q1, q2, ROPE_START, PAIRS, INTERLEAVED)
        if scaled_weights is not None:
            tl.store(scaled_weights + token * HEADS + heads, head_weights * q_scales, valid)
    elif keys is not None:
        row = tl.zeros((1, 1), tl.int32)
        pages, source = page_table + tl.load(slots + token) * table_stride, keys + token * key_stride + row
        entry = cache + entry_offset(pages, position, PAGE_STRIDE, PAGE_SIZE, ENTRY_WIDTH) + row
        k = tl.load(source + offs_d).to(tl.float32)
        k1, k2 = load_pairs(source + ROPE_START, row == 0, PAIRS, INTERLEAVED)
        w1, w2 = load_pairs(norm_w + ROPE_START + row, row == 0, PAIRS, INTERLEAVED)
        b1, b2 = load_pairs(norm_b + ROPE_START + row, row == 0, PAIRS, INTERLEAVED)
        mean = tl.sum(k) / WIDTH
        inv_std = tl.rsqrt(tl.sum((k - mean) * (k - mean)) / WIDTH + eps)
        k = (k - mean) * inv_std * tl.load(norm_w + offs_d, is_plain, 0.0) + tl.load(
            norm_b + offs_d, is_plain, 0.0
        )
        k1, k2 = (k1 - mean) * inv_std * w1 + b1, (k2 - mean) * inv_std * w2 + b2
        k1, k2 = rotate_pairs(k1, k2, position, inv_freq, MSCALE, PAIRS)
        k_scale = _store_rows(as_values(entry), row == 0, is_plain, k, k1, k2, ROPE_START, PAIRS, INTERLEAVED)
        if scaled_weights is not None:
            tl.store(scale_pointers(entry, ENTRY_WIDTH), k_scale)


@triton.jit
def _store_rows(
    rows: tl.tensor,
    valid: tl.tensor,
    is_plain: tl.tensor,
    x: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    ROPE_START: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Stores the plain channels `x`, which is zero elsewhere, and the RoPE pairs. Returns the scales, [rows, 1]."""
    scales = 1.0
    if rows.dtype.element_ty.is_fp8():
        amax = tl.maximum(tl.max(tl.abs(x), 1), tl.max(tl.maximum(tl.abs(x1), tl.abs(x2)), 1))
        scales, inverse = e4m3_scales(amax[:, None])
        x, x1, x2 = x * inverse, x1 * inverse, x2 * inverse
    tl.store(rows + tl.arange(0, x.shape[1])[None, :], x, valid & is_plain)
    store_pairs(rows + ROPE_START, valid, x1, x2, PAIRS, INTERLEAVED)
    return scales
