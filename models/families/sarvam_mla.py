"""Sarvam 105B: DeepSeek V3's network, with full-rank queries and, unless its config says so, no expert groups."""

from crossfeed.models.config import OneIfNull
from crossfeed.models.families.deepseek_v3 import DeepseekV3Config, build_deepseek
from crossfeed.models.family import Family


class SarvamMLAConfig(DeepseekV3Config):
    moe_router_enable_expert_bias: bool = True
    n_group: OneIfNull = 1
    topk_group: OneIfNull = 1

    @property
    def has_routing_bias(self) -> bool:
        return self.moe_router_enable_expert_bias


FAMILY = Family(("sarvam_mla",), ("SarvamMLAForCausalLM",), SarvamMLAConfig, build_deepseek, supports_cp=True)
