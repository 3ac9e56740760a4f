"""GLM-4.7-Flash: DeepSeek V3's network, with wider heads."""

from functools import partial

from pydantic import NonNegativeInt

from crossfeed.models.families.deepseek_v3 import DeepseekV3Config, build_deepseek, build_mtp
from crossfeed.models.families.glm4_moe import GlmConfig
from crossfeed.models.family import Family
from crossfeed.models.layers.mla import MLAttention


class Glm4MoeLiteConfig(GlmConfig, DeepseekV3Config):
    first_k_dense_replace: NonNegativeInt = 1
    routed_scaling_factor: float = 1.8


# The heads are wider than the GPU's prefill kernels take.
attention = partial(MLAttention, absorbs_prefill=True)

FAMILY = Family(
    ("glm4_moe_lite",),
    ("Glm4MoeLiteForCausalLM",),
    Glm4MoeLiteConfig,
    partial(build_deepseek, attention=attention),
    build_mtp=partial(build_mtp, attention=attention),
    supports_cp=True,
)
