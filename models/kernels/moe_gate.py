"""Choosing each token's experts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.config import Scoring
from crossfeed.models.kernels.dispatch import triton_on_gpu


class GateConfig(NamedTuple):
    top_k: int
    scoring: Scoring = "softmax"
    normalise: bool = True  # a token's weights sum to `scale`
    scale: float = 1.0
    groups: int = 1  # of consecutive experts
    kept_groups: int = 1
    group_top: int = 1  # a group is ranked by the sum of this many of its best


class ExpertMap(NamedTuple):
    """Where the choices are counted, and by which id each expert's copies go. Padding is not counted."""

    counts: Tensor  # [stripes, experts], int64. Their sum counts: tokens on one stripe contend for it.
    copies: Tensor | None  # [experts, 1 + most copies], int32: their number, then their ids
    slots: Tensor  # [tokens], as in the batch
    positions: Tensor  # [tokens]. With its slot, this picks a token's copy.


@triton_on_gpu
def select_experts(
    hidden: Tensor,
    router: Tensor,
    rule: GateConfig,
    bias: Tensor | None = None,
    fixed_ids: Tensor | None = None,
    ledger: ExpertMap | None = None,
) -> tuple[Tensor, Tensor]:
    """The bias steers the choice, but the weights come from the scores alone.

    hidden: [tokens, hidden]; router: [experts, hidden]; bias: [experts], float32
    fixed_ids: [tokens, top_k], int32, if the choice is already made
    Returns int32 expert ids and float32 weights, each [tokens, top_k].
    """
    scores = _score(F.linear(hidden.float(), router.float()), rule.scoring)
    expert_ids = (
        _choose(scores if bias is None else scores + bias, rule) if fixed_ids is None else fixed_ids.long()
    )
    weights = scores.gather(1, expert_ids)
    if rule.normalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if ledger is not None:
        expert_ids = _enter(expert_ids, ledger)
    return expert_ids.to(torch.int32), weights * rule.scale


def _enter(expert_ids: Tensor, ledger: ExpertMap) -> Tensor:
    counts, copies, slots, positions = ledger
    counts[0] += expert_ids[slots != PADDING_SLOT].flatten().bincount(minlength=counts.shape[1])
    if copies is None:
        return expert_ids
    return copies[expert_ids, 1 + (slots + positions)[:, None] % copies[expert_ids, 0]]


def _score(logits: Tensor, scoring: Scoring) -> Tensor:
    if scoring == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if scoring == "sigmoid" else F.softplus(logits).sqrt()


def _choose(merits: Tensor, rule: GateConfig) -> Tensor:
    if rule.kept_groups < rule.groups:
        grouped = merits.view(len(merits), rule.groups, -1)
        kept = grouped.topk(rule.group_top).values.sum(-1).topk(rule.kept_groups).indices
        rejected = torch.ones(grouped.shape[:2], dtype=torch.bool, device=merits.device).scatter(
            1, kept, False
        )
        merits = grouped.masked_fill(rejected[:, :, None], -torch.inf).flatten(
            1
        )  # biased merits can be negative
    return merits.topk(rule.top_k).indices
