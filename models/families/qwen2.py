"""Qwen2 and Qwen2.5: Llama with a bias on QKV."""

from typing import Literal

from pydantic import PositiveInt

from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig
from crossfeed.models.family import Family
from crossfeed.models.layers.attention import llama_attention
from crossfeed.models.layers.decoder import Block, Decoder
from crossfeed.models.layers.mlp import GatedMLP


class Qwen2Config(GroupedQueryConfig):
    intermediate_size: PositiveInt
    use_sliding_window: Literal[False] = False
    layer_types: list[Literal["full_attention"]] | None = None
    dual_chunk_attention_config: None = None


def build_qwen2(build: Builder, config: Qwen2Config) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        return Block(
            llama_attention(layer / "self_attn", config, bias=True),
            GatedMLP(layer / "mlp", config.hidden_size, config.intermediate_size),
        )

    return Decoder(build, config, block)


FAMILY = Family(("qwen2",), ("Qwen2ForCausalLM",), Qwen2Config, build_qwen2, attention_type="gqa")
