"""The pipeline for a packed FP8 cache. Keys stay FP8 in shared memory, which therefore holds four stages.

QK runs on the FP8 tensor cores, with each head's query quantized. RoPE channels stay 16-bit. An FP8 wgmma cannot
transpose the values, so PV is computed transposed: the values are the register operand, widened to float16.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from crossfeed.models.kernels.triton.hopper.mla_decode.producer import (
    BLOCK_N,
    V_HEAD_DIM,
    mask_rows,
    producer,
    window_rows,
)
from crossfeed.models.kernels.triton.hopper.mla_decode.rescale import LOG2_MAX_LAG, lagging_max, needs_rescale
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    WGMMA_M,
    alloc_tile_pairs,
    alloc_tiles,
    alloc_vectors,
    arrive,
    mbarriers,
    reinterpret,
    stage_of,
    wait,
    wgmma_layout,
)
from crossfeed.models.kernels.triton.paged_cache import e4m3_scales, invert_pow2

FP8_STAGES = gl.constexpr(4)
# Pairs of FP8 channels are copied and transposed as 16-bit elements.
_PAIRS = gl.constexpr(V_HEAD_DIM.value // 2)
_FP8_TILE = gl.constexpr(gl.NVMMASharedLayout(128, 8, rank=2))
_QK_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N.value, 32]))
_PV_KEYS = gl.constexpr(16)  # whose values fit the registers beside the accumulators
_LOG2_MAX_P = gl.constexpr(15)  # probabilities are raised to the top of float16's range


@gluon.jit
def attend_fp8(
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
    """As `attend_bf16`. The window must fit the stages."""
    like, steps = q_args[0], gl.cdiv(stop - start, BLOCK_N)
    q = (
        gl.allocate_shared_memory(gl.float8e4nv, [WGMMA_M, V_HEAD_DIM], _FP8_TILE),
        alloc_vectors(1, WGMMA_M).index(0),  # the scales
        mbarriers(1, 1),  # full
    )
    if KEYS.rope_dim:
        q += (alloc_tiles(like, 1, WGMMA_M, KEYS.rope_dim).index(0),)  # type: ignore[assignment]
    keys = alloc_tile_pairs(like, FP8_STAGES, BLOCK_N, _PAIRS, KEYS.rope_dim)
    # The keys, their scales, and each stage's full and empty mbarriers.
    kv_pipe = keys, alloc_vectors(FP8_STAGES, BLOCK_N), mbarriers(FP8_STAGES, 128), mbarriers(FP8_STAGES, 1)
    fp8_keys = reinterpret(keys[0], gl.float8e4nv, [FP8_STAGES, BLOCK_N, V_HEAD_DIM], _FP8_TILE)
    value_halves = reinterpret(keys[0], keys[0].dtype, [2 * FP8_STAGES, BLOCK_N, _PAIRS // 2], keys[0].layout)
    # Two steps' probabilities, the accumulator's rescale factors, and their full mbarriers.
    p_pipe = (
        gl.allocate_shared_memory(gl.float16, [2, WGMMA_M, BLOCK_N], keys[0].layout),
        alloc_vectors(2, WGMMA_M),
        mbarriers(2, 1),
    )
    tl.debug_barrier()
    inputs = q, q_args, fp8_keys, start, stop, window_args
    return gl.warp_specialize(
        [
            (_pv_consumer, (kv_pipe, value_halves, p_pipe, steps, inputs, KEYS)),
            (_softmax_consumer, (kv_pipe, fp8_keys, p_pipe, steps, q, row_stops, stats, scale)),
            (producer, (kv_pipe, start, stop, window_args, cache_args, KEYS)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[104, 56],
    )[0]


@gluon.jit
def _quantize_inputs(kv_pipe: gl.tuple, inputs: gl.tuple, KEYS: gl.constexpr) -> None:
    """Quantizes the queries, and the window's rows into the first stages, while the producer fills the others."""
    q, q_args, fp8_keys, start, stop, window_args = inputs
    first_query, query_stride, num_heads = q_args
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [8, 1], [1, 0])
    offs_m = gl.arange(0, WGMMA_M, gl.SliceLayout(1, LAYOUT))
    q_rows = first_query + offs_m.to(gl.int64) * query_stride
    if KEYS.rope_dim:
        offs_pe = V_HEAD_DIM + gl.arange(0, KEYS.rope_dim, gl.SliceLayout(0, LAYOUT))
        q_pe = gl.load(q_rows[:, None] + offs_pe[None, :], (offs_m < num_heads)[:, None], 0.0)
    _quantize_rows(q[0], q[1], q_rows, offs_m < num_heads)
    if KEYS.rope_dim:
        q[3].store(q_pe)
    fence_async_shared()
    arrive(q[2], 0)
    if KEYS.window:
        for step in range(gl.cdiv(gl.minimum(stop, KEYS.window_keys) - start, BLOCK_N)):
            sources, kv_mask = window_rows(window_args, start + step * BLOCK_N + offs_m, KEYS)
            _quantize_rows(fp8_keys.index(step), kv_pipe[1].index(step), sources, kv_mask)
            fence_async_shared()
            tl.debug_barrier()
            mbarrier.arrive(kv_pipe[2].index(step), count=128)  # in place of the producer's threads


@gluon.jit
def _quantize_rows(tile: gl.tensor, scale_vector: gl.tensor, rows: gl.tensor, mask: gl.tensor) -> None:
    """Loads and quantizes rows of 512 channels. A masked row and its scale become zeros."""
    offs_d = gl.arange(0, V_HEAD_DIM, gl.SliceLayout(0, rows.type.layout.parent))
    x = gl.load(rows[:, None] + offs_d[None, :], mask[:, None], 0.0).to(gl.float32)
    scales, inverse = e4m3_scales(gl.max(gl.abs(x), 1))
    tile.store((x * inverse[:, None]).to(gl.float8e4nv))
    scale_vector.store(gl.where(mask, scales, 0.0))


@gluon.jit
def _softmax_consumer(
    kv_pipe: gl.tuple,
    fp8_keys: gl.tensor,
    p_pipe: gl.tuple,
    steps: gl.tensor,
    q: gl.tuple,
    row_stops: gl.tensor,
    stats: gl.tensor,
    scale: gl.tensor,
) -> None:
    """Computes QK and the online softmax.

    PV needs each probability times its value's scale, so the scale's logarithm joins the score, and m_i follows
    that sum. A masked key's scale is zero, which makes it -inf.
    """
    keys, key_scales, kv_full, kv_empty = kv_pipe
    p_smem, alpha_smem, p_full = p_pipe
    LAYOUT: gl.constexpr = wgmma_layout(BLOCK_N)
    m_i = gl.full([WGMMA_M], -1e38, gl.float32, gl.SliceLayout(1, LAYOUT))
    l_i = gl.zeros_like(m_i)
    wait(q[2], 0)
    q_scale = q[1].load(gl.SliceLayout(1, LAYOUT))[:, None]
    qk = gl.zeros([WGMMA_M, BLOCK_N], gl.float32, _QK_LAYOUT)
    if steps > 0:
        qk = warpgroup_mma_wait(0, deps=[_issue_qk(q[0], fp8_keys, kv_full, 0)])
    for step in range(steps):
        k_scale = stage_of(key_scales, step).load(gl.SliceLayout(0, LAYOUT))[None, :]
        scores = gl.convert_layout(qk, LAYOUT, assert_trivial=True) * q_scale * k_scale
        scores += _log2(k_scale) * (1 / scale)
        if len(keys) == 2:
            scores = warpgroup_mma(q[3], stage_of(keys[1], step).permute((1, 0)), scores, is_async=True)
        # The next block's QK overlaps this softmax. The last block stands in for the one past it.
        next_qk = _issue_qk(q[0], fp8_keys, kv_full, gl.minimum(step + 1, steps - 1))
        if len(keys) == 2:
            scores = warpgroup_mma_wait(1, deps=[scores])
        scores = mask_rows(scores, row_stops, step)
        m_new = lagging_max(m_i, gl.max(scores, 1) * scale - (_LOG2_MAX_P - LOG2_MAX_LAG))
        p, alpha = gl.exp2(scores * scale - m_new[:, None]), gl.exp2(m_i - m_new)
        # The scales are loaded again, to save registers.
        k_scale = stage_of(key_scales, step).load(gl.SliceLayout(0, LAYOUT))[None, :]
        m_i, l_i = m_new, l_i * alpha + gl.sum(p * invert_pow2(k_scale), 1)
        wait(kv_empty, step - 2)
        stage_of(p_smem, step).store(p.to(gl.float16))
        stage_of(alpha_smem, step).store(alpha)
        fence_async_shared()
        arrive(p_full, step)
        qk = warpgroup_mma_wait(0, deps=[next_qk])
    stats.index(0).store(m_i)
    stats.index(1).store(l_i)


@gluon.jit
def _issue_qk(q: gl.tensor, fp8_keys: gl.tensor, kv_full: gl.tensor, step: gl.tensor) -> gl.tensor:
    wait(kv_full, step)
    zeros = gl.zeros([WGMMA_M, BLOCK_N], gl.float32, _QK_LAYOUT)
    return warpgroup_mma(q, stage_of(fp8_keys, step).permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _log2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def _pv_consumer(
    kv_pipe: gl.tuple,
    value_halves: gl.tensor,
    p_pipe: gl.tuple,
    steps: gl.tensor,
    inputs: gl.tuple,
    KEYS: gl.constexpr,
) -> gl.tuple:
    """Has four accumulators, [channels, heads]: the even and the odd channels of each half of the values."""
    _quantize_inputs(kv_pipe, inputs, KEYS)
    p_smem, alpha_smem, p_full = p_pipe
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, WGMMA_M, 16])
    zeros = gl.zeros([_PAIRS // 2, WGMMA_M], gl.float32, LAYOUT)
    left, right = (zeros, zeros), (zeros, zeros)
    for step in range(steps):
        wait(p_full, step)
        if needs_rescale(stage_of(alpha_smem, step)):
            alpha = stage_of(alpha_smem, step).load(gl.SliceLayout(0, LAYOUT))[None, :]
            left, right = (left[0] * alpha, left[1] * alpha), (right[0] * alpha, right[1] * alpha)
        p = stage_of(p_smem, step)
        lefts, rights = stage_of(value_halves, 2 * step), stage_of(value_halves, 2 * step + 1)
        # One half's values are loaded and widened while the other's wgmmas run.
        pairs = _load_pairs(lefts, 0, LAYOUT)
        for first in gl.static_range(0, BLOCK_N, _PV_KEYS):
            left = _issue_pv(left, pairs, p, first)
            pairs = _load_pairs(rights, first, LAYOUT)
            if first:
                right = warpgroup_mma_wait(2, deps=[right[0], right[1]])
            right = _issue_pv(right, pairs, p, first)
            if first + _PV_KEYS < BLOCK_N:
                pairs = _load_pairs(lefts, first + _PV_KEYS, LAYOUT)
            left = warpgroup_mma_wait(2, deps=[left[0], left[1]])
        right = warpgroup_mma_wait(0, deps=[right[0], right[1]])
        arrive(kv_pipe[3], step)
    acc = gl.join(gl.join(left[0], left[1]), gl.join(right[0], right[1]))  # [pairs, heads, parity, half]
    return (gl.reshape(gl.permute(acc, (1, 3, 0, 2)), (WGMMA_M, V_HEAD_DIM)),)


@gluon.jit
def _load_pairs(values: gl.tensor, FIRST: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Loads some keys' values transposed, as [pairs of channels, keys]."""
    return values.slice(FIRST, _PV_KEYS).permute((1, 0)).load(gl.DotOperandLayout(0, LAYOUT, 2))


@gluon.jit
def _issue_pv(accs: gl.tuple, pairs: gl.tensor, p: gl.tensor, FIRST: gl.constexpr) -> gl.tuple:
    """Widens the pairs' even and odd channels, and issues a wgmma for each."""
    even, odd = gl.inline_asm_elementwise(
        """{
        .reg .b32 sorted; .reg .b16 even, odd;
        prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd;
        }""",
        "=r,=r,r",
        [pairs],
        (gl.float16, gl.float16),
        True,
        2,
    )
    p_t = p.slice(FIRST, pairs.shape[1], dim=1).permute((1, 0))
    return warpgroup_mma(even, p_t, accs[0], is_async=True), warpgroup_mma(odd, p_t, accs[1], is_async=True)
