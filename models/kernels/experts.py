"""The routed experts' MLPs."""

import torch
from torch import Tensor

from crossfeed.models.kernels.activation import swiglu
from crossfeed.models.kernels.linear import linear
from crossfeed.models.kernels.twin import triton_on_gpu


def prepare_experts(weights: Tensor) -> Tensor:
    """Takes [experts, out, in] as stored. Returns it in the form that `expert_mlp` reads fastest."""
    return weights


@triton_on_gpu
def expert_mlp(hidden: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' outputs. Its ids are distinct, or -1 to add nothing.

    hidden and the result: [tokens, hidden]; expert_ids and weights: [tokens, top_k]
    gate_up: [experts, gate | up, hidden]; down: [experts, hidden, width]
    """
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in torch.unique(expert_ids[expert_ids >= 0]).tolist():
        tokens, choices = torch.where(expert_ids == expert)
        computed = linear(swiglu(linear(hidden[tokens], gate_up[expert])), down[expert])
        output.index_add_(0, tokens, computed * weights[tokens, choices, None])
    return output.to(hidden.dtype)
