"""Fused MoE: the routed experts' MLPs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossfeed.models.kernels import ops
from crossfeed.models.kernels.act_quant import LinearInput, from_fp8, unquantized
from crossfeed.models.kernels.activation import SILU, GatedActivation, swiglu
from crossfeed.models.kernels.cpu.gemm import PackedBf16Weights, pack_stack
from crossfeed.models.kernels.dispatch import dispatch_by_device, dispatch_by_mode
from crossfeed.models.kernels.fp8_gemm import fake_quantize, is_w8a8
from crossfeed.models.kernels.linear import LinearWeight, prepare_matrix, torch_gemm
from crossfeed.models.kernels.mxfp4 import PackedMxfp4
from crossfeed.models.quantization.quantized import ActQuant, Quantized, Weight

ExpertWeights = Weight | PackedMxfp4 | PackedBf16Weights | Sequence[LinearWeight]  # [experts, out, in]


@dispatch_by_mode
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
        return list(weights.tensors.values())
    if isinstance(weights, PackedMxfp4):
        return [weights.words, weights.offsets, weights.base_exponents]
    stored = weights.weights if isinstance(weights, PackedBf16Weights) else weights
    assert isinstance(stored, Tensor), "these experts were not prepared to be moved"
    return [stored]


def experts_act_quant(w13: ExpertWeights, w2: ExpertWeights) -> ActQuant | None:
    """How the activations of both GEMMs are quantized, for W8A8 or W4A8. None if they are not."""
    return w13.act_quant if isinstance(w13, PackedMxfp4) or (is_w8a8(w13) and is_w8a8(w2)) else None


@dispatch_by_device
def fused_experts(
    hidden: LinearInput,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w13: ExpertWeights,
    w2: ExpertWeights,
    activation: GatedActivation = SILU,
    expected_ids: int | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs. A token's ids are distinct, or -1 to add nothing.

    hidden and the result: [tokens, hidden]; topk_ids and topk_weights: [tokens, top_k]
    w13: [experts, gate | up, hidden]; w2: [experts, hidden, intermediate]
    expected_ids: for rows from an all-to-all, about how many ids are not -1. Tiles are then chosen for that many,
        and the result of a token whose ids are all -1 is undefined.
    """
    quant = experts_act_quant(w13, w2)
    rows = fake_quantize(hidden, quant) if quant else unquantized(hidden)
    output = torch.zeros_like(rows, dtype=torch.float32)
    tokens, ks = torch.where(topk_ids >= 0)
    if len(tokens):
        experts, order = topk_ids[tokens, ks].sort(stable=True)
        tokens, ks, counts = tokens[order], ks[order], experts.bincount().tolist()
        outputs = _expert_mlp(rows.index_select(0, tokens), counts, w13, w2, activation, hidden.dtype)
        output.index_add_(0, tokens, outputs * topk_weights[tokens, ks, None])
    return output.to(hidden.dtype)


@dispatch_by_device
def batched_experts(
    hidden: LinearInput,
    counts: Tensor,
    w13: ExpertWeights,
    w2: ExpertWeights,
    activation: GatedActivation,
    expected_rows: int,
) -> Tensor:
    """Each expert's output for its first `counts` rows, which come batched by expert. The rest is undefined.

    hidden: [experts, capacity, hidden], or quantized with its values' first two dimensions as one
    counts: [experts], int32, whose sum is about `expected_rows`; the result: [experts, capacity, hidden]
    """
    quant = experts_act_quant(w13, w2)
    if isinstance(hidden, Tensor):
        rows = fake_quantize(hidden.flatten(0, 1), quant).view_as(hidden) if quant else hidden
    else:
        values = hidden.values.view(len(counts), -1, hidden.values.shape[1])
        rows = from_fp8(values, hidden.scales, torch.float32 if quant else hidden.dtype, counts)
    output = torch.empty_like(rows, dtype=hidden.dtype)
    is_used = torch.arange(rows.shape[1], device=rows.device) < counts[:, None]
    if is_used.any():
        output[is_used] = _expert_mlp(rows[is_used], counts.tolist(), w13, w2, activation, hidden.dtype)
    return output


@dispatch_by_device
def sum_experts(outputs: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Each token's weighted sum, in the order of its choices. outputs: [tokens, top_k, hidden], zero for an id of -1"""
    weights = truncate_topk_weights(topk_weights.where(topk_ids >= 0, 0), outputs.dtype)
    return ops.matmul(weights[:, None], outputs)[:, 0].to(outputs.dtype)


def truncate_topk_weights(topk_weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Drops low mantissa bits, so that a weight times a bfloat16 fits float32, and FMA does not change a sum."""
    return (topk_weights.view(torch.int32) & topk_weight_mask(dtype)).view(torch.float32)


def topk_weight_mask(dtype: torch.dtype) -> int:
    """Keeps 16 of a float32's 24 significant bits, since bfloat16 has eight."""
    return -(2**8) if dtype == torch.bfloat16 else -1


def _expert_mlp(
    rows: Tensor,
    counts: list[int],
    w13: ExpertWeights,
    w2: ExpertWeights,
    activation: GatedActivation,
    dtype: torch.dtype,
) -> Tensor:
    """For FP8 products, `rows` are from `fake_quantize`."""
    intermediate = swiglu(_grouped_linear(rows, w13, counts).to(dtype), activation)
    if quant := experts_act_quant(w13, w2):
        intermediate = fake_quantize(intermediate, quant)
    return _grouped_linear(intermediate, w2, counts).to(dtype)


def _grouped_linear(rows: Tensor, weights: ExpertWeights, counts: list[int]) -> Tensor:
    """Grouped GEMM: the first `counts[0]` rows use the first matrix, and so on."""
    groups = enumerate(torch.split(rows, counts))
    return torch.cat([torch_gemm(group, weights[expert]) for expert, group in groups if counts[expert]])
