"""MiniMax M3's `config.json`. Only the language model's part is read."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from crossfeed.core.scheduler.speculation import Method
from crossfeed.models.config import ConfigSection, ExpertsConfig, GroupedQueryConfig, aliased
from crossfeed.models.kernels.activation import SILU, GatedActivation


class SparseAttentionConfig(ConfigSection):
    use_sparse_attention: bool = True
    sparse_attention_freq: list[bool]  # by layer
    sparse_disable_index_value: list[bool] = []  # noqa: RUF012 (pydantic copies it)
    heads: PositiveInt = aliased("sparse_num_index_heads", "index_n_heads")
    size: PositiveInt = aliased("sparse_index_dim", "index_head_dim")
    block_size: PositiveInt = aliased("sparse_block_size", "index_block_size")
    top_k: PositiveInt = aliased("sparse_topk_blocks", "index_topk_blocks")
    local_blocks: NonNegativeInt = aliased("sparse_local_block", "index_local_blocks", default=1)
    sparse_init_block: NonNegativeInt = 0
    sparse_score_type: Literal["max", "lse"] = "max"

    def is_sparse(self, layer: int) -> bool:
        return self.use_sparse_attention and self.sparse_attention_freq[layer]

    def has_values(self, layer: int) -> bool:
        return not any(self.sparse_disable_index_value[layer : layer + 1])


class MiniMaxM3Config(GroupedQueryConfig, ExpertsConfig):
    rotary_dim: PositiveInt | None = None
    use_gemma_norm: bool = True
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_head", "multi_head", "per_layer"] = "per_head"
    attention_output_gate: Literal[False] = False
    sparse_attention_config: SparseAttentionConfig | None = None

    moe_layer_freq: list[bool] | None = None  # by layer
    intermediate_size: PositiveInt  # of a routed expert
    shared_intermediate_size: PositiveInt
    dense_intermediate_size: PositiveInt
    shared_experts: Literal[0, 1] | None = aliased("n_shared_experts", default=1)
    routed_scaling_factor: float = 2.0
    use_routing_bias: bool = True
    hidden_act: Literal["swigluoai", "silu"] = "swigluoai"  # type: ignore[assignment]
    swiglu_alpha: float = 1.702
    swiglu_beta: float = 1.0
    swiglu_limit: PositiveFloat = 7.0
    num_mtp_modules: NonNegativeInt = 0

    @property
    def own_drafter(self) -> Method:
        return "mtp" if self.num_mtp_modules else "none"

    @property
    def activation(self) -> GatedActivation:
        return (
            SILU
            if self.hidden_act == "silu"
            else GatedActivation(self.swiglu_limit, self.swiglu_alpha, self.swiglu_beta)
        )

    @property
    def rotary_channels(self) -> int:
        return self.rotary_dim or super().rotary_channels

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        outer = {"rope_theta": 5e6} | {
            name: keys[name] for name in ("dtype", "torch_dtype", "quantization_config") if keys.get(name)
        }
        keys = outer | {
            name: value for name, value in (keys.get("text_config") or keys).items() if value is not None
        }
        if "mlp_layer_types" not in keys:
            return keys
        # transformers saved it. It writes `silu` and its default `rotary_dim`, and means neither.
        keys |= {"hidden_act": "swigluoai", "rotary_dim": None}
        keys["moe_layer_freq"] = [kind == "sparse" for kind in keys["mlp_layer_types"]]
        sparse = [kind != "full_attention" for kind in keys.get("layer_types", [])]
        from_flat = keys | {"sparse_attention_freq": sparse, "sparse_disable_index_value": sparse}
        return {"sparse_attention_config": from_flat if any(sparse) else None} | keys

    @model_validator(mode="after")
    def _check_attention(self) -> Self:
        self.check_per_layer("moe_layer_freq")
        if self.rope_parameters.partial_rotary_factor and self.rotary_channels != super().rotary_channels:
            raise ValueError("rotary_dim and partial_rotary_factor disagree")
        sparse = self.sparse_attention_config
        if sparse is None or not sparse.use_sparse_attention:
            return self
        if len(sparse.sparse_attention_freq) < self.num_hidden_layers:
            raise ValueError(
                f"sparse_attention_freq has no entry for some of {self.num_hidden_layers} layers"
            )
        if not any(sparse.sparse_attention_freq[: self.num_hidden_layers]):
            return self
        if self.qk_norm_type != "per_head":
            raise ValueError(f"sparse attention needs qk_norm_type per_head, not {self.qk_norm_type}")
        if sparse.heads % self.kv_heads:
            raise ValueError("sparse_num_index_heads is not a multiple of num_key_value_heads")
        if sparse.sparse_init_block + sparse.local_blocks > sparse.top_k:
            raise ValueError(
                "sparse_init_block and sparse_local_block are together more than sparse_topk_blocks"
            )
        if sparse.size < self.rotary_channels:
            raise ValueError("sparse_index_dim is less than the rotary width")
        return self
