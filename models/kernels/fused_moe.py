"""Fused MoE: the routed experts' MLPs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossfeed.models.kernels.activation import SILU, GatedActivation, swiglu
from crossfeed.models.kernels.cpu_gemm import PackedBf16Weights, pack_stack
from crossfeed.models.kernels.dispatch import triton_on_gpu
from crossfeed.models.kernels.fp8_gemm import fake_quantize, use_fp8_moe
from crossfeed.models.kernels.linear import LinearWeight, prepare_matrix, torch_gemm
from crossfeed.models.quantization.quantized import Quantized, Weight

ExpertWeights = Weight | PackedBf16Weights | Sequence[LinearWeight]  # [experts, out, in]


def prepare_experts(weights: Weight, movable: bool = False) -> ExpertWeights:
    """Converts [experts, out, in] as stored to the form that `fused_experts` reads fastest.

    With `movable`, for EPLB, it is a form that `stored_tensors` can take apart.
    """
    if isinstance(weights, Tensor) and weights.is_cpu:
        return pack_stack(weights) or (weights if movable else [prepare_matrix(each) for each in weights])
    return weights


def stored_tensors(weights: ExpertWeights) -> list[Tensor]:
    """The weights' underlying tensors, each [experts, ...]. Writing to them replaces an expert in place."""
    if isinstance(weights, Quantized):
        return [weights.values, weights.scales]
    stored = weights.weights if isinstance(weights, PackedBf16Weights) else weights
    assert isinstance(stored, Tensor), "these experts were not prepared to be moved"
    return [stored]


@triton_on_gpu
def fused_experts(
    hidden: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w13: ExpertWeights,
    w2: ExpertWeights,
    activation: GatedActivation = SILU,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs. A token's ids are distinct, or -1 to add nothing.

    hidden and the result: [tokens, hidden]; topk_ids and topk_weights: [tokens, top_k]
    w13: [experts, gate | up, hidden]; w2: [experts, hidden, intermediate]
    """
    tokens, ks = torch.where(topk_ids >= 0)
    if not len(tokens):
        return torch.zeros_like(hidden)
    experts, order = topk_ids[tokens, ks].sort(stable=True)
    tokens, ks, counts = tokens[order], ks[order], experts.bincount().tolist()

    def gemm(rows: Tensor, weights: ExpertWeights) -> Tensor:
        if use_fp8_moe(weights, topk_ids):
            return _grouped_linear(fake_quantize(rows, weights), weights, counts).to(rows.dtype)
        return _grouped_linear(rows, weights, counts)

    intermediate = swiglu(gemm(hidden.index_select(0, tokens), w13), activation)
    weighted = gemm(intermediate, w2) * topk_weights[tokens, ks, None]
    return torch.zeros_like(hidden, dtype=torch.float32).index_add_(0, tokens, weighted).to(hidden.dtype)


@triton_on_gpu
def batched_experts(
    hidden: Tensor, counts: Tensor, w13: ExpertWeights, w2: ExpertWeights, activation: GatedActivation = SILU
) -> Tensor:
    """Each expert's output for its first `counts` rows, which come batched by expert. The rest is undefined.

    hidden and the result: [experts, capacity, hidden]; counts: [experts], int32
    """
    output = torch.empty_like(hidden)
    is_used = torch.arange(hidden.shape[1], device=hidden.device) < counts[:, None]
    if is_used.any():
        intermediate = swiglu(_grouped_linear(hidden[is_used], w13, counts.tolist()), activation)
        output[is_used] = _grouped_linear(intermediate, w2, counts.tolist())
    return output


def _grouped_linear(rows: Tensor, weights: ExpertWeights, counts: list[int]) -> Tensor:
    """Grouped GEMM: the first `counts[0]` rows use the first matrix, and so on."""
    if isinstance(weights, PackedBf16Weights):
        return weights(rows, counts)
    groups = enumerate(torch.split(rows, counts))
    return torch.cat([torch_gemm(group, weights[expert]) for expert, group in groups if counts[expert]])
