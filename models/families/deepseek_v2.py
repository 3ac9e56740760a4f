"""DeepSeek V2 and V2-Lite: V3's network, with a softmax over all experts and no routing bias."""

from crossfeed.models.config import OneIfNull, Scoring
from crossfeed.models.families.deepseek_v3 import DeepseekV3Config, TopKMethod, build_deepseek
from crossfeed.models.family import Family


class DeepseekV2Config(DeepseekV3Config):
    scoring_func: Scoring = "softmax"
    topk_method: TopKMethod = "greedy"
    norm_topk_prob: bool = False
    routed_scaling_factor: float = 1.0
    n_group: OneIfNull = 1
    topk_group: OneIfNull = 1


FAMILY = Family(
    ("deepseek_v2",), ("DeepseekV2ForCausalLM",), DeepseekV2Config, build_deepseek, supports_cp=True
)
