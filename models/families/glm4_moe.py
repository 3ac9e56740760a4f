"""GLM-4.5 to 4.7: DeepSeek V3's MoE and MTP layer, with GQA that rotates half of each head."""

from functools import partial
from typing import Any

from pydantic import PositiveFloat

from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig, OneIfNull
from crossfeed.models.families.deepseek_v3 import DeepseekMoEConfig, build_deepseek, build_mtp
from crossfeed.models.family import Family
from crossfeed.models.layers.attention import llama_attention
from crossfeed.models.layers.decoder import Sublayer


class GlmConfig(DeepseekMoEConfig):
    """The defaults that all GLM families share."""

    rms_norm_eps: PositiveFloat = 1e-5
    n_group: OneIfNull = 1
    topk_group: OneIfNull = 1


class Glm4MoeConfig(GlmConfig, GroupedQueryConfig):
    attention_bias: bool = False  # type: ignore[assignment]
    use_qk_norm: bool = False

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {"partial_rotary_factor": 0.5, "routed_scaling_factor": 1.0, "first_k_dense_replace": 1} | keys


def attention(build: Builder, config: Glm4MoeConfig) -> Sublayer:
    return llama_attention(build, config, config.attention_bias, config.use_qk_norm)


FAMILY = Family(
    ("glm4_moe",),
    ("Glm4MoeForCausalLM",),
    Glm4MoeConfig,
    partial(build_deepseek, attention=attention),
    build_mtp=partial(build_mtp, attention=attention),
    attention_type="gqa",
)
