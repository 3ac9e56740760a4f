"""Estimates a rank's activation memory, in an eager step and in its CUDA graphs."""

from crossfeed.core.layout import Layout
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import max_bucket
from crossfeed.models.config import ExpertsConfig, ModelConfig
from crossfeed.models.model import LoadedModel

# Working memory (activations), in rows as wide as the hidden state.
_ROWS_PER_TOKEN = 24  # attention, dense MLPs and the residual
_ROWS_PER_EXPERT = 1.5  # a routed expert's output, and its intermediate activation of about half the width
_EXPERT_OUTPUTS_AT_ONCE = 2**29  # values: the fused MoE kernels take more in chunks
_ROWS_PER_ALL_TO_ALL = 2  # received, and summed over the local experts
_ROWS_PER_CHOICE = 6  # deterministic: repeated, packed, received, unpacked, computed and returned
_ROWS_PER_CP_GATHER = 3  # of the CP ranks' outputs: sent, received and reordered
_GRAPH_BASE_BYTES = 2**29  # attention's scratch, and the driver's copy of the graphs


def activation_bytes(
    config: ModelConfig, stage: LoadedModel, layout: Layout, tokens: int, deterministic: bool
) -> int:
    """Estimates a step's activations. They grow with DP, as a rank may receive all tokens."""
    rows = _ROWS_PER_TOKEN / layout.cp_size + _ROWS_PER_CP_GATHER * (layout.cp_size > 1)
    step = tokens * config.hidden_size
    values = rows * step
    if isinstance(config, ExpertsConfig) and stage.idle_moe_forwards:
        received = layout.dp_size * step
        values += _ROWS_PER_EXPERT * min(received * config.num_experts_per_tok, _EXPERT_OUTPUTS_AT_ONCE)
        values += _ROWS_PER_ALL_TO_ALL * received * (layout.ep_size > 1)
        values += _ROWS_PER_CHOICE * step * _expanded_rows(config, layout, deterministic)
    return int(values * stage.dtype.itemsize)


def graph_bytes(
    config: ModelConfig, stage: LoadedModel, layout: Layout, limits: SchedulerLimits, deterministic: bool
) -> int:
    """Estimates the memory that a rank's CUDA graphs share."""
    tokens = max_bucket(limits, config.hidden_size, layout)
    # A graph receives into room for the worst case.
    rows = _ROWS_PER_ALL_TO_ALL * layout.dp_size * tokens * _expanded_rows(config, layout, deterministic)
    expanded_bytes = rows * config.hidden_size * stage.dtype.itemsize
    return _GRAPH_BASE_BYTES + activation_bytes(config, stage, layout, tokens, deterministic) + expanded_bytes


def _expanded_rows(config: ModelConfig, layout: Layout, deterministic: bool) -> int:
    """The rows that a token becomes in a deterministic all-to-all, or 0 without one."""
    is_expanded = deterministic and layout.ep_size > 1
    return config.num_experts_per_tok if is_expanded and isinstance(config, ExpertsConfig) else 0
