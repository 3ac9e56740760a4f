"""The routed experts' MLPs, in one call."""

import torch
from torch import Tensor

from crossfeed.models.kernels.act_quant import LinearInput, unquantized
from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.cpu.gemm import SPARE_ROWS, PackedBf16Weights
from crossfeed.models.kernels.cpu.library import call
from crossfeed.models.kernels.fused_moe import ExpertWeights


def fused_experts(
    hidden: LinearInput,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w13: ExpertWeights,
    w2: ExpertWeights,
    activation: GatedActivation = SILU,
    expected_ids: int | None = None,
) -> Tensor | None:
    if not (isinstance(w13, PackedBf16Weights) and isinstance(w2, PackedBf16Weights)):
        return None
    x, ids = unquantized(hidden).contiguous(), topk_ids.int().contiguous()
    (tokens, top_k), (experts, width, inner) = ids.shape, w2.weights.shape
    assert x.shape == (tokens, width) and w13.weights.shape == (experts, 2 * inner, width)
    assert w13.for_amx == w2.for_amx and (x.dtype == torch.bfloat16 or not w13.for_amx)
    out, rows = torch.empty_like(x), torch.empty_like(ids)
    scratch = x.new_empty(2, tokens * top_k + SPARE_ROWS, max(width, 2 * inner), dtype=torch.float32)
    call(
        "fused_experts",
        *(x, ids, topk_weights.contiguous(), w13.weights, w2.weights, out, rows, scratch),
        *(tokens, top_k, experts, width, inner, *map(float, activation), w13.for_amx),
    )
    return out
