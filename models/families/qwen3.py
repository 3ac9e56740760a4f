"""Qwen3's dense models: Llama with QK norm."""

from pydantic import PositiveInt

from crossfeed.models.builder import Builder
from crossfeed.models.families.qwen2 import Qwen2Config
from crossfeed.models.family import Family
from crossfeed.models.layers.attention import llama_attention
from crossfeed.models.layers.decoder import Block, Decoder
from crossfeed.models.layers.mlp import GatedMLP


class Qwen3Config(Qwen2Config):
    head_dim: PositiveInt = 128


def build_qwen3(build: Builder, config: Qwen3Config) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        return Block(
            llama_attention(layer / "self_attn", config, qk_norm=True),
            GatedMLP(layer / "mlp", config.hidden_size, config.intermediate_size),
        )

    return Decoder(build, config, block)


FAMILY = Family(("qwen3",), ("Qwen3ForCausalLM",), Qwen3Config, build_qwen3, attention_type="gqa")
