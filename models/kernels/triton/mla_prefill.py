"""MLA prefill (MHA-style, with the latents up-projected to each head's keys and values) and the MLA cache write.

For each of the `context_segments`, the entries are gathered into a workspace, up-projected, and attended to.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.core.scheduler.step_shape import CONTEXT_ALIGNMENT
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.paged_cache import rope_dim_of
from crossfeed.models.kernels.rope import Rotary
from crossfeed.models.kernels.triton.attention.chunk_tiles import (
    CHUNK_ARGS,
    context_len,
    find_chunk_tile,
    load_span,
    max_chunk_tiles,
    sum_contexts,
)
from crossfeed.models.kernels.triton.attention.context_segments import (
    context_segments,
    locate_entries,
    segment_capacity,
)
from crossfeed.models.kernels.triton.attention.online_softmax import update_softmax
from crossfeed.models.kernels.triton.hopper import prefill as hopper
from crossfeed.models.kernels.triton.norm import rms_normalize
from crossfeed.models.kernels.triton.paged_cache import (
    PAGING_ARGS,
    entry_offset,
    load_values,
    paging_args,
    rope_pointers,
    store_values,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.rope import load_pairs, rotate_pairs, store_pairs
from crossfeed.models.kernels.triton.tiles import NUM_SMS, Tile, cdiv, has_hopper_smem

_ALIGNMENT = CONTEXT_ALIGNMENT  # a multiple of every tile's BLOCK_N
_MAX_SEGMENT = 16384  # tokens
_GATHER_ROWS = 8
_HEAD_DIMS = (16, 32, 64, 128)
_HEAD_BLOCK = 16


def mla_prefill_attention(queries: Tensor, w_kv: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    (heads, kv_dim, kv_lora_rank), page_size = w_kv.shape, cache.shape[2]
    rope_dim = rope_dim_of(cache, kv_lora_rank)
    width, nope_dim = kv_lora_rank + rope_dim, queries.shape[2] - rope_dim
    v_head_dim = kv_dim - nope_dim
    dims = {"qk_nope_head_dim": nope_dim, "qk_rope_head_dim": rope_dim, "v_head_dim": v_head_dim}
    for name, size in dims.items():
        if size not in _HEAD_DIMS:
            raise SetupError(f"MLA on a GPU supports a {name} in {_HEAD_DIMS}, not {size}")
    if queries.stride()[1:] != (nope_dim + rope_dim, 1):
        queries = queries.contiguous()

    capacity = segment_capacity(heads * kv_dim, _MAX_SEGMENT)
    entries, expanded = queries.new_empty(capacity, width), queries.new_empty(capacity, heads * kv_dim)
    output = queries.new_empty(len(queries) - batch.decodes, heads, v_head_dim)
    partial_out = torch.empty_like(output, dtype=torch.float32)
    partial_lse = partial_out.new_empty(len(output), heads)

    tile, l2_heads = _tile_config(nope_dim + rope_dim, queries.itemsize), math.gcd(heads, 16)
    for start, length in context_segments(batch, capacity):
        segment_args = (batch.chunk_table, len(batch.chunk_table), start, length)
        _gather_latents_kernel[(length // _GATHER_ROWS,)](
            cache,
            entries,
            *segment_args,
            batch.page_table,
            batch.page_table.stride(0),
            PAGE_STRIDE=cache.stride(0),
            PAGE_SIZE=page_size,
            ENTRY_WIDTH=cache.shape[3],
            KV_LORA_RANK=kv_lora_rank,
            ROPE_DIM=rope_dim,
            ALIGNMENT=_ALIGNMENT,
            STRIDE=batch.stride,
            BLOCK_M=_GATHER_ROWS,
        )
        _up_project(entries[:length], w_kv.flatten(0, 1), expanded[:length], batch, start)
        if hopper.is_supported(queries, nope_dim, v_head_dim):
            keys = expanded[:length].view(1, -1, heads, kv_dim).transpose(1, 2)
            segment = hopper.ContextSegment(
                start, _ALIGNMENT, partial_out, partial_lse, entries[:, kv_lora_rank:]
            )
            hopper.prefill_attention(queries, keys, batch, scale * math.log2(math.e), output, segment)
            continue
        _mla_prefill_kernel[max_chunk_tiles(batch, 1, tile.block_m) * l2_heads, heads // l2_heads](
            queries,
            entries[:, kv_lora_rank:],
            expanded,
            partial_out,
            partial_lse,
            output,
            *segment_args,
            batch.decodes,
            scale * math.log2(math.e),
            QUERY_STRIDE=queries.stride(0),
            WIDTH=width,
            HEADS=heads,
            L2_HEADS=l2_heads,
            NOPE_DIM=nope_dim,
            ROPE_DIM=rope_dim,
            V_HEAD_DIM=v_head_dim,
            ALIGNMENT=_ALIGNMENT,
            STRIDE=batch.stride,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return output


def _up_project(entries: Tensor, weight: Tensor, expanded: Tensor, batch: Batch, start: int) -> None:
    """Multiplies a segment's latents by `weight`, [heads * (nope key | value), latent]."""
    n, k = weight.shape
    if not batch.padded:
        torch.mm(entries[:, :k], weight.T, out=expanded)
        return
    is_fast = entries.itemsize == 2 and has_hopper_smem()
    tile = Tile(_ALIGNMENT, 256, 64, warps=8, stages=3) if is_fast else Tile(64, 64, 32, warps=4, stages=2)
    _up_project_kernel[(min(len(entries) // tile.block_m * cdiv(n, tile.block_n), NUM_SMS),)](
        entries,
        weight.contiguous(),
        expanded,
        batch.chunk_table,
        len(batch.chunk_table),
        start,
        len(entries),
        WIDTH=entries.shape[1],
        N=n,
        K=k,
        ALIGNMENT=_ALIGNMENT,
        STRIDE=batch.stride,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@functools.cache
def _tile_config(key_size: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, key_size, warps=4, stages=1)
    return Tile(128, 64, key_size, warps=8, stages=3)


_SEGMENT_ARGS = [*CHUNK_ARGS, "segment_start", "segment_length"]


@pdl_kernel
@triton.jit(do_not_specialize=[*_SEGMENT_ARGS, "page_table", "table_stride"])
def _gather_latents_kernel(
    cache: tl.tensor,
    entries: tl.tensor,
    chunk_table: tl.tensor,
    chunks: tl.tensor,
    segment_start: tl.tensor,
    segment_length: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    KV_LORA_RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Gathers a segment's cache entries. Padding becomes zeros: what lies past a sequence's end may be NaN."""
    pdl_wait()
    first_row = tl.program_id(0) * BLOCK_M
    has_context, offsets, is_written = locate_entries(
        chunk_table,
        chunks,
        segment_start + first_row,
        page_table,
        table_stride,
        PAGE_STRIDE,
        PAGE_SIZE,
        ENTRY_WIDTH,
        ALIGNMENT,
        STRIDE,
        BLOCK_M,
    )
    if not has_context:
        return
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, triton.next_power_of_2(KV_LORA_RANK))[None, :]
    offs_pe, targets = tl.arange(0, ROPE_DIM)[None, :], entries + rows * (KV_LORA_RANK + ROPE_DIM)
    latents = load_values(cache + offsets, offs_d % KV_LORA_RANK, is_written, tl.float32, ENTRY_WIDTH)
    k_pe = tl.load(rope_pointers(cache + offsets, KV_LORA_RANK) + offs_pe, is_written, 0.0)
    tl.store(targets + offs_d, latents, offs_d < KV_LORA_RANK)
    tl.store(targets + KV_LORA_RANK + offs_pe, k_pe.to(tl.float32))


@pdl_kernel
@triton.jit(do_not_specialize=_SEGMENT_ARGS)
def _up_project_kernel(
    entries: tl.tensor,
    weight: tl.tensor,
    expanded: tl.tensor,
    chunk_table: tl.tensor,
    chunks: tl.tensor,
    segment_start: tl.tensor,
    segment_length: tl.tensor,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A persistent GEMM whose number of rows only the device knows."""
    pdl_wait()
    rows = tl.minimum(sum_contexts(chunk_table, chunks, ALIGNMENT, STRIDE) - segment_start, segment_length)
    m_tiles, offs_k = tl.maximum(rows, 0) // BLOCK_M, tl.arange(0, BLOCK_K)[None, :]
    for tile in tl.range(tl.program_id(0), m_tiles * tl.cdiv(N, BLOCK_N), tl.num_programs(0), flatten=True):
        offs_m = tile % m_tiles * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        offs_n = tile // m_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            a = tl.load(entries + offs_m * WIDTH + k + offs_k, k + offs_k < K, 0.0)
            b = tl.load(weight + offs_n[:, None] % N * K + k + offs_k, k + offs_k < K, 0.0)
            acc = tl.dot(a, tl.trans(b), acc, input_precision="ieee")
        tl.store(expanded + offs_m * N + offs_n[None, :], acc, offs_n[None, :] < N)


@pdl_kernel
@triton.jit(do_not_specialize=[*_SEGMENT_ARGS, "decodes"])
def _mla_prefill_kernel(
    queries: tl.tensor,
    k_pe_ptr: tl.tensor,
    expanded: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    output: tl.tensor,
    chunk_table: tl.tensor,
    chunks: tl.tensor,
    segment_start: tl.tensor,
    segment_length: tl.tensor,
    decodes: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    L2_HEADS: tl.constexpr,  # how many heads run at one time: few enough for their keys to stay in L2
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    pdl_wait()
    chunk, first_token = find_chunk_tile(chunk_table, chunks, tl.program_id(0) // L2_HEADS, 1, BLOCK_M)
    offset, length, _, position = load_span(chunk_table, chunk)
    origin = sum_contexts(chunk_table, chunk, ALIGNMENT, STRIDE) - segment_start  # the row of its position 0
    head = tl.program_id(1) * L2_HEADS + tl.program_id(0) % L2_HEADS
    # These three are rows of the segment.
    end = origin + context_len(position, tl.minimum(first_token + BLOCK_M, length), STRIDE)
    start, stop = tl.maximum(origin, 0), tl.minimum(end, segment_length)
    if (first_token < 0) | (stop <= start):
        return

    tokens = first_token + tl.arange(0, BLOCK_M)
    row_mask, token_idx = tokens < length, (offset + tokens).to(tl.int64)
    q_ptrs = queries + token_idx[:, None] * QUERY_STRIDE + head * (NOPE_DIM + ROPE_DIM)
    q_nope = tl.load(q_ptrs + tl.arange(0, NOPE_DIM)[None, :], row_mask[:, None], 0.0)
    q_pe = tl.load(q_ptrs + NOPE_DIM + tl.arange(0, ROPE_DIM)[None, :], row_mask[:, None], 0.0)

    out_rows = (token_idx - decodes) * HEADS + head
    offs_d = out_rows[:, None] * V_HEAD_DIM + tl.arange(0, V_HEAD_DIM)[None, :]
    resumes = row_mask & (origin < 0)
    state = (
        tl.load(partial_lse + out_rows, resumes, -float("inf")),
        resumes.to(tl.float32),
        tl.load(partial_out + offs_d, resumes[:, None], 0.0),
    )
    # Every token sees all the keys before the diagonal.
    diagonal = tl.minimum(
        tl.maximum(origin + (position + first_token * STRIDE) // BLOCK_N * BLOCK_N, start), stop
    )
    bounds, last_visible = (start, diagonal, stop), origin + position + tokens[:, None] * STRIDE
    for causal in tl.static_range(2):
        for n_start in range(bounds[causal], bounds[causal + 1], BLOCK_N):
            rows = n_start + tl.arange(0, BLOCK_N)
            kv_ptrs = expanded + (rows[:, None] * HEADS + head) * (NOPE_DIM + V_HEAD_DIM)
            k_pe = tl.load(k_pe_ptr + rows[:, None] * WIDTH + tl.arange(0, ROPE_DIM)[None, :])
            k_nope = tl.load(kv_ptrs + tl.arange(0, NOPE_DIM)[None, :])
            scores = tl.dot(q_nope, tl.trans(k_nope), input_precision="ieee")
            scores = tl.dot(q_pe, tl.trans(k_pe), scores, input_precision="ieee")
            if causal:
                scores = tl.where(rows[None, :] <= last_visible, scores, -float("inf"))
            state = update_softmax(
                state, scores, tl.load(kv_ptrs + NOPE_DIM + tl.arange(0, V_HEAD_DIM)[None, :]), scale
            )

    m_i, l_i, acc = state
    if stop == end:
        tl.store(output + offs_d, acc / l_i[:, None], row_mask[:, None])
    else:
        tl.store(partial_out + offs_d, acc / l_i[:, None], row_mask[:, None])
        tl.store(partial_lse + out_rows, m_i + tl.log2(l_i), row_mask)


def store_mla_kv(
    queries: Tensor, kv: Tensor, norm_w: Tensor, eps: float, rotary: Rotary, cache: Tensor, batch: Batch
) -> None:
    tokens, heads, _ = queries.shape
    if queries.stride(2) != 1 or kv.stride(1) != 1:
        raise ValueError("a query's channels must lie side by side, and so must a latent's")
    _store_mla_kv_kernel[tokens, 1 + cdiv(heads, _HEAD_BLOCK)](
        queries[..., -rotary.channels :],
        kv,
        norm_w,
        eps,
        rotary.frequencies,
        cache,
        *paging_args(batch),
        queries.stride(0),
        queries.stride(1),
        kv.stride(0),
        PAGE_STRIDE=cache.stride(0),
        PAGE_SIZE=cache.shape[2],
        ENTRY_WIDTH=cache.shape[3],
        KV_LORA_RANK=len(norm_w),
        MSCALE=rotary.magnitude,
        INTERLEAVED=rotary.adjacent,
        PAIRS=rotary.channels // 2,
        HEADS=heads,
        HEAD_BLOCK=_HEAD_BLOCK,
        num_warps=1,
    )


@pdl_kernel
@triton.jit(do_not_specialize=PAGING_ARGS)
def _store_mla_kv_kernel(
    q_pe: tl.tensor,
    kv: tl.tensor,
    norm_w: tl.tensor,
    eps: tl.tensor,
    inv_freq: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    query_stride: tl.tensor,
    head_stride: tl.tensor,
    compressed_stride: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    KV_LORA_RANK: tl.constexpr,
    MSCALE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    """A token's first program stores its cache entry, and the others apply RoPE to its queries."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if tl.program_id(1) > 0:
        heads = (tl.program_id(1) - 1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        ptrs = q_pe + token * query_stride + heads * head_stride
        x1, x2 = load_pairs(ptrs, heads < HEADS, PAIRS, INTERLEAVED)
        x1, x2 = rotate_pairs(x1, x2, position, inv_freq, MSCALE, PAIRS)
        store_pairs(ptrs, heads < HEADS, x1, x2, PAIRS, INTERLEAVED)
        return

    pages = page_table + tl.load(slots + token) * table_stride
    entry = cache + entry_offset(pages, position, PAGE_STRIDE, PAGE_SIZE, ENTRY_WIDTH)
    source = kv + token * compressed_stride
    offs_d = tl.arange(0, triton.next_power_of_2(KV_LORA_RANK))
    only_head = tl.zeros((1, 1), tl.int32)
    latent = tl.load(source + offs_d, offs_d < KV_LORA_RANK, 0.0)
    w = tl.load(norm_w + offs_d, offs_d < KV_LORA_RANK)
    k1, k2 = load_pairs(source + KV_LORA_RANK + only_head, only_head == 0, PAIRS, INTERLEAVED)
    k1, k2 = rotate_pairs(k1, k2, position, inv_freq, MSCALE, PAIRS)
    store_values(
        entry, rms_normalize(latent, eps, KV_LORA_RANK) * w, offs_d, offs_d < KV_LORA_RANK, ENTRY_WIDTH
    )
    store_pairs(rope_pointers(entry, KV_LORA_RANK) + only_head, only_head == 0, k1, k2, PAIRS, INTERLEAVED)
