"""Batch-invariant routed experts."""

import torch
from torch import Tensor

from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.kernels.fused_moe import ExpertWeights, fused_experts
from crossfeed.models.kernels.invariant.linear import pack_bf16
from crossfeed.models.quantization.quantized import Weight


def prepare_experts(weights: Weight, movable: bool = False) -> ExpertWeights:
    return (pack_bf16(weights) or weights) if isinstance(weights, Tensor) else weights


def batched_experts(
    hidden: Tensor,
    counts: Tensor,
    w13: ExpertWeights,
    w2: ExpertWeights,
    activation: GatedActivation,
    expected_rows: int,
) -> Tensor:
    """Each row is a token with top-1 routing, so it takes the same kernel as in any other layout."""
    experts, places = (torch.arange(size, dtype=torch.int32) for size in hidden.shape[:2])
    ids = torch.where(places < counts[:, None], experts[:, None], -1).view(-1, 1)
    rows = fused_experts(hidden.flatten(0, 1), ids, torch.ones(ids.shape), w13, w2, activation)
    return rows.view_as(hidden)
