"""Kimi K2 to K2.7: DeepSeek V3's network. From K2.5 it is the language model of a vision model."""

from typing import Any

from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v3 import DeepseekV3Config, build_deepseek, build_mtp
from crossfeed.models.family import Family
from crossfeed.models.layers.decoder import Decoder


class KimiK2Config(DeepseekV3Config):
    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        shared = ("dtype", "torch_dtype", "quantization_config", "eos_token_id")
        outer = {name: keys[name] for name in shared if keys.get(name)}
        text = keys.get("text_config") or keys
        return outer | {name: value for name, value in text.items() if value is not None}


def build_kimi_k2(build: Builder, config: KimiK2Config) -> Decoder:
    build.skip("vision_tower", "mm_projector")
    return build_deepseek(build, config)


FAMILY = Family(
    ("kimi_k2", "kimi_k25"),
    ("KimiK25ForConditionalGeneration",),
    KimiK2Config,
    build_kimi_k2,
    build_mtp=build_mtp,
    renames=(
        (r"^language_model\.", ""),
        # As transformers saves them.
        (r"^model\.blocks\.", "model.layers."),
        (r"^model\.mm_projector\.", "mm_projector."),
    ),
    supports_cp=True,
)
