"""The MoE gate, without groups."""

import torch
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.kernels.cpu.library import call, takes
from crossfeed.models.kernels.moe_gate import ExpertMap, GateConfig, physical_experts


def select_experts(
    hidden: Tensor,
    gate_weight: Tensor,
    config: GateConfig,
    bias: Tensor | None = None,
    fixed_ids: Tensor | None = None,
    expert_map: ExpertMap | None = None,
) -> tuple[Tensor, Tensor] | None:
    is_plain = (
        fixed_ids is None and config.kept_groups >= config.groups and config.scoring in ("softmax", "sigmoid")
    )
    if expert_map is None or not is_plain or not takes(hidden, gate_weight):
        return None
    tokens = hidden.shape[0]
    ids, weights = (
        hidden.new_empty(tokens, config.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)
    )
    call(
        "select_experts",
        *(
            hidden.float().contiguous(),
            gate_weight.contiguous(),
            None if bias is None else bias.contiguous(),
            ids,
            weights,
            weights.new_empty(tokens, gate_weight.shape[0]),
        ),
        *(tokens, *gate_weight.shape, config.top_k, config.scoring == "softmax", config.normalise),
        *(float(config.scale), expert_map.counts, expert_map.slots.contiguous(), PADDING_SLOT),
    )
    return physical_experts(ids, expert_map), weights
