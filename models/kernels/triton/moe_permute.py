"""Permutes tokens into rows that are packed by expert, quantized to FP8, and sums the experts' outputs back.

Rows from an all-to-all may be *sparse*: most chose no local expert. A program then looks at many rows at once,
and works only on those that did.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, ExpertRows, LinearInput, QuantizedInput
from crossfeed.models.kernels.triton.act_quant import empty_quantized, quantize_groups
from crossfeed.models.kernels.triton.moe_align import find_token_ids
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2
from crossfeed.models.quantization.quantized import ActQuant

_COUNT_BLOCK = tl.constexpr(512)  # tokens
_MAX_TOKENS_PER_PROGRAM = tl.constexpr(32)
_GROUPS_PER_PROGRAM = 16
_SUM_BLOCK = 1024


def moe_permute(
    hidden: LinearInput, topk_ids: Tensor, experts: int, quant: ActQuant, expected_ids: int | None
) -> tuple[QuantizedInput, ExpertRows, Tensor]:
    """Returns the packed rows, their counts, and the row of each id that is not -1, [tokens, top_k]."""
    tokens, top_k = topk_ids.shape
    source, scales = (hidden, None) if isinstance(hidden, Tensor) else (hidden.values, hidden.scales)
    width, blocks = source.shape[1], cdiv(tokens, _COUNT_BLOCK.value)
    places, destinations = torch.empty_like(topk_ids), torch.empty_like(topk_ids)
    block_counts, counts = topk_ids.new_empty(blocks, experts), topk_ids.new_empty(experts)
    _count_kernel[experts, blocks](topk_ids, places, block_counts, tokens, top_k, num_warps=8)
    rows = empty_quantized(tokens * min(top_k, experts), width, hidden.dtype, quant, source.device)
    block_groups = min(next_power_of_2(cdiv(width, QUANT_GROUP)), _GROUPS_PER_PROGRAM)
    _permute_kernel[_programs(tokens, expected_ids), cdiv(width, block_groups * QUANT_GROUP)](
        source.contiguous(),
        scales,
        topk_ids,
        places,
        block_counts,
        rows.values,
        rows.scales,
        destinations,
        counts,
        tokens,
        *((0, 0) if scales is None else scales.stride()),
        len(rows.values),
        SPARSE=expected_ids is not None,
        ROUND_UP=quant.pow2_scales,
        WIDTH=width,
        TOP_K=top_k,
        EXPERTS=experts,
        BLOCK_GROUPS=block_groups,
        QUANT_GROUP=QUANT_GROUP,
    )
    return rows, ExpertRows(counts, 0, expected_ids or tokens * top_k), destinations


def moe_sum(
    expert_out: Tensor,
    destinations: Tensor | None,
    topk_ids: Tensor,
    topk_weights: Tensor,
    output: Tensor,
    expected_ids: int | None,
) -> None:
    """Writes each token's weighted sum, in the order of its choices. Without `destinations`, rows are in that order."""
    (tokens, top_k), width = topk_ids.shape, output.shape[1]
    _moe_sum_kernel[_programs(tokens, expected_ids), cdiv(width, _SUM_BLOCK)](
        expert_out,
        destinations,
        topk_ids,
        topk_weights.contiguous(),
        output,
        tokens,
        expected_ids is not None,
        width,
        top_k,
        _SUM_BLOCK,
    )


def _programs(tokens: int, expected_ids: int | None) -> int:
    return min(tokens, max(expected_ids or tokens, cdiv(tokens, _MAX_TOKENS_PER_PROGRAM.value)))


@triton.jit
def _own_tokens(
    topk_ids: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr, SPARSE: tl.constexpr
) -> tl.tensor:
    """The tokens that this program works on, with -1 in the other places."""
    if SPARSE:  # strided, since some back ends put all their real rows first
        own = tl.program_id(0) + tl.arange(0, _MAX_TOKENS_PER_PROGRAM) * tl.num_programs(0)
        offs_k = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
        ids = tl.load(
            topk_ids + own[:, None] * TOP_K + offs_k, (own[:, None] < tokens) & (offs_k < TOP_K), -1
        )
        own = tl.where(tl.max(ids, 1) >= 0, own, -1)
    else:
        own = tl.program_id(0) + tl.arange(0, 1)
    return own


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _count_kernel(
    topk_ids: tl.tensor, places: tl.tensor, block_counts: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr
) -> None:
    """Counts one expert's ids in one block of tokens, and gives each id its place among those."""
    pdl_wait()
    expert, block = tl.program_id(0), tl.program_id(1)
    token_ids = find_token_ids(
        topk_ids, expert, block * _COUNT_BLOCK + tl.arange(0, _COUNT_BLOCK), tokens, TOP_K
    )
    found = (token_ids >= 0).to(tl.int32)
    tl.store(places + token_ids, tl.cumsum(found) - 1, token_ids >= 0)
    tl.store(block_counts + block * tl.num_programs(0) + expert, tl.sum(found))


@triton.jit
def _counts_before(
    block_counts: tl.tensor, block: tl.tensor, blocks: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tuple:
    """Each expert's count in the blocks before `block`, and in all of them."""
    SIZE: tl.constexpr = triton.next_power_of_2(EXPERTS)
    STEP: tl.constexpr = max(1, min(32, 1024 // SIZE))
    offs_e = tl.arange(0, SIZE)[None, :]
    before, total = tl.zeros((STEP, SIZE), tl.int32), tl.zeros((STEP, SIZE), tl.int32)
    for first in range(0, blocks, STEP):
        offs_b = first + tl.arange(0, STEP)[:, None]
        counts = tl.load(block_counts + offs_b * EXPERTS + offs_e, (offs_b < blocks) & (offs_e < EXPERTS), 0)
        before += tl.where(offs_b < block, counts, 0)
        total += counts
    return tl.sum(before, 0), tl.sum(total, 0)


@pdl_kernel
@triton.jit(do_not_specialize=["tokens", "row_stride", "group_stride", "rows"])
def _permute_kernel(
    hidden: tl.tensor,
    hidden_scales: tl.tensor,  # None unless `hidden` is FP8 already
    topk_ids: tl.tensor,
    places: tl.tensor,
    block_counts: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    destinations: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    row_stride: tl.tensor,  # of `hidden_scales`, these two
    group_stride: tl.tensor,
    rows: tl.tensor,  # of `values`
    SPARSE: tl.constexpr,
    ROUND_UP: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
) -> None:
    pdl_wait()
    offs_e, offs_k = (
        tl.arange(0, triton.next_power_of_2(EXPERTS)),
        tl.arange(0, triton.next_power_of_2(TOP_K)),
    )
    blocks, group = (
        tl.cdiv(tokens, _COUNT_BLOCK),
        tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS),
    )
    offs_d, group_mask = (
        group[:, None] * QUANT_GROUP + tl.arange(0, QUANT_GROUP)[None, :],
        group * QUANT_GROUP < WIDTH,
    )
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(counts + offs_e, _counts_before(block_counts, 0, blocks, EXPERTS)[1], offs_e < EXPERTS)
    pending = _own_tokens(topk_ids, tokens, TOP_K, SPARSE)
    for _ in range(tl.sum((pending >= 0).to(tl.int32)) if SPARSE else 1):
        token = tl.max(pending)
        pending = tl.where(pending == token, -1, pending)
        x = tl.load(hidden + token.to(tl.int64) * WIDTH + offs_d, offs_d < WIDTH, 0.0)
        ids = tl.load(topk_ids + token * TOP_K + offs_k, offs_k < TOP_K, -1)
        place = tl.load(places + token * TOP_K + offs_k, offs_k < TOP_K)
        before, total = _counts_before(block_counts, token // _COUNT_BLOCK, blocks, EXPERTS)
        earlier = tl.where(offs_e[None, :] < ids[:, None], total[None, :], 0)
        earlier += tl.where(offs_e[None, :] == ids[:, None], before[None, :], 0)
        targets = tl.where(ids >= 0, tl.sum(earlier, 1) + place, -1)
        tl.store(destinations + token * TOP_K + offs_k, targets, (offs_k < TOP_K) & (tl.program_id(1) == 0))
        if hidden_scales is None:
            x, scale = quantize_groups(x, values.dtype.element_ty, ROUND_UP)
        else:
            scale = tl.load(hidden_scales + token * row_stride + group * group_stride, group_mask)
        mask = group_mask[:, None] & (targets[None, :] >= 0)
        tl.store(scales + group[:, None] * rows + targets[None, :], scale[:, None], mask)
        row_starts = targets.to(tl.int64)[:, None, None] * WIDTH
        tl.store(values + row_starts + offs_d[None], x[None], (row_starts >= 0) & (offs_d[None] < WIDTH))


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _moe_sum_kernel(
    expert_out: tl.tensor,
    destinations: tl.tensor,  # or None
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    SPARSE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    offs_d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pending = _own_tokens(topk_ids, tokens, TOP_K, SPARSE)
    for _ in range(tl.sum((pending >= 0).to(tl.int32)) if SPARSE else 1):
        token = tl.max(pending).to(tl.int64)
        pending = tl.where(pending == token, -1, pending)
        acc = tl.zeros((BLOCK,), tl.float32)
        for k in tl.static_range(TOP_K):
            token_id = token * TOP_K + k
            is_routed = tl.load(topk_ids + token_id) >= 0
            row = token_id if destinations is None else tl.load(destinations + token_id).to(tl.int64)
            # A row with expert -1 was never written. Where it exists, loading it lets all the loads start at once.
            mask = offs_d < WIDTH if destinations is None and not SPARSE else (offs_d < WIDTH) & is_routed
            weighted = tl.load(topk_weights + token_id) * tl.load(expert_out + row * WIDTH + offs_d, mask)
            acc += tl.where(is_routed, weighted, 0.0)
        tl.store(output + token * WIDTH + offs_d, acc, offs_d < WIDTH)
