"""Warp-specialized block-FP8 GEMM (W8A8), dense or grouped by expert, as a persistent kernel.

One producer warp loads tiles by TMA, and another their scales by cp.async. Each consumer warp group multiplies 64
rows: a wgmma sums one K block, whose scales are then applied in float32. There is no split-K, so a row's result depends
neither on the tile nor on the other rows.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, ExpertRows, QuantizedInput
from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.triton.act_quant import empty_quantized, quantize_groups
from crossfeed.models.kernels.triton.activation import gated_activation
from crossfeed.models.kernels.triton.hopper import is_hopper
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
from crossfeed.models.kernels.triton.tiles import NUM_SMS, cdiv
from crossfeed.models.quantization.quantized import Quantized

_BLOCK = gl.constexpr(QUANT_GROUP)
_TILE_LAYOUT = gl.NVMMASharedLayout(128, 8)
_PREFETCH_BYTES = gl.constexpr(64 * 1024)  # for each program: what arrives while a small kernel runs
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # by version


@dataclass(frozen=True)
class Fp8Tile:
    consumers: int  # warp groups, of 64 rows each
    width: int  # of a wgmma
    halves: int  # wgmmas side by side. With an activation, they are the gate and the up projection
    k_blocks: int  # in a stage. A single half has all their wgmmas in flight at once
    stages: int  # as many as fit shared memory beside the epilogue's transposition

    @property
    def block_m(self) -> int:
        return self.consumers * int(WGMMA_M.value)

    @property
    def block_n(self) -> int:
        return self.halves * self.width


# The µs that a tile takes for one K block, measured on an H200 with every SM busy.
TILE_MICROSECONDS = {
    Fp8Tile(1, 32, 1, 4, stages=4): 0.18,
    Fp8Tile(1, 64, 1, 4, stages=3): 0.22,
    Fp8Tile(1, 128, 1, 2, stages=4): 0.3,
    Fp8Tile(2, 64, 1, 2, stages=4): 0.315,
    Fp8Tile(2, 128, 1, 1, stages=6): 0.455,
    Fp8Tile(1, 128, 2, 1, stages=5): 0.565,
    Fp8Tile(2, 128, 2, 1, stages=4): 0.83,
}
_TILE_OVERHEAD_MICROSECONDS = 0.3
_PIPELINE_K_BLOCKS = 4  # the time to fill and drain it
_BYTES_PER_MICROSECOND = 4.2e6
_UNHIDDEN_SHARE = 0.15  # of the shorter of loading and multiplying
_ACTIVATION_MICROSECONDS = 3.0  # of a separate kernel, which the widest tiles save


def is_supported(x: QuantizedInput, weight: Quantized) -> bool:
    """TMA needs rows that start at multiples of 16 bytes."""
    return x.is_cuda and x.dtype.itemsize == 2 and weight.values.shape[-1] % 16 == 0 and is_hopper()


@functools.cache
def choose_tile(rows: int, experts: int | None, n: int, k: int, gated: bool) -> Fp8Tile:
    """The tile that should end soonest. With `experts`, `rows` is the number expected over them all."""
    k_blocks = cdiv(k, QUANT_GROUP)

    def microseconds(tile: Fp8Tile) -> float:
        if experts is None:
            m_tiles = cdiv(rows, tile.block_m)
        else:  # counts vary, so an expert's last tile is half empty on average
            m_tiles = min(rows, max(experts, round(rows / tile.block_m + experts / 2)))
        waves = cdiv(m_tiles * cdiv(n, tile.block_n), NUM_SMS)
        activation = _ACTIVATION_MICROSECONDS if gated and not fuses_activation(tile, n) else 0
        multiplying = waves * (TILE_MICROSECONDS[tile] * k_blocks + _TILE_OVERHEAD_MICROSECONDS)
        shorter, longer = sorted((multiplying, min(rows, experts or 1) * n * k / _BYTES_PER_MICROSECOND))
        return longer + _UNHIDDEN_SHARE * shorter + _PIPELINE_K_BLOCKS * TILE_MICROSECONDS[tile] + activation

    return min((tile for tile in TILE_MICROSECONDS if k_blocks % tile.k_blocks == 0), key=microseconds)


def fuses_activation(tile: Fp8Tile, n: int) -> bool:
    """Whether a tile holds the gate and the up projection of a whole quantization group."""
    return (tile.halves, tile.width) == (2, QUANT_GROUP) and n % tile.block_n == 0


def gemm(x: QuantizedInput, weight: Quantized, tile: Fp8Tile, rows: ExpertRows | None, groups: int) -> Tensor:
    output = x.values.new_empty(len(x), weight.values.shape[-2], dtype=x.dtype)
    _launch(x, weight, tile, rows, groups, output, None, SILU)
    return output


def gated_gemm(
    x: QuantizedInput, weight: Quantized, tile: Fp8Tile, rows: ExpertRows, activation: GatedActivation
) -> QuantizedInput:
    """Multiplies by gate | up, and quantizes the activation's result."""
    assert weight.act_quant
    output = empty_quantized(len(x), weight.values.shape[-2] // 2, x.dtype, weight.act_quant, x.values.device)
    _launch(x, weight, tile, rows, 1, output.values, output.scales, activation)
    return output


def _launch(
    x: QuantizedInput,
    weight: Quantized,
    tile: Fp8Tile,
    rows: ExpertRows | None,
    groups: int,
    output: Tensor,
    output_scales: Tensor | None,
    activation: GatedActivation,
) -> None:
    assert weight.act_quant and weight.scales.dtype == torch.float32
    n, k = weight.values.shape[-2:]
    tiles = NUM_SMS if rows else cdiv(len(x), tile.block_m) * cdiv(n, tile.block_n)
    _hopper_fp8_gemm_kernel[(min(tiles, NUM_SMS),)](
        TensorDescriptor.from_tensor(x.values, [WGMMA_M.value, QUANT_GROUP], _TILE_LAYOUT),
        TensorDescriptor.from_tensor(weight.values.view(-1, k), [tile.width, QUANT_GROUP], _TILE_LAYOUT),
        x.scales,
        weight.values,
        weight.scales,
        output,
        output_scales,
        rows.counts if rows else None,
        rows.capacity if rows else len(x),
        *scale_strides(x, rows),
        len(output),
        *activation,
        ROUND_UP=weight.act_quant.pow2_scales,
        DTYPE=tl.bfloat16 if x.dtype == torch.bfloat16 else tl.float16,
        EXPERTS=len(rows.counts) if rows else 1,
        GROUPS=groups,
        N=n,
        K=k,
        CONSUMERS=tile.consumers,
        WIDTH=tile.width,
        HALVES=tile.halves,
        K_BLOCKS=tile.k_blocks,
        STAGES=tile.stages,
        num_warps=4,
        maxnreg=144 if tile.consumers == 1 else 168,  # each consumer then gets 232, and the producer the rest
    )


@gluon.jit
def prefetch_first_tile(
    weights: gl.tensor, rows: gl.tensor, N: gl.constexpr, K: gl.constexpr, TILE: gl.constexpr
) -> None:
    """Starts to bring the beginning of this program's weights into the L2 cache."""
    N_TILES: gl.constexpr = (N + TILE.block_n - 1) // TILE.block_n
    _, _, _, n_tile = locate_tile(gl.program_id(0), None, None, rows, N_TILES, TILE.block_m)
    offs_n = n_tile * TILE.block_n + gl.arange(0, TILE.block_n, gl.BlockedLayout([1], [32], [4], [0]))
    first = (weights + gl.minimum(offs_n, N - 1).to(gl.int64) * K).to(gl.int64)
    size = gl.full_like(offs_n, min(K, _PREFETCH_BYTES // TILE.block_n))
    gl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2;", "=r,l,r", [first, size], gl.int32, False, 1
    )


@pdl_kernel
@gluon.jit(do_not_specialize=["rows", "expert_stride", "row_stride", "group_stride", "output_rows"])
def _hopper_fp8_gemm_kernel(
    x: gl.tensor,  # TMA descriptors, these two
    w: gl.tensor,
    x_scales: gl.tensor,
    weights: gl.tensor,
    w_scales: gl.tensor,
    output: gl.tensor,
    output_scales: gl.tensor,  # None without an activation
    counts: gl.tensor,  # or None
    rows: gl.tensor,  # with `counts`, an expert's capacity
    expert_stride: gl.tensor,  # the three strides are those of `x_scales`
    row_stride: gl.tensor,
    group_stride: gl.tensor,
    output_rows: gl.tensor,
    LIMIT: gl.constexpr,
    ALPHA: gl.constexpr,
    UP_OFFSET: gl.constexpr,
    ROUND_UP: gl.constexpr,
    DTYPE: gl.constexpr,
    EXPERTS: gl.constexpr,
    GROUPS: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    CONSUMERS: gl.constexpr,
    WIDTH: gl.constexpr,
    HALVES: gl.constexpr,
    K_BLOCKS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    TILE: gl.constexpr = _tile(CONSUMERS, WIDTH, HALVES, K_BLOCKS, STAGES)
    if counts is None:
        prefetch_first_tile(weights, rows, N, K, TILE)
    pdl_wait()
    SLOTS: gl.constexpr = TILE.stages * TILE.k_blocks
    pipe = (
        gl.allocate_shared_memory(x.dtype, [SLOTS * TILE.consumers, WGMMA_M, _BLOCK], x.layout),
        gl.allocate_shared_memory(w.dtype, [SLOTS * TILE.halves, TILE.width, _BLOCK], w.layout),
        alloc_vectors(SLOTS * TILE.consumers, WGMMA_M),
        alloc_vectors(SLOTS * TILE.halves, WGMMA_M),  # a weight's scale is repeated for each row
        mbarriers(TILE.stages, 32 + 1),  # full
        mbarriers(TILE.stages, TILE.consumers),  # empty
    )
    tl.debug_barrier()
    GATED: gl.constexpr = output_scales is not None
    SHAPE: gl.constexpr = _shape(EXPERTS, GROUPS, N, K, GATED, LIMIT, ALPHA, UP_OFFSET, ROUND_UP, DTYPE)
    scales = x_scales, w_scales, expert_stride, row_stride, group_stride
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    if TILE.consumers == 1:
        gl.warp_specialize(
            [
                (_consumer, (pipe, counts, rows, output, output_scales, output_rows, FIRST, SHAPE, TILE)),
                (_tile_producer, (pipe, counts, rows, x, w, SHAPE, TILE)),
                (_scale_producer, (pipe, counts, rows, scales, SHAPE, TILE)),
            ],
            worker_num_warps=[1, 1],
            worker_num_regs=[56, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (pipe, counts, rows, output, output_scales, output_rows, FIRST, SHAPE, TILE)),
                (_consumer, (pipe, counts, rows, output, output_scales, output_rows, SECOND, SHAPE, TILE)),
                (_tile_producer, (pipe, counts, rows, x, w, SHAPE, TILE)),
                (_scale_producer, (pipe, counts, rows, scales, SHAPE, TILE)),
            ],
            worker_num_warps=[4, 1, 1],
            worker_num_regs=[232, 40, 40],
        )


@dataclass(frozen=True)
class _GemmShape:
    """The kernel's constants, as its partitions take them."""

    experts: int
    groups: int
    n: int
    k: int
    gated: bool
    limit: float
    alpha: float
    up_offset: float
    round_up: bool
    dtype: tl.dtype

    @property
    def k_blocks(self) -> int:
        return cdiv(self.k, QUANT_GROUP)


@gluon.constexpr_function
def _shape(*constants: Any) -> _GemmShape:
    return _GemmShape(*map(gl.constexpr, constants))


@gluon.constexpr_function
def _tile(*sizes: int) -> Fp8Tile:
    return Fp8Tile(*map(gl.constexpr, sizes))


@gluon.jit
def load_counts(counts: gl.tensor, EXPERTS: gl.constexpr) -> gl.tuple:
    """Every warp holds all the counts. They are loaded again for each tile, since the registers are all in use."""
    SIZE: gl.constexpr = triton.next_power_of_2(EXPERTS)
    LAYOUT: gl.constexpr = gl.BlockedLayout([(SIZE + 31) // 32], [32], [gl.num_warps()], [0])
    offs_e = gl.arange(0, SIZE, LAYOUT)
    return gl.load(counts + offs_e, offs_e < EXPERTS, 0), offs_e


@gluon.jit
def total_tiles(
    counts: gl.tensor, rows: gl.tensor, EXPERTS: gl.constexpr, N_TILES: gl.constexpr, BLOCK_M: gl.constexpr
) -> gl.tensor:
    """`count_tiles` with `counts` in memory, or None for one matrix of `rows` rows."""
    if counts is None:
        tiles = gl.cdiv(rows, BLOCK_M) * N_TILES
    else:
        tiles = count_tiles(load_counts(counts, EXPERTS)[0], N_TILES, BLOCK_M)
    return tiles


@gluon.jit
def find_tile(
    tile: gl.tensor,
    counts: gl.tensor,
    rows: gl.tensor,
    EXPERTS: gl.constexpr,
    N_TILES: gl.constexpr,
    BLOCK_M: gl.constexpr,
) -> gl.tuple:
    """`locate_tile` with `counts` in memory, or None."""
    offs_e = None
    if counts is not None:
        counts, offs_e = load_counts(counts, EXPERTS)
    return locate_tile(tile, counts, offs_e, rows, N_TILES, BLOCK_M)


@gluon.jit
def _total_tiles(counts: gl.tensor, rows: gl.tensor, SHAPE: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    return total_tiles(
        counts, rows, SHAPE.experts, (SHAPE.n + TILE.block_n - 1) // TILE.block_n, TILE.block_m
    )


@gluon.jit
def _locate(
    tile: gl.tensor, counts: gl.tensor, rows: gl.tensor, SHAPE: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    """A tile's expert, its first row, the end of the expert's rows, and the first output of its first half."""
    N_TILES: gl.constexpr = (SHAPE.n + TILE.block_n - 1) // TILE.block_n
    expert, first_row, end_row, n_tile = find_tile(tile, counts, rows, SHAPE.experts, N_TILES, TILE.block_m)
    return expert, first_row, end_row, n_tile * (TILE.width if SHAPE.gated else TILE.block_n)


@gluon.jit
def _slot(step: gl.tensor, block: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """Where in the rings a step's K block lies."""
    return stage_index(step, TILE.stages) * TILE.k_blocks + block


@gluon.jit
def _first_x_block(first_n: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """Where in a row of `x` the inputs of these outputs' group begin."""
    return first_n // (SHAPE.n // SHAPE.groups) * SHAPE.k_blocks if SHAPE.groups > 1 else 0


@gluon.jit
def _tile_producer(
    pipe: gl.tuple,
    counts: gl.tensor,
    rows: gl.tensor,
    x: gl.tensor,
    w: gl.tensor,
    SHAPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    x_tiles, w_tiles, _, _, full, empty = pipe
    HALF_STRIDE: gl.constexpr = SHAPE.n // 2 if SHAPE.gated else TILE.width
    step = 0
    for tile in range(gl.program_id(0), _total_tiles(counts, rows, SHAPE, TILE), gl.num_programs(0)):
        expert, first_row, _end_row, first_n = _locate(tile, counts, rows, SHAPE, TILE)
        w_row, x_column = expert * SHAPE.n + first_n, _first_x_block(first_n, SHAPE) * _BLOCK
        for k_start in range(0, SHAPE.k_blocks * _BLOCK, TILE.k_blocks * _BLOCK):
            wait(empty, step - TILE.stages)
            barrier = stage_of(full, step)
            mbarrier.expect(barrier, TILE.k_blocks * (TILE.block_m + TILE.block_n) * _BLOCK)
            for block in gl.static_range(TILE.k_blocks):
                slot, k = _slot(step, block, TILE), k_start + block * _BLOCK
                for half in gl.static_range(TILE.halves):
                    tma_load(
                        w, [w_row + half * HALF_STRIDE, k], barrier, w_tiles.index(slot * TILE.halves + half)
                    )
                for consumer in gl.static_range(TILE.consumers):
                    x_tile = x_tiles.index(slot * TILE.consumers + consumer)
                    tma_load(x, [first_row + consumer * WGMMA_M, x_column + k], barrier, x_tile)
            step += 1


@gluon.jit
def _scale_producer(
    pipe: gl.tuple,
    counts: gl.tensor,
    rows: gl.tensor,
    scales: gl.tuple,
    SHAPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    _, _, x_ring, w_ring, full, empty = pipe
    x_scales, w_scales, expert_stride, row_stride, group_stride = scales
    N_BLOCKS: gl.constexpr = (SHAPE.n + _BLOCK - 1) // _BLOCK
    HALF_STRIDE: gl.constexpr = SHAPE.n // 2 if SHAPE.gated else TILE.width
    offs_m, step = gl.arange(0, WGMMA_M, gl.BlockedLayout([1], [32], [1], [0])), 0
    for tile in range(gl.program_id(0), _total_tiles(counts, rows, SHAPE, TILE), gl.num_programs(0)):
        expert, first_row, end_row, first_n = _locate(tile, counts, rows, SHAPE, TILE)
        first_scales = x_scales + expert * expert_stride + _first_x_block(first_n, SHAPE) * group_stride
        for k_start in range(0, SHAPE.k_blocks, TILE.k_blocks):
            wait(empty, step - TILE.stages)
            for block in gl.static_range(TILE.k_blocks):
                slot, k = _slot(step, block, TILE), k_start + block
                for half in gl.static_range(TILE.halves):
                    w_row = expert * N_BLOCKS + gl.minimum(
                        (first_n + half * HALF_STRIDE) // _BLOCK, N_BLOCKS - 1
                    )
                    w_scale = w_scales + w_row * SHAPE.k_blocks + k + gl.zeros_like(offs_m)
                    copy_vector(w_ring.index(slot * TILE.halves + half), w_scale, None)
                for consumer in gl.static_range(TILE.consumers):
                    x_rows = first_row + consumer * WGMMA_M + offs_m
                    x_scale = first_scales + k * group_stride + x_rows * row_stride
                    copy_vector(x_ring.index(slot * TILE.consumers + consumer), x_scale, x_rows < end_row)
            arrive_after_copy(full, step)
            step += 1


@gluon.jit
def _consumer(
    pipe: gl.tuple,
    counts: gl.tensor,
    rows: gl.tensor,
    output: gl.tensor,
    output_scales: gl.tensor,
    output_rows: gl.tensor,
    CONSUMER: gl.constexpr,
    SHAPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = SHAPE.k_blocks // TILE.k_blocks
    for tile in range(gl.program_id(0), _total_tiles(counts, rows, SHAPE, TILE), gl.num_programs(0)):
        _, first_row, end_row, first_n = _locate(tile, counts, rows, SHAPE, TILE)
        first_row += CONSUMER * WGMMA_M
        # Triton 3.6 drops a loop-carried value that only bounds an inner loop, so this is no running sum.
        first_step = tile // gl.num_programs(0) * STEPS
        if CONSUMER > 0 and first_row >= end_row:  # it leaves the tensor cores to the other consumer
            for step in range(first_step, first_step + STEPS):
                wait(pipe[4], step)
                arrive(pipe[5], step)
        else:
            left, right = _mainloop(pipe, first_step, STEPS, CONSUMER, TILE)
            if SHAPE.gated:
                gate, up = left.to(SHAPE.dtype), right.to(SHAPE.dtype)
                gated = gated_activation(gate, up, SHAPE.limit, SHAPE.alpha, SHAPE.up_offset).to(SHAPE.dtype)
                values, scales = quantize_groups(gated, output.dtype.element_ty, SHAPE.round_up)
                offs_m = first_row + gl.arange(0, WGMMA_M, scales.type.layout)
                gl.store(output_scales + first_n // _BLOCK * output_rows + offs_m, scales, offs_m < end_row)
                _store(output, values, first_row, end_row, first_n, SHAPE.n // 2)
            else:
                _store(output, left.to(SHAPE.dtype), first_row, end_row, first_n, SHAPE.n)
                if TILE.halves == 2:
                    _store(output, right.to(SHAPE.dtype), first_row, end_row, first_n + TILE.width, SHAPE.n)


@gluon.jit
def _mainloop(
    pipe: gl.tuple, first_step: gl.tensor, STEPS: gl.constexpr, CONSUMER: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    """Returns the accumulators of the tile's two halves, [64, width] each."""
    full, empty = pipe[4], pipe[5]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE.width, 32])
    left = gl.zeros([WGMMA_M, TILE.width], gl.float32, LAYOUT)
    right = gl.zeros_like(left)
    for step in range(first_step, first_step + STEPS):
        wait(full, step)
        pending: gl.tuple = ()
        for block in gl.static_range(TILE.k_blocks):
            pending += (_issue(pipe, _slot(step, block, TILE), 0, LAYOUT, CONSUMER, TILE),)
        for block in gl.static_range(TILE.k_blocks):
            scale = _scale(pipe, _slot(step, block, TILE), 0, LAYOUT, CONSUMER, TILE)
            partial = warpgroup_mma_wait(TILE.k_blocks - 1 - block, deps=[pending[block]])
            if TILE.halves == 1 and block == TILE.k_blocks - 1:
                arrive(empty, step)
            left = ordered_fma(partial, scale, left)
        if TILE.halves == 2:
            # This returns at once, but keeps ptxas from overlapping the halves, which would spill.
            wait(full, step)
            second = _issue(pipe, _slot(step, 0, TILE), 1, LAYOUT, CONSUMER, TILE)
            scale = _scale(pipe, _slot(step, 0, TILE), 1, LAYOUT, CONSUMER, TILE)
            partial = warpgroup_mma_wait(0, deps=[second])
            arrive(empty, step)
            right = ordered_fma(partial, scale, right)
    return left, right


@gluon.jit
def ordered_fma(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """a * b + c. It is marked impure, or LLVM would move it past the next wgmma, whose registers it frees."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], gl.float32, False, 1
    )


@gluon.jit
def _issue(
    pipe: gl.tuple,
    slot: gl.tensor,
    HALF: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONSUMER: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tensor:
    x, w = pipe[0].index(slot * TILE.consumers + CONSUMER), pipe[1].index(slot * TILE.halves + HALF)
    zeros = gl.zeros([WGMMA_M, TILE.width], gl.float32, LAYOUT)
    return warpgroup_mma(x, w.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _scale(
    pipe: gl.tuple,
    slot: gl.tensor,
    HALF: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONSUMER: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tensor:
    """The product of a K block's two scales, [64, 1]."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    x_scale = pipe[2].index(slot * TILE.consumers + CONSUMER).load(BY_ROW)
    return (x_scale * pipe[3].index(slot * TILE.halves + HALF).load(BY_ROW))[:, None]


@gluon.jit
def _store(
    output: gl.tensor,
    tile: gl.tensor,
    first_row: gl.tensor,
    end_row: gl.tensor,
    first_n: gl.tensor,
    N: gl.constexpr,
) -> None:
    """Transposes an accumulator, so that each thread stores 16 bytes of a row."""
    VECTOR: gl.constexpr = 128 // tile.dtype.primitive_bitwidth
    LANES: gl.constexpr = min(8, tile.shape[1] // VECTOR)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [4, 1], [1, 0])
    offs_m = first_row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LAYOUT))[:, None]
    offs_n = gl.multiple_of(first_n, 32) + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    mask = (offs_m < end_row) & (offs_n < N)
    gl.store(output + offs_m.to(gl.int64) * N + offs_n, gl.convert_layout(tile, LAYOUT), mask)
