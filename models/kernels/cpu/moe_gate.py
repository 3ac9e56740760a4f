"""The MoE gate, without groups or redundant experts."""

import torch
from torch import Tensor

from crossfeed.core.scheduler.sequence import PADDING_SLOT
from crossfeed.models.kernels.cpu.library import call, takes
from crossfeed.models.kernels.moe_gate import ExpertMap, GateConfig


def select_experts(
    hidden: Tensor,
    gate_weight: Tensor,
    config: GateConfig,
    bias: Tensor | None = None,
    fixed_ids: Tensor | None = None,
    expert_map: ExpertMap | None = None,
) -> tuple[Tensor, Tensor] | None:
    if expert_map is None or expert_map.physical_ids is not None or expert_map.skips_padding:
        return None
    is_plain = (
        fixed_ids is None and config.kept_groups >= config.groups and config.scoring in ("softmax", "sigmoid")
    )
    if not is_plain or not takes(hidden, gate_weight):
        return None
    tokens = hidden.shape[0]
    ids, weights = (
        hidden.new_empty(tokens, config.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)
    )
    call(
        "select_experts",
        *(
            hidden.contiguous(),
            gate_weight.contiguous(),
            None if bias is None else bias.contiguous(),
            ids,
            weights,
        ),
        *(tokens, *gate_weight.shape, config.top_k, config.scoring == "softmax", config.normalise),
        *(float(config.scale), expert_map.counts, expert_map.slots.contiguous(), PADDING_SLOT),
    )
    return ids, weights
