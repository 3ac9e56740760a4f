"""The MoE gate: a split-K GEMM for the logits, then one program for each token's grouped top-k."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.moe_gate import ExpertMap, GateConfig
from crossfeed.models.kernels.triton.linear import reduce_split_k, split_k_gemm
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.sort_key import MIN_KEY, key_index, key_score, pack_key
from crossfeed.models.kernels.triton.tiles import Tile, next_power_of_2


def select_experts(
    hidden: Tensor,
    gate_weight: Tensor,
    config: GateConfig,
    bias: Tensor | None = None,
    fixed_ids: Tensor | None = None,
    expert_map: ExpertMap | None = None,
) -> tuple[Tensor, Tensor]:
    tokens, experts = len(hidden), len(gate_weight)
    tile, max_split_k = _gemm_config(next_power_of_2(tokens), experts, hidden.itemsize)
    if MODE.is_on:  # any number of tokens then takes the splits of one
        small_tile, most = _gemm_config(1, experts, hidden.itemsize)
        blocks, rest = divmod(hidden.shape[1], small_tile.block_k)
        max_split_k = 1 if rest else math.gcd(most, blocks)
    logits = split_k_gemm(hidden, gate_weight, tile, max_split_k, torch.float32)
    topk_weights = logits.new_empty(tokens, config.top_k)
    topk_ids = torch.empty_like(topk_weights, dtype=torch.int32)
    counts, physical_ids, slots, positions, skips_padding = expert_map or (None, None, None, None, False)
    groups = config.groups if config.kept_groups < config.groups else 1
    _topk_gating_kernel[(tokens,)](
        logits,
        bias,
        None if fixed_ids is None else fixed_ids.contiguous(),
        topk_ids,
        topk_weights,
        counts,
        physical_ids,
        slots,
        positions,
        int(skips_padding),
        STRIPES=1 if counts is None else len(counts),
        MAP_WIDTH=0 if physical_ids is None else physical_ids.shape[1],
        PADDING=PADDING_SLOT,
        SPLIT_K=len(logits),
        TOP_K=config.top_k,
        SCORING=config.scoring,
        RENORMALIZE=config.normalise,
        SCALE=config.scale,
        GROUPS=groups,
        GROUP_SIZE=experts // groups,
        TOPK_GROUP=config.kept_groups,
        GROUP_TOP=config.group_top,
        num_warps=1,
    )
    return topk_ids, topk_weights


@functools.cache
def _gemm_config(tokens: int, experts: int, itemsize: int) -> tuple[Tile, int]:
    """The gate GEMM's tile and largest split-K."""
    if itemsize == 4:
        return Tile(16, 32, 32, warps=4, stages=2), 1
    if tokens <= 256:
        return Tile(16, 16, 256, warps=2, stages=4), 8
    block_n = min(128, max(16, next_power_of_2(experts)))
    return Tile(64, block_n, 64, warps=4, stages=4), max(1, 4096 // tokens)


@pdl_kernel
@triton.jit(do_not_specialize=["fixed_ids", "slots", "positions", "skips_padding"])
def _topk_gating_kernel(
    logits: tl.tensor,
    bias: tl.tensor,  # or None
    fixed_ids: tl.tensor,  # or None
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    counts: tl.tensor,  # or None, with the next three
    physical_ids: tl.tensor,  # or None
    slots: tl.tensor,
    positions: tl.tensor,
    skips_padding: tl.tensor,
    STRIPES: tl.constexpr,
    MAP_WIDTH: tl.constexpr,
    PADDING: tl.constexpr,
    SPLIT_K: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOPK_GROUP: tl.constexpr,
    GROUP_TOP: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0)
    if counts is not None:  # loaded first, so that nothing waits for it
        slot = tl.load(slots + token)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    offs_e = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    experts, mask = groups * GROUP_SIZE + offs_e, (groups < GROUPS) & (offs_e < GROUP_SIZE)
    scores = _score(reduce_split_k(logits, experts, mask, SPLIT_K, GROUPS * GROUP_SIZE), mask, SCORING)
    biased = scores if bias is None else scores + tl.load(bias + experts, mask, 0.0)
    if GROUPS > 1:
        is_kept = _group_ranks(biased, experts, mask, GROUPS, GROUP_TOP) < TOPK_GROUP
        biased = tl.where(is_kept[:, None], biased, -float("inf"))
    keys = tl.where(mask, pack_key(biased, experts), MIN_KEY)

    first_id, offs_k = token * TOP_K, tl.arange(0, triton.next_power_of_2(TOP_K))
    ids, weights = tl.zeros(offs_k.shape, tl.int32), tl.zeros(offs_k.shape, tl.float32)
    for k in tl.static_range(TOP_K):
        expert = key_index(tl.max(keys)) if fixed_ids is None else tl.load(fixed_ids + first_id + k)
        ids = tl.where(offs_k == k, expert, ids)
        is_selected = mask & (experts == expert)
        keys = tl.where(is_selected, MIN_KEY, keys)
        weights = tl.where(offs_k == k, tl.sum(tl.where(is_selected, scores, 0.0)), weights)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(topk_weights + first_id + offs_k, weights * SCALE, offs_k < TOP_K)
    if counts is not None:
        stripe = counts + token % STRIPES * (GROUPS * GROUP_SIZE)
        tl.atomic_add(stripe + ids, tl.where(slot == PADDING, 0, 1), offs_k < TOP_K, sem="relaxed")
    if physical_ids is not None:
        map_row = physical_ids + ids * MAP_WIDTH
        ids = tl.load(map_row + 1 + (slot + tl.load(positions + token)) % tl.load(map_row))
    if counts is not None:
        ids = tl.where((slot == PADDING) & (skips_padding != 0), -1, ids)
    tl.store(topk_ids + first_id + offs_k, ids, offs_k < TOP_K)


@triton.jit
def _score(logits: tl.tensor, mask: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        logits = tl.where(mask, logits, -float("inf"))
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
def _group_ranks(
    biased: tl.tensor, experts: tl.tensor, mask: tl.tensor, GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr
) -> tl.tensor:
    """Each expert group's rank, [groups]: how many groups score higher."""
    groups, keys = tl.arange(0, biased.shape[0]), tl.where(mask, pack_key(biased, experts), MIN_KEY)
    group_scores = tl.zeros(groups.shape, tl.float32)
    for _ in tl.static_range(GROUP_TOP):
        best = tl.max(keys, 1)
        group_scores += key_score(best)
        keys = tl.where(keys == best[:, None], MIN_KEY, keys)
    group_keys = tl.where(groups < GROUPS, pack_key(group_scores, groups), MIN_KEY)
    return tl.sum((group_keys[None, :] > group_keys[:, None]).to(tl.int32), 1)
