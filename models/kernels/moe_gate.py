"""The MoE gate: scoring, grouped top-k, and EPLB's load counts and logical-to-physical map."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.config import Scoring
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
    scores = _score(F.linear(hidden.float(), gate_weight.float()), config.scoring)
    biased = scores if bias is None else scores + bias
    topk_ids = _grouped_topk(biased, config) if fixed_ids is None else fixed_ids.long()
    topk_weights = scores.gather(1, topk_ids)
    if config.normalise:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
    if expert_map is not None:
        topk_ids = _record_and_map(topk_ids, expert_map)
    return topk_ids.to(torch.int32), topk_weights * config.scale


def _record_and_map(topk_ids: Tensor, expert_map: ExpertMap) -> Tensor:
    counts, physical_ids, slots, positions, skips_padding = expert_map
    is_real = slots != PADDING_SLOT
    counts[0] += topk_ids[is_real].flatten().bincount(minlength=counts.shape[1])
    if physical_ids is not None:
        topk_ids = physical_ids[topk_ids, 1 + (slots + positions)[:, None] % physical_ids[topk_ids, 0]]
    return topk_ids.where(is_real[:, None], -1) if skips_padding else topk_ids


def _score(logits: Tensor, scoring: Scoring) -> Tensor:
    if scoring == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if scoring == "sigmoid" else F.softplus(logits).sqrt()


def _grouped_topk(biased: Tensor, config: GateConfig) -> Tensor:
    if config.kept_groups < config.groups:
        grouped = biased.view(len(biased), config.groups, -1)
        kept = grouped.topk(config.group_top).values.sum(-1).topk(config.kept_groups).indices
        rejected = torch.ones(grouped.shape[:2], dtype=torch.bool, device=biased.device).scatter(
            1, kept, False
        )
        # Not zero, since biased scores can be negative.
        biased = grouped.masked_fill(rejected[:, :, None], -torch.inf).flatten(1)
    return biased.topk(config.top_k).indices
