"""Warp-specialized grouped GEMM of MXFP4 weights and FP8 activations (W4A8), as a persistent kernel.

A and B are swapped: 64 rows of weights are a wgmma's register operand, and an expert's tokens are its N. A producer
warp loads both by TMA. Each consumer warp group expands its weights to E4M3, and applies the activations' scales in
float32 after each K block. There is no split-K, so a row's result depends neither on the tile nor on the other rows.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, ExpertRows, QuantizedInput
from crossfeed.models.kernels.mxfp4 import PackedMxfp4
from crossfeed.models.kernels.triton.hopper.fp8_gemm import load_counts, ordered_fma, tma_load
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    WGMMA_M,
    alloc_vectors,
    arrive,
    arrive_after_copy,
    copy_vector,
    mbarriers,
    stage_index,
    stage_of,
    wait,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tile_scheduler import count_tiles, locate_tile, scale_strides
from crossfeed.models.kernels.triton.tiles import NUM_SMS, next_power_of_2

_BLOCK = gl.constexpr(QUANT_GROUP)
_PAIRS = gl.constexpr(32)  # of rows in a packed block. Each has 32 words, and one word of offsets
_X_LAYOUT, _WORDS_LAYOUT = gl.NVMMASharedLayout(128, 8), gl.NVMMASharedLayout(128, 32)
_REGISTERS_PER_SM = 2**16

# Expands a word to two registers of E4M3. `prmt` looks up four magnitudes at once in a table of eight bytes: FP4's
# magnitudes times 2 ** (offset - 5). $2 is the word, $6 has the offset in a byte, and $10 selects that byte.
_FP4_TO_E4M3 = gl.constexpr("""{
.reg .b32 offset, low, high, codes, first, second, signs;
prmt.b32 offset, $6, 0, $10;
mad.lo.u32 low, offset, 0x08080800, 0x14100800; mad.lo.u32 high, offset, 0x08080808, 0x24201c18;
and.b32 codes, $2, 0x77777777; prmt.b32 first, low, high, codes;
shr.u32 codes, codes, 16; prmt.b32 second, low, high, codes;
shl.b32 signs, $2, 4;
lop3.b32 first, first, $2, 0x80808080, 0xf8; lop3.b32 $1, second, signs, 0x80808080, 0xf8; mov.b32 $0, first;
}""")
_TABLE_EXPONENT = gl.constexpr(5)


class Mxfp4Tile(NamedTuple):
    tokens: int
    consumers: int  # warp groups, of 64 outputs each
    k_blocks: int  # in a stage
    stages: int
    programs_per_sm: int


# By the most rows that an expert may expect. Measured on an H200.
TILES = {
    8: Mxfp4Tile(16, 1, 4, stages=2, programs_per_sm=3),
    32: Mxfp4Tile(32, 2, 2, stages=4, programs_per_sm=2),
    64: Mxfp4Tile(64, 2, 2, stages=6, programs_per_sm=1),
    float("inf"): Mxfp4Tile(128, 2, 2, stages=4, programs_per_sm=1),
}


def choose_tile(rows_per_expert: float) -> Mxfp4Tile:
    return next(tile for most, tile in TILES.items() if rows_per_expert <= most)


def grouped_gemm(x: QuantizedInput, weight: PackedMxfp4, rows: ExpertRows) -> Tensor:
    """[rows, in] -> [rows, out]"""
    experts, n, k = weight.shape
    tile = choose_tile(next_power_of_2(rows.expected) / experts)
    output = x.values.new_empty(len(x), n, dtype=x.dtype)
    threads = tile.programs_per_sm * (tile.consumers + 1) * 128  # the producer counts as a warp group
    registers = min(168, _REGISTERS_PER_SM // threads // 8 * 8)
    pairs = _PAIRS.value
    _hopper_mxfp4_gemm_kernel[(NUM_SMS * tile.programs_per_sm,)](
        TensorDescriptor.from_tensor(x.values, [tile.tokens, QUANT_GROUP], _X_LAYOUT),
        TensorDescriptor.from_tensor(weight.words.view(-1, 32), [tile.k_blocks * pairs, 32], _WORDS_LAYOUT),
        x.scales,
        weight.offsets,
        weight.base_exponents,
        output,
        rows.counts,
        rows.capacity,
        *scale_strides(x, rows),
        EXPERTS=experts,
        N=n,
        K=k,
        CONSUMERS=tile.consumers,
        K_BLOCKS=tile.k_blocks,
        STAGES=tile.stages,
        CONSUMER_REGISTERS=(3 * registers - 40) // 16 * 8,
        num_warps=4,
        maxnreg=registers,
    )
    return output


@pdl_kernel
@gluon.jit(do_not_specialize=["capacity", "expert_stride", "row_stride", "group_stride"])
def _hopper_mxfp4_gemm_kernel(
    x: gl.tensor,  # TMA descriptors, these two
    words: gl.tensor,
    x_scales: gl.tensor,
    offsets: gl.tensor,
    base_exponents: gl.tensor,
    output: gl.tensor,
    counts: gl.tensor,
    capacity: gl.tensor,
    expert_stride: gl.tensor,  # the three strides are those of `x_scales`
    row_stride: gl.tensor,
    group_stride: gl.tensor,
    EXPERTS: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    CONSUMERS: gl.constexpr,
    K_BLOCKS: gl.constexpr,
    STAGES: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
) -> None:
    pdl_wait()
    TOKENS: gl.constexpr = x.block_type.shape[0]
    pipe = (
        gl.allocate_shared_memory(x.dtype, [STAGES * K_BLOCKS, TOKENS, _BLOCK], x.layout),
        alloc_vectors(STAGES, K_BLOCKS * TOKENS),
        gl.allocate_shared_memory(gl.int32, [STAGES * CONSUMERS, K_BLOCKS * _PAIRS, 32], words.layout),
        gl.allocate_shared_memory(
            gl.int32, [STAGES * CONSUMERS, K_BLOCKS * _PAIRS], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
        mbarriers(STAGES, 32 + 1),  # full
        mbarriers(STAGES, CONSUMERS),  # empty
    )
    tl.debug_barrier()
    sources = x, x_scales, words, offsets, expert_stride, row_stride, group_stride
    targets = base_exponents, output
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consumer, (pipe, counts, capacity, targets, FIRST, CONSUMERS, EXPERTS, N, K)),
                (_producer, (pipe, counts, capacity, sources, CONSUMERS, EXPERTS, N, K)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (pipe, counts, capacity, targets, FIRST, CONSUMERS, EXPERTS, N, K)),
                (_consumer, (pipe, counts, capacity, targets, SECOND, CONSUMERS, EXPERTS, N, K)),
                (_producer, (pipe, counts, capacity, sources, CONSUMERS, EXPERTS, N, K)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[CONSUMER_REGISTERS, 40],
        )


@gluon.jit
def _producer(
    pipe: gl.tuple,
    counts: gl.tensor,
    capacity: gl.tensor,
    sources: gl.tuple,
    CONSUMERS: gl.constexpr,
    EXPERTS: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
) -> None:
    x_tiles, x_scale_ring, word_tiles, offset_ring, full, empty = pipe
    x, x_scales, words, offsets, expert_stride, row_stride, group_stride = sources
    STAGES: gl.constexpr = full.shape[0]
    K_BLOCKS: gl.constexpr = x_tiles.shape[0] // STAGES
    TOKENS: gl.constexpr = x_tiles.shape[1]
    N_TILES: gl.constexpr = N // (CONSUMERS * WGMMA_M)
    offs_scale = gl.arange(0, K_BLOCKS * TOKENS, gl.BlockedLayout([1], [32], [1], [0]))
    offs_pair = gl.arange(0, K_BLOCKS * _PAIRS, gl.BlockedLayout([K_BLOCKS], [32], [1], [0]))
    loaded, offs_e = load_counts(counts, EXPERTS)
    step = 0
    for tile in range(gl.program_id(0), count_tiles(loaded, N_TILES, TOKENS), gl.num_programs(0)):
        expert, first_row, end_row, n_tile = locate_tile(tile, loaded, offs_e, capacity, N_TILES, TOKENS)
        rows = gl.minimum(first_row + offs_scale % TOKENS, end_row - 1)
        offs = expert * expert_stride + rows * row_stride + offs_scale // TOKENS * group_stride
        for k in range(0, K // _BLOCK, K_BLOCKS):
            wait(empty, step - STAGES)
            barrier, stage = stage_of(full, step), stage_index(step, STAGES)
            mbarrier.expect(barrier, K_BLOCKS * (TOKENS + CONSUMERS * _PAIRS) * _BLOCK)
            for consumer in gl.static_range(CONSUMERS):
                pair = (((expert * N_TILES + n_tile) * CONSUMERS + consumer) * (K // _BLOCK) + k) * _PAIRS
                tma_load(words, [pair, 0], barrier, word_tiles.index(stage * CONSUMERS + consumer))
                copy_vector(offset_ring.index(stage * CONSUMERS + consumer), offsets + pair + offs_pair, None)
            for block in gl.static_range(K_BLOCKS):
                tma_load(
                    x, [first_row, (k + block) * _BLOCK], barrier, x_tiles.index(stage * K_BLOCKS + block)
                )
            copy_vector(x_scale_ring.index(stage), x_scales + (offs + k * group_stride), None)
            arrive_after_copy(full, step)
            step += 1


@gluon.jit
def _consumer(
    pipe: gl.tuple,
    counts: gl.tensor,
    capacity: gl.tensor,
    targets: gl.tuple,
    CONSUMER: gl.constexpr,
    CONSUMERS: gl.constexpr,
    EXPERTS: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
) -> None:
    base_exponents, output = targets
    TOKENS: gl.constexpr = pipe[0].shape[1]
    STEPS: gl.constexpr = K // _BLOCK // (pipe[0].shape[0] // pipe[4].shape[0])
    N_TILES: gl.constexpr = N // (CONSUMERS * WGMMA_M)
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 32])
    BY_TOKEN: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    loaded, offs_e = load_counts(counts, EXPERTS)
    for tile in range(gl.program_id(0), count_tiles(loaded, N_TILES, TOKENS), gl.num_programs(0)):
        expert, first_row, end_row, n_tile = locate_tile(tile, loaded, offs_e, capacity, N_TILES, TOKENS)
        first_n = (n_tile * CONSUMERS + CONSUMER) * WGMMA_M
        base = gl.load(
            base_exponents + expert * N + first_n + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LAYOUT))
        )
        acc = gl.zeros([WGMMA_M, TOKENS], gl.float32, LAYOUT)
        first_step = tile // gl.num_programs(0) * STEPS  # Triton 3.6 would drop a running sum
        for step in range(first_step, first_step + STEPS):
            acc = _multiply_stage(pipe, step, acc, CONSUMER, CONSUMERS)

        acc *= ((base.to(gl.int32) + _TABLE_EXPONENT) << 23).to(gl.float32, bitcast=True)[:, None]
        offs_n = first_n + gl.arange(0, WGMMA_M, gl.SliceLayout(1, BY_TOKEN))[:, None]
        offs_m = gl.arange(0, TOKENS, gl.SliceLayout(0, BY_TOKEN))[None, :]
        result = gl.convert_layout(acc.to(output.dtype.element_ty), BY_TOKEN)
        gl.store(
            output + first_row.to(gl.int64) * N + (offs_m * N + offs_n), result, offs_m < end_row - first_row
        )


@gluon.jit
def _multiply_stage(
    pipe: gl.tuple,
    step: gl.tensor,
    acc: gl.tensor,
    CONSUMER: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> gl.tensor:
    """Adds a stage's K blocks to `acc`, [64, tokens]. A block is loaded while the one before it is multiplied."""
    x_tiles, x_scale_ring, word_tiles, offset_ring, full, empty = pipe
    K_BLOCKS: gl.constexpr = x_tiles.shape[0] // full.shape[0]
    TOKENS: gl.constexpr = acc.shape[1]
    LAYOUT: gl.constexpr = acc.type.layout
    stage = stage_index(step, full.shape[0])
    words, offsets = (
        word_tiles.index(stage * CONSUMERS + CONSUMER),
        offset_ring.index(stage * CONSUMERS + CONSUMER),
    )
    wait(full, step)
    weights = _expand(words, offsets, 0, LAYOUT)
    for block in gl.static_range(K_BLOCKS):
        x = x_tiles.index(stage * K_BLOCKS + block).permute((1, 0))
        pending = warpgroup_mma(weights, x, gl.zeros_like(acc), use_acc=False, is_async=True)
        if block + 1 < K_BLOCKS:
            weights = _expand(words, offsets, block + 1, LAYOUT)
        scales = x_scale_ring.index(stage).slice(block * TOKENS, TOKENS).load(gl.SliceLayout(0, LAYOUT))
        partial = warpgroup_mma_wait(0, deps=[pending])
        if block + 1 == K_BLOCKS:
            arrive(empty, step)
        acc = ordered_fma(partial, scales[None, :], acc)
    return acc


@gluon.jit
def _expand(
    word_tile: gl.tensor, offset_vector: gl.tensor, BLOCK: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Expands a packed block to a wgmma's operand, [64, 128] in E4M3. No value leaves its thread."""
    BYTES: gl.constexpr = gl.BlockedLayout([1, 8, 4], [8, 4, 1], [4, 1, 1], [2, 1, 0])
    WORDS: gl.constexpr = gl.SliceLayout(2, BYTES)
    words = word_tile.slice(BLOCK * _PAIRS, _PAIRS).load(WORDS)
    nibbles = offset_vector.slice(BLOCK * _PAIRS, _PAIRS).load(gl.SliceLayout(1, WORDS))
    place = gl.arange(0, 32, gl.SliceLayout(0, WORDS))[None, :] & 7  # among a thread's words
    offsets, selectors = nibbles[:, None] >> (place & 1) * 4 & 0x0F0F0F0F, 0x4440 + (place >> 1)
    first, second = gl.inline_asm_elementwise(
        _FP4_TO_E4M3,
        "=r,=r" + ",r" * 12,
        [
            words[:, :, None] + gl.zeros([_PAIRS, 32, 4], gl.int32, BYTES),
            offsets[:, :, None],
            selectors[:, :, None],
        ],
        (gl.float8e4nv, gl.float8e4nv),
        False,
        4,
    )
    # [warp, lane row, lane column, group, row half, byte, column half]
    by_thread = gl.reshape(gl.join(first, second), [4, 8, 4, 4, 2, 4, 2])
    block = gl.reshape(gl.permute(by_thread, (0, 4, 1, 3, 6, 2, 5)), [WGMMA_M, _BLOCK])
    return gl.convert_layout(block, gl.DotOperandLayout(0, LAYOUT, 4), assert_trivial=True)
