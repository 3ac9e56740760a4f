"""The routed experts' MLPs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossfeed.models.kernels.activation import SILU, GatedActivation, swiglu
from crossfeed.models.kernels.cpu_bf16_gemm import SixteenBit
from crossfeed.models.kernels.cpu_matrix import pack_together
from crossfeed.models.kernels.dispatch import triton_on_gpu
from crossfeed.models.kernels.fp8_gemm import rounded, rounds_for_experts
from crossfeed.models.kernels.linear import Matrix, multiply, prepare_matrix
from crossfeed.models.quantization.quantized import Quantized, Weight

ExpertMatrices = Weight | SixteenBit | Sequence[Matrix]  # [experts, out, in]


def prepare_experts(weights: Weight, movable: bool = False) -> ExpertMatrices:
    """Takes [experts, out, in] as stored. Returns it in the form that `fused_experts` reads fastest.

    With `movable`, that is one which `stored_tensors` can take apart.
    """
    if isinstance(weights, Tensor) and weights.is_cpu:
        return pack_together(weights) or (weights if movable else [prepare_matrix(each) for each in weights])
    return weights


def stored_tensors(matrices: ExpertMatrices) -> list[Tensor]:
    """Each is [experts, ...]. Writing to them replaces an expert in place."""
    if isinstance(matrices, Quantized):
        return [matrices.values, matrices.scales]
    stored = matrices.weights if isinstance(matrices, SixteenBit) else matrices
    assert isinstance(stored, Tensor), "these experts were not prepared to be moved"
    return [stored]


@triton_on_gpu
def fused_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
    gating: GatedActivation = SILU,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs. Its ids are distinct, or -1 to add nothing.

    hidden and the result: [tokens, hidden]; expert_ids and weights: [tokens, top_k]
    gate_up: [experts, gate | up, hidden]; down: [experts, hidden, width]
    """
    tokens, choices = torch.where(expert_ids >= 0)
    if not len(tokens):
        return torch.zeros_like(hidden)
    experts, order = expert_ids[tokens, choices].sort(stable=True)
    tokens, choices, counts = tokens[order], choices[order], experts.bincount().tolist()

    def product(rows: Tensor, matrices: ExpertMatrices) -> Tensor:
        if rounds_for_experts(matrices, expert_ids):
            return _grouped_linear(rounded(rows, matrices), matrices, counts).to(rows.dtype)
        return _grouped_linear(rows, matrices, counts)

    activations = swiglu(product(hidden.index_select(0, tokens), gate_up), gating)
    weighted = product(activations, down) * weights[tokens, choices, None]
    return torch.zeros_like(hidden, dtype=torch.float32).index_add_(0, tokens, weighted).to(hidden.dtype)


@triton_on_gpu
def batched_experts(
    hidden: Tensor,
    counts: Tensor,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
    gating: GatedActivation = SILU,
) -> Tensor:
    """For rows that come sorted: each expert's output for its first `counts` rows. The rest is undefined.

    hidden and the result: [experts, capacity, hidden]; counts: [experts], int32
    """
    output = torch.empty_like(hidden)
    is_used = torch.arange(hidden.shape[1], device=hidden.device) < counts[:, None]
    if is_used.any():
        activations = swiglu(_grouped_linear(hidden[is_used], gate_up, counts.tolist()), gating)
        output[is_used] = _grouped_linear(activations, down, counts.tolist())
    return output


def _grouped_linear(rows: Tensor, matrices: ExpertMatrices, counts: list[int]) -> Tensor:
    """The first `counts[0]` rows meet the first matrix, and so on."""
    if isinstance(matrices, SixteenBit):
        return matrices(rows, counts)
    groups = enumerate(torch.split(rows, counts))
    return torch.cat([multiply(group, matrices[expert]) for expert, group in groups if counts[expert]])
