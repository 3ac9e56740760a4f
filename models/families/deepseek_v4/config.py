"""DeepSeek V4's `config.json`."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from crossfeed.core.scheduler.speculation import Method
from crossfeed.models.config import ExpertsConfig, RopeConfig, Scoring, aliased

SPARSE_RATIO = 4  # compressed sparse attention (CSA): entries overlap, and an indexer picks among them


class DeepseekV4Config(ExpertsConfig):
    num_key_value_heads: Literal[1] = 1
    head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    q_lora_rank: PositiveInt
    o_groups: PositiveInt
    o_lora_rank: PositiveInt
    sliding_window: PositiveInt
    compress_ratios: list[Literal[0, 4, 128]]  # by layer; 0 is the window alone
    compress_rope: RopeConfig  # for layers that compress; the others use `rope_parameters`
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt

    hc_mult: PositiveInt = 4
    hc_sinkhorn_iters: PositiveInt = 20
    hc_eps: PositiveFloat = 1e-6

    moe_intermediate_size: PositiveInt
    shared_experts: NonNegativeInt | None = aliased("n_shared_experts", default=1)
    scoring_func: Scoring = "sqrtsoftplus"
    routed_scaling_factor: float = 1.5
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    swiglu_limit: PositiveFloat = 10.0
    mlp_layer_types: list[Literal["hash_moe", "moe"]]
    num_nextn_predict_layers: NonNegativeInt = 0

    dspark_block_size: NonNegativeInt | None = None  # a DSpark drafter replaces the MTP layer
    dspark_layers: PositiveInt = aliased("n_mtp_layers", default=3)  # whatever num_nextn_predict_layers says
    dspark_target_layer_ids: list[int] = Field(default_factory=list)  # it takes these layers' outputs
    dspark_noise_token_id: int | None = None
    dspark_markov_rank: int | None = None

    @property
    def own_drafter(self) -> Method:
        if self.dspark_block_size:
            return "dspark"
        return "mtp" if self.num_nextn_predict_layers else "none"

    @property
    def trained_drafts(self) -> int | None:
        return self.dspark_block_size

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Fills in, from a published or a re-saved config, the per-layer lists and the two kinds of RoPE."""
        if "compress_ratios" not in keys and "layer_types" in keys:
            rates = {
                "compressed_sparse_attention": 4,
                "heavily_compressed_attention": 128,
                "sliding_attention": 0,
            }
            rates |= keys.get("compress_rates") or {}
            keys["compress_ratios"] = [rates.get(kind, kind) for kind in keys["layer_types"]]
        if not keys.get("mlp_layer_types"):
            hashed = keys.get("num_hash_layers", 3)
            keys["mlp_layer_types"] = ["hash_moe"] * hashed + ["moe"] * keys.get("num_hidden_layers", 0)

        rope = keys.pop("rope_scaling", None) or keys.get("rope_parameters") or {}
        compress = rope.get("compress") or rope | {"rope_theta": keys.get("compress_rope_theta", 160000.0)}
        keys["compress_rope"] = {"attention_factor": 1.0} | compress
        keys["rope_parameters"] = rope.get("main") or {"rope_type": "default"}

        if keys.get("expert_dtype") and isinstance(keys.get("quantization_config"), dict):
            keys["quantization_config"] = {"expert_dtype": keys["expert_dtype"]} | keys["quantization_config"]
        return keys

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        self.check_per_layer("compress_ratios", "mlp_layer_types")
        self.check_rotary_width(self.qk_rope_head_dim, self.head_dim, self.index_head_dim)
        if self.num_attention_heads % self.o_groups:
            raise ValueError("num_attention_heads is not a multiple of o_groups")
        return self
