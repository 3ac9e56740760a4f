"""The parts of `config.json` that every family has.

A family's config lists each key that changes its maths. A value that is not implemented is left
out of the key's type, so that it is refused by name.
"""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator


class ConfigSection(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class RopeConfig(ConfigSection):
    rope_type: Literal["default", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10000.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0


class ModelConfig(ConfigSection):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: RopeConfig
    tie_word_embeddings: bool = False
    attention_bias: Literal[False] = False
    dtype: str | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    quantization_config: None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Published files have `rope_theta` and `rope_scaling`; transformers saves `rope_parameters`."""
        theta = {"rope_theta": keys["rope_theta"]} if "rope_theta" in keys else {}
        return keys | {
            "rope_parameters": theta | (keys.get("rope_parameters") or keys.get("rope_scaling") or {})
        }


class GroupedQueryConfig(ModelConfig):
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self
