"""Llama: GQA and a dense MLP."""

from typing import Literal

from pydantic import PositiveInt

from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig
from crossfeed.models.family import Family
from crossfeed.models.layers.attention import llama_attention
from crossfeed.models.layers.decoder import Block, Decoder
from crossfeed.models.layers.mlp import GatedMLP


class LlamaConfig(GroupedQueryConfig):
    intermediate_size: PositiveInt
    rope_interleaved: Literal[False] = False


def build_llama(build: Builder, config: LlamaConfig) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        return Block(
            llama_attention(layer / "self_attn", config),
            GatedMLP(layer / "mlp", config.hidden_size, config.intermediate_size),
        )

    return Decoder(build, config, block)


FAMILY = Family(("llama",), ("LlamaForCausalLM",), LlamaConfig, build_llama, attention_type="gqa")
