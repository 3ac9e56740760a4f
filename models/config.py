"""The parts of `config.json` that families share.

A family's config lists each key that changes its maths. A value that is not implemented is left
out of the key's type, so that it is refused by name. Published files and transformers' re-saves name
some keys differently, and both are read.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from crossfeed.core.scheduler.speculation import Method
from crossfeed.models.quantization.config import QuantizationConfig
from crossfeed.models.quantization.methods import parse_quantization

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
OneIfNull = Annotated[PositiveInt, BeforeValidator(lambda value: 1 if value is None else value)]


def aliased(*names: str, **options: Any) -> Any:
    """A field that may be given under any of these names."""
    return Field(validation_alias=AliasChoices(*names), **options)


def describe_problems(error: ValidationError) -> str:
    return "; ".join(map(_describe, error.errors()))


def _describe(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if not key:
        return str(problem["msg"]).removeprefix("Value error, ")
    if problem["type"] == "value_error" and key.startswith("quantization_config"):  # too long to show
        return f"{key}: {problem['ctx']['error']}"
    if problem["type"] == "missing":
        return f"{key} is missing"
    detail = "" if problem["type"] == "none_required" else f" ({problem['msg'].lower()})"
    return f"{key} = {problem['input']!r} is not supported{detail}"


def _scaling(keys: dict[str, Any]) -> dict[str, Any]:
    """`rope_scaling`, which overrides `rope_parameters` where a file has both."""
    scaling = keys.get("rope_scaling") or {}
    return ({"rope_type": scaling["type"]} if "type" in scaling else {}) | scaling


class ConfigSection(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class RopeConfig(ConfigSection):
    rope_type: Literal["default", "llama3", "yarn", "deepseek_yarn"] = aliased(
        "rope_type", "type", default="default"
    )
    rope_theta: float = Field(10000.0, gt=1)
    partial_rotary_factor: float | None = Field(None, gt=0, le=1)
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # YaRN
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    truncate: Literal[True] = True
    llama_4_scaling_beta: None = None

    @property
    def is_yarn(self) -> bool:
        return self.rope_type in ("yarn", "deepseek_yarn")

    @model_validator(mode="after")
    def _check_trained_context(self) -> Self:
        is_complete = self.original_max_position_embeddings and "factor" in self.model_fields_set
        if self.rope_type != "default" and not is_complete:
            raise ValueError(f"{self.rope_type} needs factor and original_max_position_embeddings")
        return self


class ModelConfig(ConfigSection):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: RopeConfig
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    eos_token_id: int | list[int] | None = None
    dtype: str | None = aliased("dtype", "torch_dtype", default=None)
    quantization_config: Annotated[QuantizationConfig | None, PlainValidator(parse_quantization)] = None

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, keys: dict[str, Any]) -> dict[str, Any]:
        keys = cls.normalize_keys(dict(keys))
        rope = {name: keys[name] for name in ("rope_theta", "partial_rotary_factor") if keys.get(name)}
        return keys | {"rope_parameters": rope | (keys.get("rope_parameters") or {}) | _scaling(keys)}

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """A hook for a family whose published and re-saved configs differ by more than the keys' names."""
        return keys

    @property
    def own_drafter(self) -> Method:
        """The drafter that the config says is stored with the model. Its tensors may have been left out."""
        return "none"

    @property
    def trained_drafts(self) -> int | None:
        """How many tokens a block drafter was trained to predict in a pass, if the config describes one."""
        return None

    @staticmethod
    def check_rotary_width(channels: int, *head_sizes: int) -> None:
        if channels % 2 or channels > min(head_sizes):
            raise ValueError(f"the rotary width, {channels}, must be even and at most {min(head_sizes)}")

    def check_per_layer(self, *names: str) -> None:
        for name in names:
            values = getattr(self, name)
            if values is not None and len(values) < self.num_hidden_layers:
                raise ValueError(f"{name} has {len(values)} entries for {self.num_hidden_layers} layers")


class GroupedQueryConfig(ModelConfig):
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_channels(self) -> int:
        return int(self.head_size * (self.rope_parameters.partial_rotary_factor or 1))

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        self.check_rotary_width(self.rotary_channels, self.head_size)
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self


class ExpertsConfig(ModelConfig):
    """Routed and shared experts. The defaults are DeepSeek V3's rule, without groups."""

    experts: PositiveInt = aliased("n_routed_experts", "num_experts", "num_local_experts")
    num_experts_per_tok: PositiveInt
    shared_experts: NonNegativeInt | None = aliased("n_shared_experts", "num_shared_experts", default=None)
    scoring_func: Scoring = aliased("scoring_func", "score_function", default="sigmoid")
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: OneIfNull = 1
    topk_group: OneIfNull = 1

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        if self.experts % self.n_group or self.topk_group > self.n_group:
            raise ValueError(
                f"{self.experts} experts do not fit n_group = {self.n_group} and topk_group = {self.topk_group}"
            )
        if self.num_experts_per_tok > self.experts // self.n_group * self.topk_group:
            raise ValueError("num_experts_per_tok is more than the experts that a token may choose from")
        return self


class DenseFirstConfig(ExpertsConfig):
    """The first layers have a dense MLP, and the checkpoint may end in MTP layers."""

    intermediate_size: PositiveInt
    moe_intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt = 0
    moe_layer_freq: OneIfNull = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    num_nextn_predict_layers: NonNegativeInt = 0

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "sparse"
        return layer >= self.first_k_dense_replace and layer % self.moe_layer_freq == 0

    @property
    def own_drafter(self) -> Method:
        return "mtp" if self.num_nextn_predict_layers else "none"

    @property
    def mtp_layers(self) -> list[str]:
        return [f"model.layers.{self.num_hidden_layers + n}" for n in range(self.num_nextn_predict_layers)]

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        self.check_per_layer("mlp_layer_types")
        return self
