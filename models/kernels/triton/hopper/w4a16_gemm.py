"""Warp-specialized GEMM of NVFP4, MXFP4 or INT4 weights and bfloat16 activations (W4A16), as a persistent kernel.

A and B are swapped, and the inputs are in unpacking order, as in `mx_gemm`. The weights keep their stored layout. A
producer loads them by TMA, and gathers the tokens. Each consumer warp group unpacks 32 rows of a matrix's first half
and 32 of its second, so a thread has both the gate and the up of a channel.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.triton.activation import gated_activation
from crossfeed.models.kernels.triton.hopper import can_use_wgmma
from crossfeed.models.kernels.triton.hopper.fp8_gemm import find_tile, tma_load, total_tiles
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    WGMMA_M,
    alloc_tiles,
    arrive,
    arrive_after_copy,
    copy_layout,
    copy_rows,
    copy_vector,
    mbarriers,
    stage_index,
    wait,
    wgmma_layout,
)
from crossfeed.models.kernels.triton.mx_gemm import (
    ACC_EXPONENT,
    FP4_TO_BFLOAT16,
    join_unpacked,
    mx_pack_factor,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import NUM_SMS, cdiv, next_power_of_2
from crossfeed.models.kernels.triton.w4a16_gemm import INT4_TO_BFLOAT16
from crossfeed.models.quantization.quantized import Encoding, Quantized

_BLOCK_K = gl.constexpr(256)  # a row then has 128 bytes in a stage, which keeps DRAM efficient
_SLICE_K = gl.constexpr(64)  # columns that are unpacked at once. One 32-bit word has all their scales
_SLICES = gl.constexpr(_BLOCK_K.value // _SLICE_K.value)
_ROWS = gl.constexpr(WGMMA_M.value // 2)  # that a consumer has of each half
_PACK = gl.constexpr(4)  # values in a 16-bit word
_WORDS_LAYOUT = gl.NVMMASharedLayout(128, 16)
_BY_WORD = gl.constexpr(gl.BlockedLayout([1, 2], [8, 4], [4, 1], [1, 0]))  # as a wgmma's operand has them
_BY_TOKEN = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_PRODUCER_REGISTERS = gl.constexpr(64)

# Each turns two scales, widened to 16 bits, into the factors of `FP4_TO_BFLOAT16`: scale * 2 ** 62.
# With its bits moved into a bfloat16, an E4M3 is 2 ** 120 too small, and no bfloat16 is as large as 2 ** 182.
_E8M0_TO_FACTOR = gl.constexpr("mad.lo.u32 $0, $1, 0x80, 0x1f001f00;")
_E4M3_TO_FACTOR = gl.constexpr("""{
.reg .b32 bits, root;
shl.b32 bits, $1, 4; and.b32 bits, bits, 0x87f087f0;
mov.b32 root, 0x6d006d00; mul.bf16x2 bits, bits, root; mul.bf16x2 $0, bits, root;
}""")


class W4a16Tile(NamedTuple):
    tokens: int
    consumers: int  # 1 or 4 warp groups, of 64 outputs each
    stages: int


@dataclass(frozen=True)
class _GemmConfig:
    experts: int
    n: int
    k: int
    group_k: int
    int4: bool
    top_k: int
    tokens: int
    consumers: int
    gated: bool
    limit: float  # these three are a `GatedActivation`
    alpha: float
    up_offset: float


@gluon.constexpr_function
def _gemm_config(*constants: float) -> _GemmConfig:
    return _GemmConfig(*map(gl.constexpr, constants))


def is_supported(x: Tensor, weight: Quantized) -> bool:
    if mx_pack_factor(weight) != _PACK.value:
        return False
    (*_, n, k), group_k = weight.shape, weight.block[1]
    by_group = [weight.scales] if weight.zero_points is None else [weight.scales, weight.zero_points]
    return (
        n % (4 * WGMMA_M.value) == k % _BLOCK_K.value == group_k & (group_k - 1) == 0
        and all(k % (4 * group_k // each.itemsize) == 0 for each in by_group)
        and (weight.encoding is Encoding.FP4 or weight.scales.dtype == x.dtype)
        and x.dtype == torch.bfloat16
        and can_use_wgmma(x)
    )


def choose_tile(tokens_per_expert: int, experts: int, n: int) -> W4a16Tile:
    """As measured on an H200. A tile has room for an expert that gets more tokens than the mean."""
    tokens = min(64, max(16, next_power_of_2(2 * tokens_per_expert)))
    if experts * cdiv(tokens_per_expert, tokens) * n // (4 * WGMMA_M.value) < NUM_SMS // 2:
        return W4a16Tile(tokens, consumers=1, stages=4)
    return W4a16Tile(tokens, consumers=4, stages=3 if tokens == 64 else 4)


def w4a16_gemm(
    x: Tensor,
    weight: Quantized,
    tokens_per_expert: int,
    alignment: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    token_ids: int = 0,
    top_k: int = 1,
    activation: GatedActivation | None = None,
) -> Tensor:
    """Returns [token_ids, out], or without `alignment`, [tokens, out] for one matrix.

    x: [tokens, in] with an activation, and otherwise [token_ids, in]; alignment: from `moe_align`
    """
    (*experts, n, k), (sorted_token_ids, _) = weight.shape, alignment
    tile = choose_tile(tokens_per_expert, math.prod(experts), n)
    output = x.new_empty(token_ids or len(x), n // 2 if activation else n)
    words = weight.values.contiguous().view(torch.uint16).view(-1, k // _PACK.value)
    _hopper_w4a16_gemm_kernel[(NUM_SMS,)](
        x,
        TensorDescriptor.from_tensor(
            words, [tile.consumers * _ROWS.value, _BLOCK_K.value // _PACK.value], _WORDS_LAYOUT
        ),
        weight.scales.contiguous(),
        weight.zero_points,
        weight.row_scales,
        output,
        *alignment,
        len(x) if sorted_token_ids is None else sorted_token_ids.shape[1],
        *(activation or SILU),
        GATED=activation is not None,
        EXPERTS=math.prod(experts),
        N=n,
        K=k,
        GROUP_K=weight.block[1],
        INT4=weight.encoding is Encoding.INT4,
        TOP_K=top_k if activation else 1,
        TOKENS=tile.tokens,
        CONSUMERS=tile.consumers,
        STAGES=tile.stages,
        num_warps=4,
    )
    return output


@pdl_kernel
@gluon.jit(do_not_specialize=["capacity"])
def _hopper_w4a16_gemm_kernel(
    x: gl.tensor,
    words: gl.tensor,  # a TMA descriptor
    scales: gl.tensor,
    zero_points: gl.tensor,  # or None
    row_scales: gl.tensor,  # or None
    output: gl.tensor,
    sorted_token_ids: gl.tensor,  # None, with the next, for one matrix
    counts: gl.tensor,
    capacity: gl.tensor,  # the row length of `sorted_token_ids`, or the tokens
    LIMIT: gl.constexpr,
    ALPHA: gl.constexpr,
    UP_OFFSET: gl.constexpr,
    GATED: gl.constexpr,
    EXPERTS: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    GROUP_K: gl.constexpr,
    INT4: gl.constexpr,
    TOP_K: gl.constexpr,
    TOKENS: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    pdl_wait()
    GEMM: gl.constexpr = _gemm_config(
        EXPERTS, N, K, GROUP_K, INT4, TOP_K, TOKENS, CONSUMERS, GATED, LIMIT, ALPHA, UP_OFFSET
    )
    ROWS: gl.constexpr = CONSUMERS * _ROWS
    x_tiles = alloc_tiles(x, STAGES, TOKENS, _BLOCK_K)
    by_group, group_tiles = (scales,), (_alloc_group_tiles(scales, STAGES, ROWS, GROUP_K),)
    if zero_points is not None:
        by_group += (zero_points,)  # type: ignore[assignment]
        group_tiles += (_alloc_group_tiles(zero_points, STAGES, ROWS, GROUP_K),)  # type: ignore[assignment]
    pipe = (
        x_tiles,
        gl.allocate_shared_memory(words.dtype, [2 * STAGES, ROWS, _BLOCK_K // _PACK], words.layout),
        group_tiles,
        mbarriers(STAGES, 128 + 1),  # full
        mbarriers(STAGES, CONSUMERS),  # empty
    )
    tl.debug_barrier()
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consumer, (pipe, sorted_token_ids, counts, capacity, row_scales, output, 0, GEMM)),
                (_producer, (pipe, sorted_token_ids, counts, capacity, x, words, by_group, GEMM)),
            ],
            worker_num_warps=[4],
            worker_num_regs=[_PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (pipe, sorted_token_ids, counts, capacity, row_scales, output, 0, GEMM)),
                (_consumer, (pipe, sorted_token_ids, counts, capacity, row_scales, output, 1, GEMM)),
                (_consumer, (pipe, sorted_token_ids, counts, capacity, row_scales, output, 2, GEMM)),
                (_consumer, (pipe, sorted_token_ids, counts, capacity, row_scales, output, 3, GEMM)),
                (_producer, (pipe, sorted_token_ids, counts, capacity, x, words, by_group, GEMM)),
            ],
            worker_num_warps=[4, 4, 4, 4],
            worker_num_regs=[104, 104, 104, _PRODUCER_REGISTERS],
        )


@gluon.constexpr_function
def _columns_per_word(items: gl.pointer_type, group_k: int) -> int:
    """Scales and zero points are copied as 32-bit words, the least that cp.async takes."""
    return int(32 // items.element_ty.primitive_bitwidth * group_k)


@gluon.jit
def _alloc_group_tiles(
    items: gl.tensor, STAGES: gl.constexpr, ROWS: gl.constexpr, GROUP_K: gl.constexpr
) -> gl.tensor:
    WORDS: gl.constexpr = max(1, _BLOCK_K // _columns_per_word(items.dtype, GROUP_K))
    return gl.allocate_shared_memory(
        gl.uint32, [2 * STAGES, ROWS, WORDS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )


@gluon.jit
def _total_tiles(counts: gl.tensor, capacity: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    return total_tiles(counts, capacity, GEMM.experts, GEMM.n // (GEMM.consumers * WGMMA_M), GEMM.tokens)


@gluon.jit
def _load_tile(
    tile: gl.tensor,
    sorted_token_ids: gl.tensor,
    counts: gl.tensor,
    capacity: gl.tensor,
    LAYOUT: gl.constexpr,
    GEMM: gl.constexpr,
) -> gl.tuple:
    """A tile's expert, its first row in each half of the matrix, and its token ids, padded with -1."""
    N_TILES: gl.constexpr = GEMM.n // (GEMM.consumers * WGMMA_M)
    offs_m = gl.arange(0, GEMM.tokens, gl.SliceLayout(1, LAYOUT))
    expert, first, end, n_tile = find_tile(tile, counts, capacity, GEMM.experts, N_TILES, GEMM.tokens)
    if counts is None:
        token_ids = gl.where(first + offs_m < end, first + offs_m, -1)
    else:
        token_ids = gl.load(sorted_token_ids + (first + offs_m), first + offs_m < end, -1)
    return expert, n_tile * GEMM.consumers * _ROWS, token_ids


@gluon.jit
def _producer(
    pipe: gl.tuple,
    sorted_token_ids: gl.tensor,
    counts: gl.tensor,
    capacity: gl.tensor,
    x: gl.tensor,
    words: gl.tensor,
    by_group: gl.tuple,
    GEMM: gl.constexpr,
) -> None:
    x_tiles, word_tiles, group_tiles, full, empty = pipe
    STEPS: gl.constexpr = GEMM.k // _BLOCK_K
    for tile in range(gl.program_id(0), _total_tiles(counts, capacity, GEMM), gl.num_programs(0)):
        expert, first_n, token_ids = _load_tile(
            tile, sorted_token_ids, counts, capacity, copy_layout(4), GEMM
        )
        for block in range(STEPS):
            step, k = tile // gl.num_programs(0) * STEPS + block, block * _BLOCK_K
            stage, row = stage_index(step, full.shape[0]), expert * GEMM.n + first_n
            wait(empty, step - full.shape[0])
            mbarrier.expect(full.index(stage), word_tiles.shape[1] * _BLOCK_K)
            for half in gl.static_range(2):
                target = word_tiles.index(2 * stage + half)
                tma_load(words, [row + half * (GEMM.n // 2), k // _PACK], full.index(stage), target)
            for kind in gl.static_range(len(by_group)):
                _copy_groups(group_tiles[kind], by_group[kind], stage, row, k, GEMM)
            rows = x + (token_ids // GEMM.top_k).to(gl.int64) * GEMM.k + k
            copy_rows(x_tiles.index(stage), rows, token_ids >= 0)
            arrive_after_copy(full, step)


@gluon.jit
def _copy_groups(
    tiles: gl.tensor,
    items: gl.tensor,
    stage: gl.tensor,
    first_row: gl.tensor,
    k: gl.tensor,
    GEMM: gl.constexpr,
) -> None:
    """Copies a stage's scales or zero points."""
    WORDS: gl.constexpr = tiles.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WORDS], [32, 1], [4, 1], [1, 0])
    COLUMNS: gl.constexpr = _columns_per_word(items.dtype, GEMM.group_k)
    rows = first_row + gl.arange(0, tiles.shape[1], gl.SliceLayout(1, LAYOUT))[:, None]
    sources = items.to(gl.pointer_type(gl.uint32)) + rows.to(gl.int64) * (GEMM.k // COLUMNS)
    sources += gl.multiple_of(k // COLUMNS, WORDS) + gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
    for half in gl.static_range(2):
        copy_vector(tiles.index(2 * stage + half), sources + half * (GEMM.n // 2) * (GEMM.k // COLUMNS), None)


@gluon.jit
def _consumer(
    pipe: gl.tuple,
    sorted_token_ids: gl.tensor,
    counts: gl.tensor,
    capacity: gl.tensor,
    row_scales: gl.tensor,
    output: gl.tensor,
    CONSUMER: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = GEMM.k // _BLOCK_K
    for tile in range(gl.program_id(0), _total_tiles(counts, capacity, GEMM), gl.num_programs(0)):
        acc = gl.zeros([WGMMA_M, GEMM.tokens], gl.float32, wgmma_layout(GEMM.tokens))
        for block in range(STEPS):
            step = tile // gl.num_programs(0) * STEPS + block
            acc = _multiply_stage(pipe, step, block, acc, row_scales is not None, CONSUMER, GEMM)
        expert, first_n, token_ids = _load_tile(tile, sorted_token_ids, counts, capacity, _BY_TOKEN, GEMM)
        _store_tile(acc, token_ids, expert, first_n + CONSUMER * _ROWS, row_scales, output, GEMM)


@gluon.jit
def _multiply_stage(
    pipe: gl.tuple,
    step: gl.tensor,
    block: gl.tensor,
    acc: gl.tensor,
    NVFP4: gl.constexpr,
    CONSUMER: gl.constexpr,
    GEMM: gl.constexpr,
) -> gl.tensor:
    """Adds a stage's products to `acc`, [64, tokens]. A slice is unpacked while the last one is multiplied."""
    x_tiles, _, _, full, empty = pipe
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    stage = stage_index(step, full.shape[0])
    wait(full, step)
    for piece in gl.static_range(_SLICES):
        halves = gl.join(
            _unpack(pipe, 2 * stage, block, piece, NVFP4, CONSUMER, GEMM),
            _unpack(pipe, 2 * stage + 1, block, piece, NVFP4, CONSUMER, GEMM),
        )
        by_warp = gl.reshape(halves, [4, 8, _SLICE_K, 2])  # [warp, lane row, column, half]
        weights = gl.reshape(gl.permute(by_warp, (0, 3, 1, 2)), [WGMMA_M, _SLICE_K])
        x = x_tiles.index(stage).slice(piece * _SLICE_K, _SLICE_K, dim=1).permute((1, 0))
        acc = warpgroup_mma(gl.convert_layout(weights, OPERAND, assert_trivial=True), x, acc, is_async=True)
        if piece:
            acc = warpgroup_mma_wait(1 if piece + 1 < _SLICES else 0, deps=[acc])
    arrive(empty, step)
    return acc


@gluon.jit
def _unpack(
    pipe: gl.tuple,
    half: gl.tensor,
    block: gl.tensor,
    PIECE: gl.constexpr,
    NVFP4: gl.constexpr,
    CONSUMER: gl.constexpr,
    GEMM: gl.constexpr,
) -> gl.tensor:
    """Dequantizes one slice of a half, [32, 64], in unpacking order. No value leaves its thread."""
    _, word_tiles, group_tiles, _, _ = pipe
    words = _load_slice(word_tiles, half, PIECE, CONSUMER)
    # Two words share a register, and so a scale.
    pairs = gl.arange(0, words.shape[1], gl.SliceLayout(0, _BY_WORD))[None, :] >> 1
    columns = (block.to(gl.uint32) * _BLOCK_K + PIECE * _SLICE_K) | pairs.to(gl.uint32) * 2 * _PACK
    groups, scales = columns // GEMM.group_k, _load_slice(group_tiles[0], half, PIECE, CONSUMER)
    if GEMM.int4:
        scales = _select(scales, 0x1010 + groups % 2 * 0x2222)
        zeros = gl.full(words.shape, 0x4308, gl.uint16, _BY_WORD)
        if len(group_tiles) == 2:
            zeros = _load_slice(group_tiles[1], half, PIECE, CONSUMER)
            zeros = _select(zeros, 0x4040 + groups % 4 * 0x0101, 0x43)
        unpacked = gl.inline_asm_elementwise(
            INT4_TO_BFLOAT16, "=r,=r,=r,=r,r,r,r", [words, scales, zeros], [gl.bfloat16] * 4, True, 2
        )
    else:
        scales = _select(scales, 0x8080 + groups % 4 * 0x1111 if NVFP4 else 0x4040 + groups % 4 * 0x0101)
        factors = gl.inline_asm_elementwise(
            _E4M3_TO_FACTOR if NVFP4 else _E8M0_TO_FACTOR, "=r,r", [scales], gl.uint16, True, 2
        )
        unpacked = gl.inline_asm_elementwise(
            FP4_TO_BFLOAT16, "=r,=r,=r,=r,r,r", [words, factors], [gl.bfloat16] * 4, True, 2
        )
    return join_unpacked(unpacked)


@gluon.jit
def _load_slice(tiles: gl.tensor, half: gl.tensor, PIECE: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tensor:
    """A consumer's words for one slice. A word of scales or zero points may cover several slices."""
    WORDS: gl.constexpr = tiles.shape[2]
    rows = tiles.index(half).slice(CONSUMER * _ROWS, _ROWS)
    return rows.slice(PIECE * WORDS // _SLICES, max(1, WORDS // _SLICES), dim=1).load(_BY_WORD)


@gluon.jit
def _select(items: gl.tensor, selectors: gl.tensor, FILL: gl.constexpr = 0) -> gl.tensor:
    """Permutes each item's bytes into a pair of 16-bit values. Byte 4 is FILL, and byte 8 + i is byte i's sign."""
    fill = gl.full(items.shape, FILL, gl.uint32, items.type.layout)
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $3, $5;", "=r,r,r,r,r,r,r", [items, fill, selectors], gl.uint16, True, 2
    )


@gluon.jit
def _store_tile(
    acc: gl.tensor,
    token_ids: gl.tensor,
    expert: gl.tensor,
    first_n: gl.tensor,
    row_scales: gl.tensor,
    output: gl.tensor,
    GEMM: gl.constexpr,
) -> None:
    TOKENS: gl.constexpr = acc.shape[1]
    WIDTH: gl.constexpr = GEMM.n // 2 if GEMM.gated else GEMM.n
    if not GEMM.int4:
        acc *= 2.0**ACC_EXPONENT
    if row_scales is not None:
        lanes = gl.arange(0, WGMMA_M, gl.SliceLayout(1, acc.type.layout))
        rows = first_n + lanes // 16 * 8 + lanes % 8 + lanes // 8 % 2 * (GEMM.n // 2)
        acc *= gl.load(row_scales + expert * GEMM.n + rows)[:, None]
    halves = gl.split(
        gl.reshape(gl.permute(gl.reshape(acc, [4, 2, 8, TOKENS]), (3, 0, 2, 1)), [TOKENS, _ROWS, 2])
    )
    if GEMM.gated:  # in unpacking order, for the w2 GEMM
        gated = gated_activation(halves[0], halves[1], GEMM.limit, GEMM.alpha, GEMM.up_offset)
        halves = (gl.reshape(gl.permute(gl.reshape(gated, [TOKENS, 8, _PACK]), (0, 2, 1)), [TOKENS, _ROWS]),)
    offs_n = first_n + gl.arange(0, _ROWS, gl.SliceLayout(0, _BY_TOKEN))
    targets = output + token_ids.to(gl.int64)[:, None] * WIDTH + offs_n[None, :]
    for half in gl.static_range(len(halves)):
        result = gl.convert_layout(halves[half].to(output.dtype.element_ty), _BY_TOKEN)
        gl.store(targets + half * (GEMM.n // 2), result, token_ids[:, None] >= 0)
