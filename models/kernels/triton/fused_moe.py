"""Fused MoE: two grouped GEMMs (w13 with the activation, then w2) and a weighted sum.

W8A8 and W4A8 experts work on permuted rows. The others gather theirs by `sorted_token_ids`, where a token id is a
token with one of its experts: `token * top_k + k`. Either way each has an output row of its own, so the sum runs in a
fixed order and needs no atomics.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import ExpertRows, LinearInput, QuantizedInput, unquantized
from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.fused_moe import experts_act_quant
from crossfeed.models.kernels.moe_backend import moe_backend
from crossfeed.models.kernels.mxfp4 import PackedMxfp4
from crossfeed.models.kernels.triton.act_quant import from_fp8, quantize
from crossfeed.models.kernels.triton.activation import gated_activation
from crossfeed.models.kernels.triton.dequantize import weight_arguments, weight_keywords, weight_shape
from crossfeed.models.kernels.triton.fused_moe_large_m import large_m_grouped_gemm
from crossfeed.models.kernels.triton.gemm import gemm_mainloop, quantized_tile
from crossfeed.models.kernels.triton.hopper import w4a16_gemm as hopper
from crossfeed.models.kernels.triton.moe_align import find_token_ids, load_token_tile, moe_align
from crossfeed.models.kernels.triton.moe_permute import moe_permute, moe_sum
from crossfeed.models.kernels.triton.mx_gemm import (
    mx_gemm_mainloop,
    mx_pack_factor,
    mx_tile,
    to_unpacking_order,
    unpacking_order,
)
from crossfeed.models.kernels.triton.mxfp4 import mxfp4_expert_mlp
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, cdiv, has_hopper_smem, next_power_of_2
from crossfeed.models.kernels.triton.w4a16_gemm import int4_gemm_mainloop, nvfp4_gemm_mainloop
from crossfeed.models.quantization.quantized import Quantized, Weight


class MoeKernelConfig(NamedTuple):
    sort_tokens: bool  # whether `moe_align` runs first; if not, one tile must hold every token
    w13: Tile
    w2: Tile
    n_tiles: int = 0  # if nonzero, `large_m_grouped_gemm` runs, with up to this many N tiles per program
    tokens_per_expert: int = 0  # if nonzero, Hopper's W4A16 kernel runs where it can


_SMALL_EXPERT = 2**20  # values in its w2
_MULTI_TILE_MIN_M = 2**17  # with fewer token ids, programs that take several N tiles would leave SMs idle
_HOPPER_W4A16_M = range(4, 257)  # tokens for each expert
_MAX_VALUES_AT_ONCE = 2**29  # of the experts' outputs. It bounds working memory, however many ranks send rows


def fused_experts(
    hidden: LinearInput,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w13: Weight | PackedMxfp4,
    w2: Weight | PackedMxfp4,
    activation: GatedActivation = SILU,
    expected_ids: int | None = None,
) -> Tensor:
    tokens, top_k = topk_ids.shape
    experts, (hidden_size, _) = len(w2), weight_shape(w2)
    output = topk_ids.new_empty(tokens, hidden_size, dtype=hidden.dtype)
    quant = experts_act_quant(w13, w2)
    rows_per_token = min(top_k, experts) if quant else top_k
    chunk = next_power_of_2(_MAX_VALUES_AT_ONCE // (rows_per_token * hidden_size) + 1) // 2
    topk_ids, hidden = topk_ids.contiguous(), hidden if quant else unquantized(hidden)
    if tokens <= chunk:
        chunks = [(hidden, topk_ids, topk_weights, output)] if tokens else []
    else:
        slices = (slice(start, start + chunk) for start in range(0, tokens, chunk))
        chunks = [(hidden[rows], topk_ids[rows], topk_weights[rows], output[rows]) for rows in slices]
        expected_ids = expected_ids and cdiv(expected_ids * chunk, tokens)
    for rows, ids, weights, sums in chunks:
        if quant:
            alignment = _row_alignment(w13, expected_ids or ids.numel())
            permuted, by_expert, destinations = moe_permute(
                rows, ids, experts, quant, expected_ids, alignment
            )
            outputs = _permuted_expert_mlp(permuted, by_expert, w13, w2, activation)
        else:
            assert isinstance(w13, Weight) and isinstance(w2, Weight)
            destinations = None
            outputs = _gathering_expert_mlp(unquantized(rows), ids, w13, w2, activation, expected_ids)
        moe_sum(outputs, destinations, ids, weights, sums, expected_ids)
    return output


def sum_experts(outputs: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    sums = outputs.new_empty(len(outputs), outputs.shape[2])
    if len(outputs):
        moe_sum(outputs.contiguous(), None, topk_ids.contiguous(), topk_weights, sums, None)
    return sums


def _row_alignment(w13: object, expected: int) -> int:
    return moe_backend(w13.moe_backend).row_alignment(w13, expected) if isinstance(w13, Quantized) else 1


def _permuted_expert_mlp(
    x: QuantizedInput,
    rows: ExpertRows,
    w13: Weight | PackedMxfp4,
    w2: Weight | PackedMxfp4,
    activation: GatedActivation,
) -> Tensor:
    if isinstance(w13, PackedMxfp4) and isinstance(w2, PackedMxfp4):
        return mxfp4_expert_mlp(x, rows, w13, w2, activation)
    assert isinstance(w13, Quantized) and isinstance(w2, Quantized)
    return moe_backend(w13.moe_backend).fp8_expert_mlp(x, rows, w13, w2, activation)


def _gathering_expert_mlp(
    hidden: Tensor,
    topk_ids: Tensor,
    w13: Weight,
    w2: Weight,
    activation: GatedActivation,
    expected_ids: int | None,
) -> Tensor:
    """Returns one row for each token id, [tokens * top_k, hidden]."""
    (tokens, top_k), pack_factor = topk_ids.shape, mx_pack_factor(w13, w2)
    routed_tokens = next_power_of_2(cdiv(expected_ids, top_k) if expected_ids else tokens)
    config = _choose_config(routed_tokens, top_k, hidden, w2, pack_factor)
    # Rows from an all-to-all are always sorted, since there may be more than a tile holds.
    alignment = moe_align(topk_ids, len(w2)) if config.sort_tokens or expected_ids else (None, None)

    def gemm(inputs: Tensor, weights: Weight, tile: Tile, activation: GatedActivation | None) -> Tensor:
        if config.n_tiles and isinstance(weights, Tensor) and alignment[0] is not None:
            return large_m_grouped_gemm(inputs, weights, *alignment, top_k, tile, config.n_tiles, activation)
        return _grouped_gemm(
            inputs, weights, topk_ids, alignment, tile, activation, pack_factor, config.tokens_per_expert
        )

    hidden = to_unpacking_order(hidden.contiguous(), pack_factor)
    return gemm(gemm(hidden, w13, config.w13, activation), w2, config.w2, None)


def batched_experts(
    hidden: LinearInput,
    counts: Tensor,
    w13: Weight | PackedMxfp4,
    w2: Weight | PackedMxfp4,
    activation: GatedActivation,
    expected_rows: int,
) -> Tensor:
    experts, (hidden_size, _) = len(counts), weight_shape(w2)
    capacity = hidden.shape[1] if isinstance(hidden, Tensor) else len(hidden) // experts
    shape, by_expert = (experts, capacity, hidden_size), ExpertRows(counts, capacity, expected_rows)
    if quant := experts_act_quant(w13, w2):
        x = quantize(hidden.flatten(0, 1), quant, by_expert) if isinstance(hidden, Tensor) else hidden
        return _permuted_expert_mlp(x, by_expert, w13, w2, activation).view(shape)
    assert isinstance(w13, Weight) and isinstance(w2, Weight)
    if not isinstance(hidden, Tensor):
        hidden = from_fp8(hidden.values.view(shape), hidden.scales, hidden.dtype, counts)
    # Each row is a token with top-1 routing, already sorted by expert.
    pack_factor = mx_pack_factor(w13, w2)
    config = _choose_config(max(32, next_power_of_2(expected_rows)), 1, hidden, w2, pack_factor)
    rows = _identity_token_ids(experts, capacity, hidden.device)
    topk_ids, alignment = rows.view(-1, 1), (rows, counts)
    inputs = to_unpacking_order(hidden, pack_factor, counts).view(-1, hidden_size)
    packing = pack_factor, config.tokens_per_expert
    intermediate = _grouped_gemm(inputs, w13, topk_ids, alignment, config.w13, activation, *packing)
    return _grouped_gemm(intermediate, w2, topk_ids, alignment, config.w2, None, *packing).view(shape)


@functools.cache
def _identity_token_ids(experts: int, capacity: int, device: torch.device) -> Tensor:
    return torch.arange(experts * capacity, dtype=torch.int32, device=device).view(experts, capacity)


def _choose_config(tokens: int, top_k: int, hidden: Tensor, w2: Weight, pack_factor: int) -> MoeKernelConfig:
    (n, k), quantized = weight_shape(w2), isinstance(w2, Quantized)
    return _kernel_config(tokens, top_k, len(w2), n * k, hidden.itemsize, quantized, pack_factor)


@functools.cache
def _kernel_config(
    tokens: int, top_k: int, experts: int, expert_size: int, itemsize: int, quantized: bool, pack_factor: int
) -> MoeKernelConfig:
    """Chooses the tiles, as measured on an H200. `tokens` is a power of two."""
    if itemsize == 4:  # exact float32 cannot use the tensor cores, and needs small tiles
        tile = Tile(16, 64, 32, 4, 2) if pack_factor == 1 else Tile(16, 32, 128, 4, 2)
        return MoeKernelConfig(tokens > 16, tile, tile)
    tokens_per_expert = tokens * top_k // experts
    if pack_factor > 1:
        tile = mx_tile(tokens_per_expert, pack_factor)
        is_busy = tokens > 16 and tokens_per_expert in _HOPPER_W4A16_M and pack_factor == 4
        return MoeKernelConfig(tokens > 16, tile, tile, tokens_per_expert=is_busy * tokens_per_expert)
    if quantized:
        tile = quantized_tile(min(256, next_power_of_2(2 * tokens_per_expert)))
        return MoeKernelConfig(tokens > 16, tile, tile)
    if tokens_per_expert > (256 if expert_size <= _SMALL_EXPERT else 64):
        tile = Tile(128, 256, 64, 8, 4 if has_hopper_smem() else 3)
        multi_tile = (
            expert_size <= _SMALL_EXPERT and tokens * top_k >= _MULTI_TILE_MIN_M and has_hopper_smem()
        )
        return MoeKernelConfig(True, tile, tile, 4 if multi_tile else 1)
    if expert_size <= _SMALL_EXPERT:
        return _small_expert_config(tokens, tokens_per_expert)
    if tokens <= 16:
        return MoeKernelConfig(False, Tile(16, 32, 128, 2, 3), Tile(16, 32, 128, 2, 5))
    if tokens_per_expert < 8:
        return MoeKernelConfig(True, Tile(16, 128, 128, 4, 3), Tile(16, 128, 128, 4, 3))
    return MoeKernelConfig(True, Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 4, 3))


def _small_expert_config(tokens: int, tokens_per_expert: int) -> MoeKernelConfig:
    if tokens <= 16:
        return MoeKernelConfig(False, Tile(16, 32, 256, 2, 3), Tile(16, 32, 128, 2, 3))
    if tokens <= 64 or tokens_per_expert <= 32:
        return MoeKernelConfig(tokens > 64, Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 4))
    return MoeKernelConfig(True, Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 4, 3))


def _grouped_gemm(
    inputs: Tensor,
    weights: Weight,
    topk_ids: Tensor,
    alignment: tuple[Tensor, Tensor] | tuple[None, None],
    tile: Tile,
    activation: GatedActivation | None,
    pack_factor: int,
    tokens_per_expert: int = 0,
) -> Tensor:
    """Returns [tokens * top_k, out]. The w13 GEMM reads one row per token, and the w2 GEMM one per token id.

    pack_factor: if above 1, the inputs are in unpacking order, and so is the w13 GEMM's output
    """
    tokens, top_k = topk_ids.shape
    if tokens_per_expert and isinstance(weights, Quantized) and hopper.is_supported(inputs, weights):
        return hopper.w4a16_gemm(
            inputs, weights, tokens_per_expert, alignment, tokens * top_k, top_k, activation
        )
    experts, (n, k) = len(weights), weight_shape(weights)
    output = inputs.new_empty(tokens * top_k, n // 2 if activation else n)
    by_token_id = alignment[0] is None and next_power_of_2(tokens) * top_k < experts
    m_tiles = min(experts, tokens * top_k) if by_token_id or alignment[0] is not None else experts
    if alignment[0] is not None:  # so far, that counts only each expert's last, partly empty tile
        m_tiles += tokens * top_k // tile.block_m
    _fused_moe_kernel[(m_tiles * cdiv(n, tile.block_n),)](
        inputs,
        output,
        topk_ids,
        *alignment,
        tokens if alignment[0] is None else alignment[0].shape[1],
        *weight_arguments(weights),
        *(activation or SILU),
        GATED=activation is not None,
        BY_TOKEN_ID=by_token_id,
        PACK=pack_factor,
        K=k,
        N=n,
        TOP_K=top_k,
        EXPERTS=experts,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **weight_keywords(weights),
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _fused_moe_kernel(
    a: tl.tensor,
    output: tl.tensor,
    topk_ids: tl.tensor,
    sorted_token_ids: tl.tensor,  # or None
    expert_counts: tl.tensor,  # or None
    tokens: tl.tensor,  # or the row length of `sorted_token_ids`
    b: tl.tensor,
    b_scales: tl.tensor,  # or None
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    GATED: tl.constexpr,
    BY_TOKEN_ID: tl.constexpr,
    PACK: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    zero_points: tl.tensor = None,
    row_scales: tl.tensor = None,
    INT4: tl.constexpr = False,
) -> None:
    pdl_wait()
    N_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pid_m, pid_n = tl.program_id(0) // N_TILES, tl.program_id(0) % N_TILES
    if BY_TOKEN_ID:  # there are fewer token ids than experts, so an expert's last one launches its tile
        expert = tl.load(topk_ids + pid_m)
        token_ids = find_token_ids(topk_ids, expert, tl.arange(0, BLOCK_M), tokens, TOP_K)
        is_idle = (expert < 0) | (tl.max(token_ids) != pid_m)
    elif sorted_token_ids is None:
        expert = pid_m
        token_ids = find_token_ids(topk_ids, expert, tl.arange(0, BLOCK_M), tokens, TOP_K)
        is_idle = tl.max(token_ids) < 0
    else:
        expert, token_ids = load_token_tile(sorted_token_ids, expert_counts, pid_m, tokens, EXPERTS, BLOCK_M)
        is_idle = expert == EXPERTS
    if is_idle:
        return

    token_mask = token_ids[:, None] >= 0
    token_ids = token_ids[:, None].to(tl.int64)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    # Gate and up rows are read alternately, so that one thread ends up with both halves of a channel.
    if PACK > 1:
        b_rows = tl.minimum(offs_n, N - 1)
        if GATED:  # the w2 GEMM also reads in unpacking order
            b_rows = unpacking_order(b_rows // 2, PACK) + b_rows % 2 * (N // 2)
        a += (token_ids // TOP_K if GATED else token_ids) * K
        b_rows = expert.to(tl.int64) * N + b_rows
        if INT4:
            acc = int4_gemm_mainloop(a, token_mask, b, b_scales, zero_points, b_rows, GROUP_K, K, BLOCK_K)
        elif row_scales is not None:
            acc = nvfp4_gemm_mainloop(a, token_mask, b, b_scales, row_scales, b_rows, GROUP_K, K, BLOCK_K)
        else:
            acc = mx_gemm_mainloop(a, token_mask, b, b_scales, b_rows, PACK, K, BLOCK_K)
    else:
        acc = gemm_mainloop(
            a + (token_ids // TOP_K if GATED else token_ids) * K,
            token_mask,
            b,
            b_scales,
            expert.to(tl.int64),
            offs_n // 2 + offs_n % 2 * (N // 2) if GATED else offs_n,
            offs_n < N,
            0,
            GROUP_N,
            GROUP_K,
            N,
            K,
            K,
            BLOCK_K,
            zero_points,
            row_scales,
            INT4,
        )
    if GATED:
        gate, up = tl.split(tl.reshape(acc, (BLOCK_M, BLOCK_N // 2, 2)))
        offs_out = pid_n * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        gated = gated_activation(gate, up, LIMIT, ALPHA, UP_OFFSET)
        tl.store(output + token_ids * (N // 2) + offs_out, gated, token_mask & (offs_out < N // 2))
    else:
        tl.store(output + token_ids * N + offs_n[None, :], acc, token_mask & (offs_n[None, :] < N))
