"""Choosing experts: the router's product spread over many programs, then one program for each token's choice."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.kernels.moe_gate import ExpertMap, GateConfig
from crossfeed.models.kernels.triton.linear import load_product, partial_products
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.ranking import UNRANKED, index_of, rank, score_of
from crossfeed.models.kernels.triton.tiles import Tile, power_of_two


def select_experts(
    hidden: Tensor,
    router: Tensor,
    rule: GateConfig,
    bias: Tensor | None = None,
    fixed_ids: Tensor | None = None,
    ledger: ExpertMap | None = None,
) -> tuple[Tensor, Tensor]:
    tokens, experts = len(hidden), len(router)
    tile, max_parts = _plan(power_of_two(tokens), experts, hidden.itemsize)
    logits = partial_products(hidden, router, tile, max_parts, torch.float32)
    weights = logits.new_empty(tokens, rule.top_k)
    expert_ids = torch.empty_like(weights, dtype=torch.int32)
    counts, copies, slots, positions = ledger or (None, None, None, None)
    groups = rule.groups if rule.kept_groups < rule.groups else 1
    _choose[(tokens,)](
        logits,
        bias,
        None if fixed_ids is None else fixed_ids.contiguous(),
        expert_ids,
        weights,
        counts,
        copies,
        slots,
        positions,
        STRIPES=1 if counts is None else len(counts),
        COPIES_WIDTH=0 if copies is None else copies.shape[1],
        PADDING=PADDING_SLOT,
        PARTS=len(logits),
        TOP_K=rule.top_k,
        SCORING=rule.scoring,
        NORMALISE=rule.normalise,
        SCALE=rule.scale,
        GROUPS=groups,
        GROUP_SIZE=experts // groups,
        KEPT_GROUPS=rule.kept_groups,
        GROUP_TOP=rule.group_top,
        num_warps=1,
    )
    return expert_ids, weights


@functools.cache
def _plan(tokens: int, experts: int, itemsize: int) -> tuple[Tile, int]:
    """The product's tile, and into how many parts it may be cut."""
    if itemsize == 4:
        return Tile(16, 32, 32, warps=4, stages=2), 1
    if tokens <= 256:
        return Tile(16, 16, 256, warps=2, stages=4), 8
    return Tile(64, min(128, max(16, power_of_two(experts))), 64, warps=4, stages=4), max(1, 4096 // tokens)


@pdl_kernel
@triton.jit(do_not_specialize=["fixed_ids", "slots", "positions"])
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,  # or None
    fixed_ids: tl.tensor,  # or None
    expert_ids: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,  # or None, with the next three
    copies: tl.tensor,  # or None
    slots: tl.tensor,
    positions: tl.tensor,
    STRIPES: tl.constexpr,
    COPIES_WIDTH: tl.constexpr,
    PADDING: tl.constexpr,
    PARTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0)
    if counts is not None:  # loaded first, so that nothing waits for it
        slot = tl.load(slots + token)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    members = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    experts, is_expert = groups * GROUP_SIZE + members, (groups < GROUPS) & (members < GROUP_SIZE)
    scores = _score(load_product(logits, experts, is_expert, PARTS, GROUPS * GROUP_SIZE), is_expert, SCORING)
    merits = scores if bias is None else scores + tl.load(bias + experts, is_expert, 0.0)
    if GROUPS > 1:
        is_kept = _group_places(merits, experts, is_expert, GROUPS, GROUP_TOP) < KEPT_GROUPS
        merits = tl.where(is_kept[:, None], merits, -float("inf"))
    ranks = tl.where(is_expert, rank(merits, experts), UNRANKED)

    first_pair, choices = token * TOP_K, tl.arange(0, triton.next_power_of_2(TOP_K))
    chosen, shares = tl.zeros(choices.shape, tl.int32), tl.zeros(choices.shape, tl.float32)
    for choice in tl.static_range(TOP_K):
        expert = index_of(tl.max(ranks)) if fixed_ids is None else tl.load(fixed_ids + first_pair + choice)
        chosen = tl.where(choices == choice, expert, chosen)
        is_chosen = is_expert & (experts == expert)
        ranks = tl.where(is_chosen, UNRANKED, ranks)
        shares = tl.where(choices == choice, tl.sum(tl.where(is_chosen, scores, 0.0)), shares)
    if NORMALISE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(weights + first_pair + choices, shares * SCALE, choices < TOP_K)
    if counts is not None:
        stripe = counts + token % STRIPES * (GROUPS * GROUP_SIZE)
        tl.atomic_add(stripe + chosen, tl.where(slot == PADDING, 0, 1), choices < TOP_K, sem="relaxed")
    if copies is not None:
        listed = copies + chosen * COPIES_WIDTH
        chosen = tl.load(listed + 1 + (slot + tl.load(positions + token)) % tl.load(listed))
    tl.store(expert_ids + first_pair + choices, chosen, choices < TOP_K)


@triton.jit
def _score(logits: tl.tensor, is_expert: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        logits = tl.where(is_expert, logits, -float("inf"))
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        small = tl.exp(-tl.abs(logits))  # 1 + small would round it away, so the log's series stands in
        log1p = tl.where(small < 0.01, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + log1p)
    return scores


@triton.jit
def _group_places(
    merits: tl.tensor, experts: tl.tensor, is_expert: tl.tensor, GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr
) -> tl.tensor:
    """[groups]: how many groups are better."""
    groups, ranks = tl.arange(0, merits.shape[0]), tl.where(is_expert, rank(merits, experts), UNRANKED)
    totals = tl.zeros(groups.shape, tl.float32)
    for _ in tl.static_range(GROUP_TOP):
        best = tl.max(ranks, 1)
        totals += score_of(best)
        ranks = tl.where(ranks == best[:, None], UNRANKED, ranks)
    group_ranks = tl.where(groups < GROUPS, rank(totals, groups), UNRANKED)
    return tl.sum((group_ranks[None, :] > group_ranks[:, None]).to(tl.int32), 1)
