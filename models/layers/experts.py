"""Routed experts, spread over the ranks of a group."""

import torch
from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.kernels.experts import expert_mlp, prepare_experts
from crossfeed.models.parallel import Routed


class RoutedExperts:
    def __init__(
        self, build: Builder, local_experts: range, gate_up: Tensor, down: Tensor, top_k: int
    ) -> None:
        """gate_up: [local experts, gate | up, hidden]; down: [local experts, hidden, width]"""
        self._local_experts = local_experts
        self._all_to_all = build.all_to_all
        self._no_tokens = Routed(
            gate_up.new_empty(0, gate_up.shape[2]),
            gate_up.new_empty(0, top_k, dtype=torch.int32),
            gate_up.new_empty(0, top_k, dtype=torch.float32),
        )
        self._gate_up, self._down = prepare_experts(gate_up), prepare_experts(down)
        build.declared.expert_services.append(self._serve_peers)

    def __call__(self, tokens: Routed, group_tokens: tuple[int, ...]) -> Tensor:
        """[tokens, hidden]: each token's weighted sum of its experts' outputs."""
        received, handle = self._all_to_all.dispatch(tokens, self._local_experts, group_tokens)
        return self._all_to_all.combine(expert_mlp(*received, self._gate_up, self._down), handle)

    def _serve_peers(self, group_tokens: tuple[int, ...]) -> None:
        self(self._no_tokens, group_tokens)
