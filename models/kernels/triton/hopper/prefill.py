"""Warp-specialized causal prefill attention, over paged KV or a segment of the contexts in a workspace.

A tile is consecutive tokens times a GQA group's heads. The kernel is persistent: each SM has one program, which
takes tile after tile. A producer warp group loads, and each of two or three consumers has 64 of the tile's rows.
A consumer computes one step's softmax while the tensor cores run the PV wgmma of the step before.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.chunk_tiles import (
    CHUNK_ARGS,
    CHUNK_BLOCK,
    aligned_contexts,
    find_context,
    max_chunk_tiles,
)
from crossfeed.models.kernels.triton.hopper import can_use_wgmma
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    WGMMA_M,
    alloc_tile_pairs,
    alloc_tiles,
    arrive,
    arrive_after_copy,
    copy_layout,
    copy_pair_rows,
    copy_rows,
    issue_qk,
    mbarriers,
    stage_of,
    wait,
    wgmma_layout,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import NUM_SMS

_BLOCK_N, _STAGES = gl.constexpr(128), gl.constexpr(2)
_CONSUMERS = {128: 2, 64: 3}  # by head_dim. Small heads have twice the softmax for each wgmma.


class ContextSegment(NamedTuple):
    """One of the `context_segments`: up-projected MLA latents, or a dequantized GQA cache."""

    start: int  # among the rows of all the contexts
    block: int
    partial_out: Tensor
    partial_lse: Tensor
    k_pe: Tensor | None = None  # MLA's: [rows, rope dim]


class _PrefillSpec(NamedTuple):
    """The kernel's compile-time constants."""

    consumers: int  # warp groups
    block_m: int
    head_dim: int  # of a head's own keys, and of its values
    heads: int
    gqa_group: int  # query heads per KV head
    l2_heads: int  # how many KV heads run at one time: few enough for their keys to stay in L2
    rope_dim: int  # further channels of a key, which all heads share
    query_stride: int
    page_stride: int
    head_stride: int
    row_stride: int
    k_pe_stride: int
    page_size: int  # 0 for a segment
    keys_per_thread: int  # consecutive, and all from one page
    block: int  # 0 for pages
    token_stride: int  # as in Batch
    query_stages: int


def is_supported(queries: Tensor, nope_dim: int, v_head_dim: int) -> bool:
    widths = nope_dim, queries.shape[2] - nope_dim, v_head_dim
    return widths in ((64, 0, 64), (128, 0, 128), (128, 64, 128)) and can_use_wgmma(queries)


def prefill_attention(
    queries: Tensor,
    keys: Tensor,
    batch: Batch,
    scale: float,
    output: Tensor,
    segment: ContextSegment | None = None,
) -> None:
    """Fills `output`. `scale` is for a base-2 softmax.

    keys: [pages, kv heads, rows, key | value]. A segment is one page.
    output: [the batch's last tokens, heads, value]
    """
    heads, (_, kv_heads, page_size, _) = queries.shape[1], keys.shape
    width, k_pe = output.shape[2], segment.k_pe if segment else None
    spec = _PrefillSpec(
        consumers=_CONSUMERS[width],
        block_m=_CONSUMERS[width] * WGMMA_M.value,
        head_dim=width,
        heads=heads,
        gqa_group=heads // kv_heads,
        l2_heads=math.gcd(kv_heads, 16),
        rope_dim=0 if k_pe is None else k_pe.shape[1],
        query_stride=queries.stride(0),
        page_stride=0 if segment else keys.stride(0),
        head_stride=keys.stride(1),
        row_stride=keys.stride(2),
        k_pe_stride=0 if k_pe is None else k_pe.stride(0),
        page_size=0 if segment else page_size,
        keys_per_thread=8 if segment else math.gcd(page_size, 8),
        block=segment.block if segment else 0,
        token_stride=batch.stride,
        query_stages=2 if k_pe is None else 1,  # as shared memory allows
    )
    schedule, table = queries.new_empty(4, dtype=torch.int32), batch.chunk_table
    start, length = (segment.start, page_size) if segment else (0, 2**31 - 1)
    _schedule_tiles_kernel[(1,)](
        table,
        len(table),
        start,
        length,
        schedule,
        kv_heads,
        spec.gqa_group,
        spec.block_m,
        spec.block,
        batch.stride,
        num_warps=1,
    )
    _hopper_prefill_kernel[(min(kv_heads * max_chunk_tiles(batch, spec.gqa_group, spec.block_m), NUM_SMS),)](
        queries,
        keys,
        output,
        k_pe,
        *((segment.partial_out, segment.partial_lse) if segment else (None, None)),
        schedule,
        table,
        batch.page_table,
        batch.page_table.stride(0),
        length,
        len(queries) - len(output),
        scale,
        spec,
        num_warps=4,
    )


@pdl_kernel
@triton.jit(do_not_specialize=[*CHUNK_ARGS, "segment_start", "segment_length"])
def _schedule_tiles_kernel(
    chunk_table: tl.tensor,
    chunks: tl.tensor,
    segment_start: tl.tensor,
    segment_length: tl.tensor,
    schedule: tl.tensor,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # 0 for pages
    STRIDE: tl.constexpr,
) -> None:
    """Writes a tile counter of 0, the number of tiles, the segment's first chunk, and that chunk's origin."""
    pdl_wait()
    first_chunk, first_origin, m_tiles = 0, 0, 0
    if ALIGNMENT:
        first_chunk, first_origin = find_context(chunk_table, chunks, segment_start, ALIGNMENT, STRIDE)
        first_origin -= segment_start
    origin = first_origin
    for start in range(first_chunk, chunks, CHUNK_BLOCK):
        offs = start + tl.arange(0, CHUNK_BLOCK)
        lengths = tl.load(chunk_table + 4 * offs + 1, offs < chunks, 0)
        if ALIGNMENT:
            contexts = aligned_contexts(chunk_table, offs, chunks, ALIGNMENT, STRIDE)
            lengths = tl.where(origin + tl.cumsum(contexts) - contexts < segment_length, lengths, 0)
            origin += tl.sum(contexts)
        m_tiles += tl.sum(tl.cdiv(lengths * GQA_GROUP, BLOCK_M))
    tl.store(schedule, 0)
    tl.store(schedule + 1, m_tiles * KV_HEADS)
    tl.store(schedule + 2, first_chunk)
    tl.store(schedule + 3, first_origin)


@gluon.jit(do_not_specialize=["chunk_table", "page_table", "table_stride", "segment_length", "first_output"])
def _hopper_prefill_kernel(
    queries: gl.tensor,
    keys: gl.tensor,
    output: gl.tensor,
    k_pe: gl.tensor,  # None for GQA
    partial_out: gl.tensor,  # these two are None for pages
    partial_lse: gl.tensor,
    schedule: gl.tensor,  # from `_schedule_tiles_kernel`. Its counter counts the tiles after each program's first
    chunk_table: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    segment_length: gl.tensor,
    first_output: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
) -> None:
    # A pipe is a ring of tiles, with each stage's full and empty mbarriers.
    q_smem = alloc_tile_pairs(queries, S.query_stages * S.consumers, WGMMA_M, S.head_dim, S.rope_dim)
    q_pipe = q_smem, mbarriers(S.query_stages, 128 + 1), mbarriers(S.query_stages, S.consumers)
    k_smem = alloc_tile_pairs(queries, _STAGES, _BLOCK_N, S.head_dim, S.rope_dim)
    k_pipe = k_smem, mbarriers(_STAGES, 128), mbarriers(_STAGES, S.consumers)
    v_smem = alloc_tiles(queries, _STAGES, _BLOCK_N, S.head_dim)
    v_pipe = v_smem, mbarriers(_STAGES, 128), mbarriers(_STAGES, S.consumers)
    # Tile ids travel with their queries. An id past the last ends a consumer.
    tile_ids = gl.allocate_shared_memory(gl.int32, [S.query_stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    pipes = q_pipe, k_pipe, v_pipe, tile_ids, mbarriers(S.consumers, 1)

    count, first_chunk, first_origin = gl.load(schedule + 1), gl.load(schedule + 2), gl.load(schedule + 3)
    work = (chunk_table + 4 * first_chunk, 0, first_origin), count, segment_length
    sources = queries, keys, k_pe, page_table, table_stride
    outputs = output, partial_out, partial_lse, first_output
    if S.consumers == 2:
        gl.warp_specialize(
            [
                (_producer, (pipes, work, sources, schedule, S)),
                (_consumer, (pipes, work, outputs, scale, 0, S)),
                (_consumer, (pipes, work, outputs, scale, 1, S)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[224, 224],
        )
    else:
        gl.warp_specialize(
            [
                (_producer, (pipes, work, sources, schedule, S)),
                (_consumer, (pipes, work, outputs, scale, 0, S)),
                (_consumer, (pipes, work, outputs, scale, 1, S)),
                (_consumer, (pipes, work, outputs, scale, 2, S)),
            ],
            worker_num_warps=[4, 4, 4],
            worker_num_regs=[160, 160, 160],
        )


@gluon.jit
def _m_tiles(span: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.load(span + 1) * S.gqa_group, S.block_m)


@gluon.jit
def _advance_to_chunk(tile_id: gl.tensor, chunk: gl.tuple, S: gl.constexpr) -> gl.tuple:
    """Finds a tile's chunk: its span, its first tile's id, and its origin. Tile ids only rise."""
    span, first, origin = chunk
    while tile_id >= first + _m_tiles(span, S) * (S.heads // S.gqa_group):
        first += _m_tiles(span, S) * (S.heads // S.gqa_group)
        if S.block:
            context = gl.load(span + 3) + (gl.load(span + 1) - 1) * S.token_stride + 1
            origin += gl.cdiv(context, S.block) * S.block
        span += 4
    return span, first, origin


@gluon.jit
def _locate_tile(tile_id: gl.tensor, chunk: gl.tuple, segment_length: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """A tile's KV head and first row, where its keys start and end, and its steps within the segment."""
    span, first, origin = chunk
    m_tiles, order = _m_tiles(span, S), (tile_id - first) // S.l2_heads
    kv_head = order // m_tiles * S.l2_heads + (tile_id - first) % S.l2_heads
    m_start = (m_tiles - 1 - order % m_tiles) * S.block_m  # tiles with the most keys come first
    last_token = gl.minimum((m_start + S.block_m - 1) // S.gqa_group, gl.load(span + 1) - 1)
    start, end = gl.maximum(origin, 0), origin + gl.load(span + 3) + last_token * S.token_stride + 1
    steps = gl.maximum(gl.cdiv(gl.minimum(end, segment_length) - start, _BLOCK_N), 1)
    return kv_head, m_start, start, end, steps


@gluon.jit
def _producer(
    pipes: gl.tuple, work: gl.tuple, sources: gl.tuple, counter: gl.tensor, S: gl.constexpr
) -> None:
    q_pipe, k_pipe, v_pipe, tile_ids, _ = pipes
    q_smem, q_full, q_empty = q_pipe
    k_smem, k_full, k_empty = k_pipe
    v_smem, v_full, v_empty = v_pipe
    chunk, count, segment_length = work
    queries, keys, k_pe, page_table, table_stride = sources
    offs_n = gl.arange(0, _BLOCK_N, gl.SliceLayout(1, copy_layout(4, S.keys_per_thread)))
    runs, in_run = offs_n // S.keys_per_thread * S.keys_per_thread, offs_n % S.keys_per_thread

    tile_id, tile_iter, step = gl.program_id(0), 0, 0
    while tile_id < count:
        chunk = _advance_to_chunk(tile_id, chunk, S)
        kv_head, m_start, start, end, steps = _locate_tile(tile_id, chunk, segment_length, S)
        pages = page_table + gl.load(chunk[0] + 2) * table_stride
        head_keys = keys + kv_head.to(gl.int64) * S.head_stride
        for n in range(steps):  # from the last keys to the first
            first = start + (steps - 1 - n) * _BLOCK_N
            kv_mask = offs_n < end - first
            if S.page_size:
                page = gl.load(pages + (first + runs) // S.page_size, runs < end - first, 0)
                rows = (
                    head_keys
                    + page.to(gl.int64) * S.page_stride
                    + (first + runs) % S.page_size * S.row_stride
                )
            else:
                rows = head_keys + (first + runs) * S.row_stride
            rows += in_run * S.row_stride
            wait(k_empty, step - _STAGES)
            copy_rows(stage_of(k_smem[0], step), rows, kv_mask)
            if S.rope_dim:
                k_pe_rows = k_pe + (first + runs) * S.k_pe_stride + in_run * S.k_pe_stride
                copy_rows(stage_of(k_smem[1], step), k_pe_rows, kv_mask)
            arrive_after_copy(k_full, step)
            if n == 0:
                wait(q_empty, tile_iter - S.query_stages)
                _load_queries(q_smem, tile_iter, queries, chunk[0], kv_head, m_start, S)
                _publish_tile(tile_id, tile_ids, q_full, tile_iter)
            wait(v_empty, step - _STAGES)
            copy_rows(stage_of(v_smem, step), rows + S.head_dim, kv_mask)
            arrive_after_copy(v_full, step)
            step += 1
        tile_id, tile_iter = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed"), tile_iter + 1
    wait(q_empty, tile_iter - S.query_stages)
    _publish_tile(tile_id, tile_ids, q_full, tile_iter)
    wait(q_full, tile_iter)


@gluon.jit
def _load_queries(
    q_smem: gl.tuple,
    tile_iter: gl.tensor,
    queries: gl.tensor,
    span: gl.tensor,
    kv_head: gl.tensor,
    m_start: gl.tensor,
    S: gl.constexpr,
) -> None:
    offset, length = gl.load(span), gl.load(span + 1)
    for consumer in range(S.consumers):
        rows = m_start + consumer * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(1, copy_layout(4)))
        tokens, heads = rows // S.gqa_group, kv_head * S.gqa_group + rows % S.gqa_group
        sources = (
            queries + (offset + tokens).to(gl.int64) * S.query_stride + heads * (S.head_dim + S.rope_dim)
        )
        copy_pair_rows(q_smem, tile_iter * S.consumers + consumer, sources, tokens < length)


@gluon.constexpr_function
def _scalar_layout() -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.jit
def _publish_tile(tile_id: gl.tensor, tile_ids: gl.tensor, full: gl.tensor, tile_iter: gl.tensor) -> None:
    stage_of(tile_ids, tile_iter).store(gl.full([1], tile_id, gl.int32, _scalar_layout()))
    arrive_after_copy(full, tile_iter)
    arrive(full, tile_iter)


@gluon.jit
def _next_tile(pipes: gl.tuple, tile_iter: gl.tensor) -> gl.tensor:
    wait(pipes[0][1], tile_iter)
    return gl.max(stage_of(pipes[3], tile_iter).load(_scalar_layout()), 0)


@gluon.jit
def _consumer(
    pipes: gl.tuple,
    work: gl.tuple,
    outputs: gl.tuple,
    scale: gl.tensor,
    CONSUMER: gl.constexpr,
    S: gl.constexpr,
) -> None:
    q_pipe, k_pipe, v_pipe, _, pingpong = pipes
    q_smem, _, q_empty = q_pipe
    k_smem, k_full, k_empty = k_pipe
    v_smem, v_full, v_empty = v_pipe
    chunk, count, segment_length = work
    LAYOUT: gl.constexpr = wgmma_layout(_BLOCK_N)  # of the scores
    tile_iter, step = 0, 0
    tile_id = _next_tile(pipes, tile_iter)
    while tile_id < count:
        chunk = _advance_to_chunk(tile_id, chunk, S)
        kv_head, m_start, start, end, steps = _locate_tile(tile_id, chunk, segment_length, S)
        m_start += CONSUMER * WGMMA_M
        # These count from the first key of the last step, which is taken first.
        position = chunk[2] + gl.load(chunk[0] + 3) - start - (steps - 1) * _BLOCK_N
        rows = m_start + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LAYOUT))
        last_visible = position + rows // S.gqa_group * S.token_stride
        # Only the first few steps need the causal mask.
        masked_steps = gl.cdiv(_BLOCK_N - 1 - position - m_start // S.gqa_group * S.token_stride, _BLOCK_N)

        m_i = gl.full([WGMMA_M], -1e38, gl.float32, gl.SliceLayout(1, LAYOUT))
        acc = gl.full([WGMMA_M, S.head_dim], 0.0, gl.float32, wgmma_layout(S.head_dim))
        wait(k_full, step)
        _pingpong_wait(pingpong, step, CONSUMER)
        pending_qk = issue_qk(q_smem, tile_iter * S.consumers + CONSUMER, k_smem, step)
        arrive(pingpong, CONSUMER + 1)
        scores = warpgroup_mma_wait(0, deps=[pending_qk])
        arrive(k_empty, step)
        p32, m_i, l_i, _alpha = _softmax(_causal_mask(scores, last_visible), m_i, gl.zeros_like(m_i), scale)
        p = _as_operand(p32, v_smem)
        for n in range(1, steps):
            wait(k_full, step + 1)
            wait(v_full, step)
            _pingpong_wait(pingpong, step + 1, CONSUMER)
            pending_qk = issue_qk(q_smem, tile_iter * S.consumers + CONSUMER, k_smem, step + 1)
            pending_pv = warpgroup_mma(p, stage_of(v_smem, step), acc, is_async=True)
            arrive(pingpong, CONSUMER + 1)
            scores = warpgroup_mma_wait(1, deps=[pending_qk])
            arrive(k_empty, step + 1)
            if n < masked_steps:
                scores = _causal_mask(scores, last_visible + n * _BLOCK_N)
            p32, m_i, l_i, alpha = _softmax(scores, m_i, l_i, scale)
            wait(v_full, step)  # long past, but it keeps the assembler from moving the next line up
            acc, p = warpgroup_mma_wait(0, deps=[pending_pv, p])
            arrive(v_empty, step)
            p = _as_operand(p32, v_smem)
            acc *= _by_row(alpha, acc)[:, None]
            step += 1
        arrive(q_empty, tile_iter)
        wait(v_full, step)
        acc = warpgroup_mma(p, stage_of(v_smem, step), acc)
        arrive(v_empty, step)

        if end > start:  # or an earlier segment finished these rows
            _epilogue(outputs, (m_i, l_i, acc), chunk, kv_head, m_start, end <= segment_length, S)
        tile_iter, step = tile_iter + 1, step + 1
        tile_id = _next_tile(pipes, tile_iter)


@gluon.jit
def _pingpong_wait(pingpong: gl.tensor, step: gl.tensor, CONSUMER: gl.constexpr) -> None:
    """Ping-pong scheduling: consumers issue their wgmmas in turn, so that one's run during another's softmax."""
    mbarrier.wait(pingpong.index(CONSUMER), (step + (CONSUMER == 0)) & 1)


@gluon.jit
def _causal_mask(scores: gl.tensor, last_visible: gl.tensor) -> gl.tensor:
    keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    return gl.where(keys[None, :] <= last_visible[:, None], scores, -float("inf"))


@gluon.jit
def _softmax(scores: gl.tensor, m_i: gl.tensor, l_i: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """One online softmax step. Returns the probabilities, the new m_i and l_i, and the rescale factor."""
    m_new = gl.maximum(m_i, gl.max(scores, 1) * scale)
    p, alpha = gl.exp2(scores * scale - m_new[:, None]), gl.exp2(m_i - m_new)
    return p, m_new, l_i * alpha + gl.sum(p, 1), alpha


@gluon.jit
def _as_operand(p: gl.tensor, values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(p.to(values.dtype), gl.DotOperandLayout(0, wgmma_layout(values.shape[2]), 2))


@gluon.jit
def _by_row(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def _epilogue(
    outputs: gl.tuple,
    state: gl.tuple,
    chunk: gl.tuple,
    kv_head: gl.tensor,
    m_start: gl.tensor,
    is_finished: gl.tensor,
    S: gl.constexpr,
) -> None:
    output, partial_out, partial_lse, first_output = outputs
    span, _, origin = chunk
    m_i, l_i, acc = _by_row(state[0], state[2]), _by_row(state[1], state[2]), state[2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    rows = m_start + gl.arange(0, WGMMA_M, BY_ROW)
    tokens, heads = rows // S.gqa_group, kv_head * S.gqa_group + rows % S.gqa_group
    out_rows = (gl.load(span) - first_output + tokens).to(gl.int64) * S.heads + heads
    row_mask = tokens < gl.load(span + 1)
    offs_d = (
        out_rows[:, None] * S.head_dim + gl.arange(0, S.head_dim, gl.SliceLayout(0, acc.type.layout))[None, :]
    )
    if partial_out is not None:  # noqa: SIM102 (this one is decided when compiling)
        if origin < 0:
            prev_lse = gl.load(partial_lse + out_rows, row_mask, 0.0)
            m_new = gl.maximum(m_i, prev_lse)
            alpha, beta = gl.exp2(m_i - m_new), gl.exp2(prev_lse - m_new)
            acc = acc * alpha[:, None] + gl.load(partial_out + offs_d, row_mask[:, None], 0.0) * beta[:, None]
            m_i, l_i = m_new, l_i * alpha + beta
    acc *= (1 / l_i)[:, None]
    if is_finished:
        gl.store(output + offs_d, acc, row_mask[:, None])
    elif partial_out is not None:
        gl.store(partial_out + offs_d, acc, row_mask[:, None])
        gl.store(partial_lse + out_rows, m_i + gl.log2(l_i), row_mask)
