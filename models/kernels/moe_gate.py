"""The MoE gate: scoring, grouped top-k, and EPLB's load counts and logical-to-physical map."""

from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.config import Scoring
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.dispatch import dispatch_by_device


class GateConfig(NamedTuple):
    top_k: int
    scoring: Scoring = "softmax"
    normalise: bool = True  # a token's weights sum to `scale`
    scale: float = 1.0
    groups: int = 1  # of consecutive experts
    kept_groups: int = 1
    group_top: int = 1  # a group is ranked by the sum of this many of its best


class ExpertMap(NamedTuple):
    """EPLB state: each logical expert's load and physical ids. Padding is not counted."""

    counts: Tensor  # [stripes, experts], int64. The load is their sum: striping spreads the atomic adds.
    physical_ids: Tensor | None  # [experts, 1 + max copies], int32: their number, then their ids
    slots: Tensor  # [tokens], as in the batch
    positions: Tensor  # [tokens]. With its slot, this picks a token's copy.
    skips_padding: bool = False  # gives it ids of -1. Not so in a warm-up, whose every token is padding


@dispatch_by_device
def select_experts(
    hidden: Tensor,
    gate_weight: Tensor,
    config: GateConfig,
    bias: Tensor | None = None,
    fixed_ids: Tensor | None = None,
    expert_map: ExpertMap | None = None,
) -> tuple[Tensor, Tensor]:
    """Selects each token's top-k experts. The correction bias affects the selection, but not the weights.

    hidden: [tokens, hidden]; gate_weight: [experts, hidden]; bias: [experts], float32
    fixed_ids: [tokens, top_k], int32, if the selection is already made
    Returns int32 topk_ids and float32 topk_weights, each [tokens, top_k].
    """
    scores = _score(ops.linear(hidden.float(), gate_weight.float()), config.scoring)
    biased = scores if bias is None else scores + bias
    topk_ids = _grouped_topk(biased, config) if fixed_ids is None else fixed_ids.long()
    topk_weights = scores.gather(1, topk_ids)
    if config.normalise:
        topk_weights = topk_weights / (ops.sum(topk_weights, -1, keepdim=True) + 1e-20)
    if expert_map is not None:
        chosen = topk_ids[expert_map.slots != PADDING_SLOT].flatten()
        expert_map.counts[0] += chosen.bincount(minlength=expert_map.counts.shape[1])
        topk_ids = physical_experts(topk_ids, expert_map)
    return topk_ids.to(torch.int32), topk_weights * config.scale


def physical_experts(topk_ids: Tensor, expert_map: ExpertMap) -> Tensor:
    """Maps logical ids, [tokens, top_k], to those of the copies that the tokens go to."""
    _, physical_ids, slots, positions, skips_padding = expert_map
    if physical_ids is not None:
        topk_ids = physical_ids[topk_ids, 1 + (slots + positions)[:, None] % physical_ids[topk_ids, 0]]
    return topk_ids.where(slots[:, None] != PADDING_SLOT, -1) if skips_padding else topk_ids


def _score(logits: Tensor, scoring: Scoring) -> Tensor:
    if scoring == "softmax":
        return ops.softmax(logits, -1)
    return ops.sigmoid(logits) if scoring == "sigmoid" else ops.sqrt(ops.softplus(logits))


def _grouped_topk(biased: Tensor, config: GateConfig) -> Tensor:
    if config.kept_groups < config.groups:
        grouped = biased.view(len(biased), config.groups, -1)
        _, kept = ops.topk(ops.sum(ops.topk(grouped, config.group_top)[0], -1), config.kept_groups)
        rejected = torch.ones(grouped.shape[:2], dtype=torch.bool, device=biased.device).scatter(
            1, kept, False
        )
        # Not zero, since biased scores can be negative.
        biased = grouped.masked_fill(rejected[:, :, None], -torch.inf).flatten(1)
    return ops.topk(biased, config.top_k)[1]
