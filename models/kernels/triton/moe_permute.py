"""Permutes tokens into rows that are packed by expert, quantized to FP8, and sums the experts' outputs back.

Rows from an all-to-all may be *sparse*: most chose no local expert. A program then looks at many rows at once,
and works only on those that did.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, ExpertRows, LinearInput, QuantizedInput
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.fused_moe import topk_weight_mask
from crossfeed.models.kernels.triton.act_quant import empty_quantized, quantize_groups
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2
from crossfeed.models.quantization.quantized import ActQuant

_COUNT_BLOCK = tl.constexpr(512)  # tokens
_MAX_UNCOUNTED_IDS = 1024  # with so few, each program reads them all, which saves the counting kernel
_MAX_TOKENS_PER_PROGRAM = tl.constexpr(32)
_SUM_BLOCK, _SPARSE_SUM_BLOCK = 1024, 4096


def moe_permute(
    hidden: LinearInput,
    topk_ids: Tensor,
    experts: int,
    quant: ActQuant,
    expected_ids: int | None,
    alignment: int = 1,
) -> tuple[QuantizedInput, ExpertRows, Tensor]:
    """Returns the packed rows, their counts, and the row of each id that is not -1, [tokens, top_k].

    Counts are rounded up to `alignment`, with undefined rows.
    """
    tokens, top_k = topk_ids.shape
    source, scales = (hidden, None) if isinstance(hidden, Tensor) else (hidden.values, hidden.scales)
    width, destinations, counts = source.shape[1], torch.empty_like(topk_ids), topk_ids.new_empty(experts)
    places = block_counts = None
    if next_power_of_2(tokens) * top_k > _MAX_UNCOUNTED_IDS or expected_ids or alignment > 1:
        blocks = cdiv(tokens, _COUNT_BLOCK.value)
        places, block_counts = torch.empty_like(topk_ids), topk_ids.new_empty(blocks, experts)
        _count_kernel[experts, blocks](topk_ids, places, block_counts, tokens, top_k, num_warps=8)
    max_rows = tokens * min(top_k, experts) + experts * (alignment - 1)
    rows = empty_quantized(max_rows, width, hidden.dtype, quant, source.device)
    _permute_kernel[(_programs(tokens, expected_ids) + 1,)](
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
        ALIGNMENT=alignment,
        SPARSE=expected_ids is not None,
        ROUND_UP=quant.pow2_scales,
        WIDTH=width,
        TOP_K=top_k,
        EXPERTS=experts,
        ALL_IDS=_MAX_UNCOUNTED_IDS,
        QUANT_GROUP=QUANT_GROUP,
        num_warps=4 if scales is not None or width <= 4096 else 8,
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
    block = min(_SPARSE_SUM_BLOCK if expected_ids else _SUM_BLOCK, next_power_of_2(width))
    _moe_sum_kernel[_programs(tokens, expected_ids), cdiv(width, block)](
        expert_out,
        destinations,
        topk_ids,
        topk_weights.contiguous(),
        output,
        tokens,
        expected_ids is not None,
        width,
        top_k,
        block,
        topk_weight_mask(output.dtype) if MODE.is_on else -1,
        enable_fp_fusion=not MODE.is_on,  # so that every variant rounds its products
    )


def _programs(tokens: int, expected_ids: int | None) -> int:
    return min(tokens, max(expected_ids or tokens, cdiv(tokens, _MAX_TOKENS_PER_PROGRAM.value)))


@triton.jit
def _own_tokens(
    topk_ids: tl.tensor, tokens: tl.tensor, programs: tl.tensor, TOP_K: tl.constexpr, SPARSE: tl.constexpr
) -> tl.tensor:
    """The tokens that this program works on, with -1 in the other places."""
    if SPARSE:  # strided, since some back ends put all their real rows first
        own = tl.program_id(0) + tl.arange(0, _MAX_TOKENS_PER_PROGRAM) * programs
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
    rows = (block * _COUNT_BLOCK + tl.arange(0, _COUNT_BLOCK))[:, None]
    offs_k = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    token_ids = rows * TOP_K + offs_k
    is_chosen = tl.load(topk_ids + token_ids, (rows < tokens) & (offs_k < TOP_K), -1) == expert
    found = tl.max(is_chosen.to(tl.int32), 1)
    # After an aborted all-to-all, a token may name an expert twice, and each of those ids needs a valid place.
    tl.store(places + token_ids, (tl.cumsum(found) - 1)[:, None], is_chosen)
    tl.store(block_counts + block * tl.num_programs(0) + expert, tl.sum(found))


@triton.jit
def _counts_before(
    block_counts: tl.tensor, block: tl.tensor, blocks: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tuple:
    """Each expert's count in the blocks before `block`, and in all of them."""
    SIZE: tl.constexpr = triton.next_power_of_2(EXPERTS)
    STEP: tl.constexpr = max(1, min(32, 512 // SIZE))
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
    places: tl.tensor,  # None, with the next, if there are at most ALL_IDS ids
    block_counts: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    destinations: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    row_stride: tl.tensor,  # of `hidden_scales`, these two
    group_stride: tl.tensor,
    rows: tl.tensor,  # of `values`
    ALIGNMENT: tl.constexpr,
    SPARSE: tl.constexpr,
    ROUND_UP: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ALL_IDS: tl.constexpr,
    QUANT_GROUP: tl.constexpr,
) -> None:
    """The last program only writes `counts`."""
    pdl_wait()
    programs = tl.num_programs(0) - 1
    if tl.program_id(0) == programs:
        _store_counts(counts, topk_ids, block_counts, tokens, TOP_K, EXPERTS, ALL_IDS, ALIGNMENT)
        return
    offs_k = tl.arange(0, triton.next_power_of_2(TOP_K))
    group = tl.arange(0, triton.next_power_of_2((WIDTH + QUANT_GROUP - 1) // QUANT_GROUP))
    offs_d = group[:, None] * QUANT_GROUP + tl.arange(0, QUANT_GROUP)[None, :]
    group_mask = group * QUANT_GROUP < WIDTH
    pending = _own_tokens(topk_ids, tokens, programs, TOP_K, SPARSE)
    for _ in range(tl.sum((pending >= 0).to(tl.int32)) if SPARSE else 1):
        token = tl.max(pending)
        pending = tl.where(pending == token, -1, pending)
        x = tl.load(hidden + token.to(tl.int64) * WIDTH + offs_d, offs_d < WIDTH, 0.0)
        if hidden_scales is not None:
            scale = tl.load(hidden_scales + token * row_stride + group * group_stride, group_mask)
        targets = _destinations(
            token, topk_ids, places, block_counts, tokens, TOP_K, EXPERTS, ALL_IDS, ALIGNMENT
        )
        tl.store(destinations + token * TOP_K + offs_k, targets, offs_k < TOP_K)
        if hidden_scales is None:
            x, scale = quantize_groups(x, values.dtype.element_ty, ROUND_UP)
        mask = group_mask[:, None] & (targets[None, :] >= 0)
        tl.store(scales + group[:, None] * rows + targets[None, :], scale[:, None], mask)
        for _routed in range(tl.sum((targets >= 0).to(tl.int32))):
            target = tl.max(targets)
            targets = tl.where(targets == target, -1, targets)
            tl.store(values + target.to(tl.int64) * WIDTH + offs_d, x, offs_d < WIDTH)


@triton.jit
def _store_counts(
    counts: tl.tensor,
    topk_ids: tl.tensor,
    block_counts: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ALL_IDS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    if block_counts is None:
        offs = tl.arange(0, ALL_IDS)
        ids = tl.load(topk_ids + offs, offs < tokens * TOP_K, -1)
        totals = tl.histogram(tl.where(ids >= 0, ids, EXPERTS), triton.next_power_of_2(EXPERTS + 32))
    else:
        totals = _counts_before(block_counts, 0, tl.cdiv(tokens, _COUNT_BLOCK), EXPERTS)[1]
    offs_e = tl.arange(0, totals.shape[0])
    tl.store(counts + offs_e, tl.cdiv(totals, ALIGNMENT) * ALIGNMENT, offs_e < EXPERTS)


@triton.jit
def _destinations(
    token: tl.tensor,
    topk_ids: tl.tensor,
    places: tl.tensor,
    block_counts: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ALL_IDS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tensor:
    """The rows of a token's ids, or -1. Before each come lower experts' rows, and its expert's earlier tokens."""
    offs_k = tl.arange(0, triton.next_power_of_2(TOP_K))
    ids = tl.load(topk_ids + token * TOP_K + offs_k, offs_k < TOP_K, -1)
    if block_counts is None:
        offs = tl.arange(0, ALL_IDS)[None, :]
        others = tl.load(topk_ids + offs, offs < tokens * TOP_K, -1)
        is_before = (others >= 0) & (others < ids[:, None] + (offs < token * TOP_K).to(tl.int32))
        rows = tl.sum(is_before.to(tl.int32), 1)
    else:
        place = tl.load(places + token * TOP_K + offs_k, offs_k < TOP_K)
        before, total = _counts_before(
            block_counts, token // _COUNT_BLOCK, tl.cdiv(tokens, _COUNT_BLOCK), EXPERTS
        )
        total, offs_e = tl.cdiv(total, ALIGNMENT) * ALIGNMENT, tl.arange(0, total.shape[0])[None, :]
        of_own_expert = tl.where(offs_e == ids[:, None], before[None, :], 0)
        rows = tl.sum(tl.where(offs_e < ids[:, None], total[None, :], of_own_expert), 1) + place
    return tl.where(ids >= 0, rows, -1)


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
    WEIGHT_MASK: tl.constexpr,
) -> None:
    pdl_wait()
    offs_d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pending = _own_tokens(topk_ids, tokens, tl.num_programs(0), TOP_K, SPARSE)
    for _ in range(tl.sum((pending >= 0).to(tl.int32)) if SPARSE else 1):
        token = tl.max(pending).to(tl.int64)
        pending = tl.where(pending == token, -1, pending)
        acc = tl.zeros((BLOCK,), tl.float32)
        if SPARSE:  # most of its ids are -1 too
            offs_k = tl.arange(0, triton.next_power_of_2(TOP_K))
            token_ids = token * TOP_K + offs_k
            weights = _keep_bits(tl.load(topk_weights + token_ids, offs_k < TOP_K), WEIGHT_MASK)
            rows = token_ids if destinations is None else tl.load(destinations + token_ids, offs_k < TOP_K)
            ks = tl.where(tl.load(topk_ids + token_ids, offs_k < TOP_K, -1) >= 0, offs_k, TOP_K)
            for _routed in range(tl.sum((ks < TOP_K).to(tl.int32))):
                is_next = ks == tl.min(ks)
                ks = tl.where(is_next, TOP_K, ks)
                row = tl.sum(tl.where(is_next, rows, 0)).to(tl.int64)
                expert_row = tl.load(expert_out + row * WIDTH + offs_d, offs_d < WIDTH)
                acc += tl.sum(tl.where(is_next, weights, 0.0)) * expert_row
        else:
            for k in tl.static_range(TOP_K):
                token_id = token * TOP_K + k
                # An id of -1 has no row. Loading some row anyway lets all the loads start at once.
                row = token_id if destinations is None else tl.maximum(tl.load(destinations + token_id), 0)
                expert_row = tl.load(expert_out + row.to(tl.int64) * WIDTH + offs_d, offs_d < WIDTH)
                weighted = _keep_bits(tl.load(topk_weights + token_id), WEIGHT_MASK) * expert_row
                acc += tl.where(tl.load(topk_ids + token_id) >= 0, weighted, 0.0)
        tl.store(output + token * WIDTH + offs_d, acc, offs_d < WIDTH)


@triton.jit
def _keep_bits(x: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & MASK).to(tl.float32, bitcast=True)
