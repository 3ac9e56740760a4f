"""DeepSeek V3.2: V3 with sparse MLA (DSA), where an indexer picks the positions that each token attends to."""

from functools import partial
from typing import Literal, Self

from pydantic import PositiveInt, model_validator
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v3 import DeepseekV3Config, build_deepseek, build_mtp
from crossfeed.models.family import Family
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.indexer_inputs import IndexKeys, prepare_indexer_inputs
from crossfeed.models.kernels.mla_decode import indexer_topk
from crossfeed.models.kernels.rope import Rotary
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.mla import MLAttention

_KEY_NORM_EPS = 1e-6


class DeepseekV32Config(DeepseekV3Config):
    q_lora_rank: PositiveInt
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt
    indexer_rope_interleave: bool = False
    # Every layer makes its own selection.
    layer_types: list[Literal["indexed_attention", "deepseek_sparse_attention"]] | None = None
    index_topk_freq: Literal[1] = 1
    index_topk_pattern: None = None

    @model_validator(mode="after")
    def _check_indexer(self) -> Self:
        self.check_rotary_width(self.qk_rope_head_dim, self.index_head_dim)
        return self


class LightningIndexer:
    """The lightning indexer: score(t, s) = sum over heads of weight(t) * relu(query(t) . key(s))"""

    def __init__(self, build: Builder, config: DeepseekV32Config, rotary: Rotary) -> None:
        size = config.index_head_dim
        self._weights = Linear(build.tensor("weights_proj.weight", config.index_n_heads, config.hidden_size))
        self._key_norm = (
            build.tensor("k_norm.weight", size),
            build.tensor("k_norm.bias", size),
            _KEY_NORM_EPS,
        )
        self._rotary = rotary._replace(adjacent=config.indexer_rope_interleave)
        self._cache = build.paged_state("index_keys", None, size, fp8=bool(build.act_quant))
        self._top_k = config.index_topk

    def __call__(self, hidden: LinearInput, keys: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        """Returns [tokens, top_k] positions, or -1. keys: [tokens, size]; queries: [tokens, heads * size]"""
        cache, queries = batch.state[self._cache], queries.view(len(keys), -1, keys.shape[1])
        inputs = prepare_indexer_inputs(
            queries, self._weights(hidden), cache, batch, self._rotary, 0, IndexKeys(keys, *self._key_norm)
        )
        batch.exchange(cache)
        return indexer_topk(*inputs, cache, batch, self._top_k)


class SparseMLAttention:
    def __init__(self, build: Builder, config: DeepseekV32Config) -> None:
        indexer, size = build / "indexer", config.index_head_dim
        self._attention = MLAttention(
            build,
            config,
            fused_with_input=[indexer.matrix("wk", size, config.hidden_size)],
            fused_with_queries=[indexer.matrix("wq_b", config.index_n_heads * size, config.q_lora_rank)],
        )
        self._indexer = LightningIndexer(indexer, config, self._attention.rotary)

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        queries, index_keys, index_queries = self._attention.project_and_store(hidden, batch)
        selected = self.select(hidden, index_keys, index_queries, batch)
        return self._attention.attend_sparsely(queries, selected, batch)

    def select(self, hidden: LinearInput, keys: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        return self._indexer(hidden, keys, queries, batch)


FAMILY = Family(
    ("deepseek_v32",),
    ("DeepseekV32ForCausalLM",),
    DeepseekV32Config,
    partial(build_deepseek, attention=SparseMLAttention),
    build_mtp=partial(build_mtp, attention=SparseMLAttention),
    supports_cp=True,
    attention_type="sparse",
)
