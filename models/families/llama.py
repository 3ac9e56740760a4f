"""Llama: grouped-query attention and a dense MLP."""

from typing import Literal

from pydantic import PositiveInt

from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig
from crossfeed.models.layers.attention import GroupedQueryAttention
from crossfeed.models.layers.decoder import Block, Decoder
from crossfeed.models.layers.mlp import GatedMLP


class LlamaConfig(GroupedQueryConfig):
    intermediate_size: PositiveInt
    hidden_act: Literal["silu"] = "silu"
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False


def llama(build: Builder, config: LlamaConfig) -> Decoder:
    def block(layer: Builder) -> Block:
        return Block(
            GroupedQueryAttention(layer / "self_attn", config, scale=config.head_size**-0.5),
            GatedMLP(layer / "mlp", config.hidden_size, config.intermediate_size),
        )

    return Decoder(
        build, config, [block(build / "model.layers" / n) for n in range(config.num_hidden_layers)]
    )
