"""The routed experts' MLPs, as two grouped products and a weighted sum.

A *pair* is a token with one of its choices, numbered `token * top_k + choice`. Both products write one
row per pair, so the sum runs in a fixed order and needs no atomics.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.fp8_gemm import rounds_for_experts
from crossfeed.models.kernels.triton.activation import apply_gate
from crossfeed.models.kernels.triton.dequantize import shape_of, weight_arguments
from crossfeed.models.kernels.triton.fp8_gemm import FP8_TILE, multiply_fp8, round_inputs
from crossfeed.models.kernels.triton.fused_moe_large_m import multiply_for_busy_experts, rows_to_read
from crossfeed.models.kernels.triton.gemm import multiply_weights, quantized_tile
from crossfeed.models.kernels.triton.moe_align import find_pairs, list_pairs, listed_pairs
from crossfeed.models.kernels.triton.mx_gemm import (
    in_unpacking_order,
    microscaled_tile,
    multiply_microscaled,
    unpacking_order,
    values_in_word,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div, has_hoppers_shared_memory, power_of_two
from crossfeed.models.quantization.quantized import Quantized, Weight


class Plan(NamedTuple):
    listed: bool  # whether the pairs are first listed by expert; if not, one tile must hold every token
    gate_up: Tile
    down: Tile
    span: int = 0  # if any, the longest for `multiply_for_busy_experts`


_SMALL_EXPERT = 2**20  # values in its down projection
_PAIRS_TO_SPAN = 2**17  # with fewer, programs that span several tiles would leave processors idle
_SUM_BLOCK = 512
_USUAL_SLACK = 32  # experts over top-k, as in DeepSeek V3


def fused_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    gating: GatedActivation = SILU,
) -> Tensor:
    tokens, top_k = expert_ids.shape
    experts, (hidden_size, width) = len(down), shape_of(down)
    output = hidden.new_empty(tokens, hidden_size)
    if not tokens:
        return output
    expert_ids = expert_ids.contiguous()
    in_word = values_in_word(gate_up, down)
    plan = _plan(
        power_of_two(tokens),
        top_k,
        experts,
        hidden_size * width,
        hidden.itemsize,
        isinstance(down, Quantized),
        in_word,
    )
    lists = list_pairs(expert_ids, experts) if plan.listed else (None, None)

    def product(inputs: Tensor, matrices: Weight, tile: Tile, gating: GatedActivation | None) -> Tensor:
        if rounds_for_experts(matrices, expert_ids):
            return _multiply(
                inputs, matrices, expert_ids, lists, FP8_TILE, gating, 1, round_inputs(inputs, matrices)
            )
        if plan.span and isinstance(matrices, Tensor) and lists[0] is not None:
            return multiply_for_busy_experts(inputs, matrices, *lists, top_k, tile, plan.span, gating)
        return _multiply(inputs, matrices, expert_ids, lists, tile, gating, in_word)

    hidden = in_unpacking_order(hidden.contiguous(), in_word)
    outputs = product(product(hidden, gate_up, plan.gate_up, gating), down, plan.down, None)
    _sum_choices[tokens, ceil_div(hidden_size, _SUM_BLOCK)](
        outputs, expert_ids, weights.contiguous(), output, hidden_size, top_k, _SUM_BLOCK, num_warps=2
    )
    return output


def batched_experts(
    hidden: Tensor, counts: Tensor, gate_up: Weight, down: Weight, gating: GatedActivation = SILU
) -> Tensor:
    """Each row is a token with one choice, and each expert's list is its own rows."""
    (experts, capacity, hidden_size), width = hidden.shape, shape_of(down)[1]
    # The capacity is for the worst case. Tiles are for the usual one, which fills a small part of it.
    usual = power_of_two(ceil_div(capacity, _USUAL_SLACK))
    in_word = values_in_word(gate_up, down)
    plan = _plan(
        max(32, usual * experts),
        1,
        experts,
        hidden_size * width,
        hidden.itemsize,
        isinstance(down, Quantized),
        in_word,
    )
    rows = _row_numbers(experts, capacity, hidden.device)
    pairs, lists = rows.view(-1, 1), (rows, counts)
    inputs = in_unpacking_order(hidden, in_word, counts).view(-1, hidden_size)
    activations = _multiply(inputs, gate_up, pairs, lists, plan.gate_up, gating, in_word)
    return _multiply(activations, down, pairs, lists, plan.down, None, in_word).view_as(hidden)


@functools.cache
def _row_numbers(experts: int, capacity: int, device: torch.device) -> Tensor:
    return torch.arange(experts * capacity, dtype=torch.int32, device=device).view(experts, capacity)


@functools.cache
def _plan(
    tokens: int, top_k: int, experts: int, expert_size: int, itemsize: int, quantized: bool, in_word: int
) -> Plan:
    """Measured on an H200. `tokens` is a power of two."""
    if itemsize == 4:  # exact float32 cannot use the matrix units, and needs small tiles
        tile = Tile(16, 64, 32, 4, 2) if in_word == 1 else Tile(16, 32, 128, 4, 2)
        return Plan(tokens > 16, tile, tile)
    tokens_per_expert = tokens * top_k // experts
    if in_word > 1:
        tile = microscaled_tile(tokens_per_expert, in_word)
        return Plan(tokens > 16, tile, tile)
    if quantized:
        tile = quantized_tile(min(256, power_of_two(2 * tokens_per_expert)))
        return Plan(tokens > 16, tile, tile)
    if tokens_per_expert > (256 if expert_size <= _SMALL_EXPERT else 64):
        tile = Tile(128, 256, 64, 8, 4 if has_hoppers_shared_memory() else 3)
        spans = (
            expert_size <= _SMALL_EXPERT and tokens * top_k >= _PAIRS_TO_SPAN and has_hoppers_shared_memory()
        )
        return Plan(True, tile, tile, 4 if spans else 1)
    if expert_size <= _SMALL_EXPERT:
        return _plan_small_experts(tokens, tokens_per_expert)
    if tokens <= 16:
        return Plan(False, Tile(16, 32, 128, 2, 3), Tile(16, 32, 128, 2, 5))
    if tokens_per_expert < 8:
        return Plan(True, Tile(16, 128, 128, 4, 3), Tile(16, 128, 128, 4, 3))
    return Plan(True, Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 4, 3))


def _plan_small_experts(tokens: int, tokens_per_expert: int) -> Plan:
    if tokens <= 16:
        return Plan(False, Tile(16, 32, 256, 2, 3), Tile(16, 32, 128, 2, 3))
    if tokens <= 64 or tokens_per_expert <= 32:
        return Plan(tokens > 64, Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 4))
    return Plan(True, Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 4, 3))


def _multiply(
    inputs: Tensor,
    matrices: Weight,
    expert_ids: Tensor,
    lists: tuple[Tensor, Tensor] | tuple[None, None],
    tile: Tile,
    gating: GatedActivation | None,
    in_word: int,
    rounded: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """[pairs, out]. The gated product reads one row per token, and the other one row per pair.

    in_word: if above 1, the inputs are in unpacking order, and so is a gated product
    rounded: the inputs in FP8 and their scales, to be multiplied in their place
    """
    tokens, top_k = expert_ids.shape
    experts, (columns, width) = len(matrices), shape_of(matrices)
    output = inputs.new_empty(tokens * top_k, columns // 2 if gating else columns)
    by_pair = lists[0] is None and power_of_two(tokens) * top_k < experts
    row_tiles = min(experts, tokens * top_k) if by_pair or lists[0] is not None else experts
    if lists[0] is not None:  # so far, that counts only each expert's last tile, which may be partly empty
        row_tiles += tokens * top_k // tile.rows
    _grouped_product[(row_tiles * ceil_div(columns, tile.columns),)](
        *(rounded or (inputs, None)),
        output,
        expert_ids,
        *lists,
        tokens if lists[0] is None else lists[0].shape[1],
        *weight_arguments(matrices),
        *(gating or SILU),
        GATED=gating is not None,
        BY_PAIR=by_pair,
        IN_WORD=in_word,
        IN=width,
        OUT=columns,
        TOP_K=top_k,
        EXPERTS=experts,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _grouped_product(
    inputs: tl.tensor,
    input_scales: tl.tensor,  # or None
    output: tl.tensor,
    expert_ids: tl.tensor,
    lists: tl.tensor,  # or None
    counts: tl.tensor,  # or None
    tokens: tl.tensor,  # or the length of a list
    values: tl.tensor,
    scales: tl.tensor,  # or None
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    GATED: tl.constexpr,
    BY_PAIR: tl.constexpr,
    IN_WORD: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    pdl_wait()
    COLUMN_TILES: tl.constexpr = (OUT + COLUMNS - 1) // COLUMNS
    row_tile, column_tile = tl.program_id(0) // COLUMN_TILES, tl.program_id(0) % COLUMN_TILES
    if BY_PAIR:  # there are fewer pairs than experts, so an expert's last pair stands for it
        expert = tl.load(expert_ids + row_tile)
        pairs = find_pairs(expert_ids, expert, tl.arange(0, ROWS), tokens, TOP_K)
        is_idle = (expert < 0) | (tl.max(pairs) != row_tile)
    elif lists is None:
        expert = row_tile
        pairs = find_pairs(expert_ids, expert, tl.arange(0, ROWS), tokens, TOP_K)
        is_idle = tl.max(pairs) < 0
    else:
        expert, pairs = listed_pairs(lists, counts, row_tile, tokens, EXPERTS, ROWS)
        is_idle = expert == EXPERTS
    if is_idle:
        return

    has_pair = pairs[:, None] >= 0
    pairs = pairs[:, None].to(tl.int64)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    # Gate and up rows are read alternately, so that one thread ends up with both halves of a channel.
    if IN_WORD > 1:
        outputs = tl.minimum(columns, OUT - 1)
        if GATED:  # the next product also reads in unpacking order
            outputs = unpacking_order(outputs // 2, IN_WORD) + outputs % 2 * (OUT // 2)
        inputs += (pairs // TOP_K if GATED else pairs) * IN
        sums = multiply_microscaled(
            inputs, has_pair, values, scales, expert.to(tl.int64) * OUT + outputs, IN_WORD, IN, DEPTH
        )
    elif input_scales is None:
        sums = multiply_weights(
            inputs + (pairs // TOP_K if GATED else pairs) * IN,
            has_pair,
            values,
            scales,
            expert.to(tl.int64),
            columns // 2 + columns % 2 * (OUT // 2) if GATED else columns,
            columns < OUT,
            0,
            BLOCK_ROWS,
            BLOCK_COLUMNS,
            OUT,
            IN,
            IN,
            DEPTH,
        )
    else:
        rows, first = rows_to_read(pairs, tokens, TOP_K if GATED else 1), column_tile * COLUMNS
        HALVES: tl.constexpr = 2 if GATED else 1
        matrix = expert.to(tl.int64)
        sums = multiply_fp8(
            inputs, input_scales, rows, values, scales, matrix, first, DEPTH, OUT, IN, HALVES, COLUMNS
        )
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        channels = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        gated = apply_gate(gate, up, LIMIT, ALPHA, UP_OFFSET)
        tl.store(output + pairs * (OUT // 2) + channels, gated, has_pair & (channels < OUT // 2))
    else:
        tl.store(output + pairs * OUT + columns[None, :], sums, has_pair & (columns[None, :] < OUT))


@pdl_kernel
@triton.jit
def _sum_choices(
    outputs: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    total: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    sums = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        # A pair without an expert was never written. Loading it anyway lets all the loads start at once.
        weighted = tl.load(weights + pair) * tl.load(outputs + pair * WIDTH + channels, inside)
        sums += tl.where(tl.load(expert_ids + pair) >= 0, weighted, 0.0)
    tl.store(total + token * WIDTH + channels, sums, inside)
