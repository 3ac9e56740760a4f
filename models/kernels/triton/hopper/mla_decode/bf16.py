"""The pipeline for a 16-bit cache. Shared memory holds the queries and two stages of keys."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from crossfeed.models.kernels.triton.hopper.mla_decode.producer import (
    BLOCK_N,
    V_HEAD_DIM,
    mask_rows,
    producer,
)
from crossfeed.models.kernels.triton.hopper.mla_decode.rescale import lagging_max, needs_rescale
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    WGMMA_M,
    alloc_tile_pairs,
    alloc_tiles,
    alloc_vectors,
    arrive,
    arrive_after_copy,
    copy_layout,
    copy_pair_rows,
    issue_qk,
    mbarriers,
    stage_of,
    wait,
    wgmma_layout,
)

_STAGES = gl.constexpr(2)


@gluon.jit
def attend_bf16(
    q_args: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    row_stops: gl.tensor,  # or None
    window_args: gl.tuple,
    cache_args: gl.tuple,
    stats: gl.tensor,
    scale: gl.tensor,
    KEYS: gl.constexpr,
) -> gl.tensor:
    """Returns the accumulator, [heads, 512], and leaves each row's m_i and l_i in `stats`."""
    first_query, query_stride, num_heads = q_args
    q = alloc_tile_pairs(first_query, 1, WGMMA_M, V_HEAD_DIM, KEYS.rope_dim)
    keys = alloc_tile_pairs(first_query, _STAGES, BLOCK_N, V_HEAD_DIM, KEYS.rope_dim)
    # The keys, their mask as 0 or -inf, and each stage's full and empty mbarriers.
    kv_pipe = keys, alloc_vectors(_STAGES, BLOCK_N), mbarriers(_STAGES, 128 + 1), mbarriers(_STAGES, 1)
    # One step's probabilities, the accumulator's rescale factor, and their full mbarrier.
    p_pipe = (
        alloc_tiles(first_query, 1, WGMMA_M, BLOCK_N).index(0),
        alloc_vectors(1, WGMMA_M).index(0),
        mbarriers(1, 1),
    )
    q_full, steps = mbarriers(1, 256), gl.cdiv(stop - start, BLOCK_N)
    tl.debug_barrier()

    heads = gl.arange(0, WGMMA_M, gl.SliceLayout(1, copy_layout(8)))
    copy_pair_rows(q, 0, first_query + heads.to(gl.int64) * query_stride, heads < num_heads)
    arrive_after_copy(q_full, 0)
    return gl.warp_specialize(
        [
            (_pv_consumer, (kv_pipe, p_pipe, steps)),
            (_softmax_consumer, (kv_pipe, p_pipe, steps, q, q_full, row_stops, stats, scale)),
            (producer, (kv_pipe, start, stop, window_args, cache_args, KEYS)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[104, 56],
    )[0]


@gluon.jit
def _softmax_consumer(
    kv_pipe: gl.tuple,
    p_pipe: gl.tuple,
    steps: gl.tensor,
    q: gl.tuple,
    q_full: gl.tensor,
    row_stops: gl.tensor,
    stats: gl.tensor,
    scale: gl.tensor,
) -> None:
    """Computes QK and the online softmax. Leaves each row's m_i and l_i in `stats`."""
    keys, mask_bias, kv_full, kv_empty = kv_pipe
    p_smem, alpha_smem, p_full = p_pipe
    LAYOUT: gl.constexpr = wgmma_layout(BLOCK_N)
    m_i = gl.full([WGMMA_M], -1e38, gl.float32, gl.SliceLayout(1, LAYOUT))
    l_i = gl.zeros_like(m_i)
    wait(q_full, 0)
    for step in range(steps):
        wait(kv_full, step)
        pending, bias = issue_qk(q, 0, keys, step), stage_of(mask_bias, step).load(gl.SliceLayout(0, LAYOUT))
        scores = mask_rows(warpgroup_mma_wait(0, deps=[pending]) * scale + bias[None, :], row_stops, step)
        m_new = lagging_max(m_i, gl.max(scores, 1))
        p, alpha = gl.exp2(scores - m_new[:, None]), gl.exp2(m_i - m_new)
        wait(kv_empty, step - 1)
        p_smem.store(p.to(p_smem.dtype))
        alpha_smem.store(alpha)
        fence_async_shared()
        arrive(p_full, step)
        m_i, l_i = m_new, l_i * alpha + gl.sum(p, 1)
    stats.index(0).store(m_i)
    stats.index(1).store(l_i)


@gluon.jit
def _pv_consumer(kv_pipe: gl.tuple, p_pipe: gl.tuple, steps: gl.tensor) -> gl.tuple:
    keys, _, _, kv_empty = kv_pipe
    p, alpha, p_full = p_pipe
    LAYOUT: gl.constexpr = wgmma_layout(V_HEAD_DIM, 8)
    acc = gl.zeros([WGMMA_M, V_HEAD_DIM], gl.float32, LAYOUT)
    for step in range(steps):
        wait(p_full, step)
        if needs_rescale(alpha):
            acc *= alpha.load(gl.SliceLayout(1, LAYOUT))[:, None]
        acc = warpgroup_mma(p, stage_of(keys[0], step), acc)
        arrive(kv_empty, step)
    return (acc,)
