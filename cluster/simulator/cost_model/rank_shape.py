"""The sizes that set a rank's step time, over all layers of the model."""

import math
import re
from typing import NamedTuple

from crossfeed.cluster.planning.outlines import Outlines
from crossfeed.cluster.simulator.cost_model.attention import AttentionKernel, attention_kernels
from crossfeed.core.layout import Layout
from crossfeed.models.config import ExpertsConfig, ModelConfig
from crossfeed.models.families.deepseek_v4.config import DeepseekV4Config


class Matrices(NamedTuple):
    weight_bytes: float
    macs: float  # for each row
    fp8_share: float = 0  # of those


class RankShape(NamedTuple):
    """One TP rank of the target model, without a drafter."""

    layers: int
    matrices: int  # in all layers, with one expert each. It stands for the number of kernels
    hidden: int
    item_bytes: int
    dense: Matrices  # of a mean layer: all but the routed experts
    head: Matrices
    attention: list[AttentionKernel]
    elementwise_bytes: float  # that elementwise kernels move for a token in a layer
    moe_layers: int = 0
    expert: Matrices = Matrices(0, 0)  # one, in one layer
    experts: int = 0
    top_k: int = 0


def rank_shape(outlines: Outlines, has_w4a8: bool, tp_size: int) -> RankShape:
    """Without `has_w4a8`, 4-bit experts are multiplied in 16 bits."""
    checkpoint, config = outlines.checkpoint, outlines.checkpoint.config
    dense_macs = routed_macs = matrices = 0
    for name, size in checkpoint.matrix_shapes().items():
        if size[0] != config.vocab_size:
            matrices += 1
            if len(size) == 3 or re.search(r"experts\.\d+\.", name):
                routed_macs += math.prod(size[-2:])
            else:
                dense_macs += math.prod(size)

    (whole,), (rank,) = (outlines.without_experts(Layout(tp_size=size)) for size in (1, tp_size))
    layers, item = config.num_hidden_layers, rank.model.dtype.itemsize
    table = config.vocab_size * config.hidden_size
    tables_bytes = table * item * (1 if config.tie_word_embeddings else 2)
    whole_bytes, dense_bytes = (
        whole.model.weight_bytes - tables_bytes,
        rank.model.weight_bytes - tables_bytes / tp_size,
    )

    def fp8_share(weight_bytes: float, weights: float) -> float:
        """Matrices that stay 16-bit show in the bytes per weight."""
        is_fp8 = checkpoint.fp8.products and (has_w4a8 or weight_bytes >= weights)
        return min(max(2 - weight_bytes / weights, 0), 1) if is_fp8 else 0

    rank_macs = dense_macs * dense_bytes / whole_bytes  # some matrices are replicated under TP
    shape = RankShape(
        layers,
        matrices,
        config.hidden_size,
        item,
        Matrices(dense_bytes / layers, rank_macs / layers, fp8_share(whole_bytes, dense_macs)),
        Matrices(table * item / tp_size, table / tp_size),
        attention_kernels(config, rank.model.states, tp_size),
        item * _elementwise_values(config, tp_size),
    )
    if not (isinstance(config, ExpertsConfig) and (moe_layers := len(rank.model.expert_layers))):
        return shape
    expert = Matrices(
        rank.slot_bytes / moe_layers, routed_macs / moe_layers, fp8_share(rank.slot_bytes, routed_macs)
    )
    return shape._replace(
        moe_layers=moe_layers, expert=expert, experts=config.experts, top_k=config.num_experts_per_tok
    )


def _elementwise_values(config: ModelConfig, tp_size: int) -> float:
    """Other families' norms and RoPE are part of the kernel table's dense rows."""
    if not isinstance(config, DeepseekV4Config):
        return 0
    # Each of two hyper-connections reads the residual streams three times, and writes them.
    streams = 2 * 4 * config.hc_mult * config.hidden_size
    # The queries' norm and the outputs' inverse RoPE each read and write every head.
    return streams + 2 * 2 * config.num_attention_heads * config.head_dim / tp_size
