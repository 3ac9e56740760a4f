"""DeepSeek V3.2: V3 with sparse MLA (DSA), where an indexer picks the positions that each token attends to."""

from functools import partial
from typing import Literal, Self

import torch.nn.functional as F
from pydantic import PositiveInt, model_validator
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v3 import DeepseekV3Config, build_deepseek, build_mtp
from crossfeed.models.family import Family
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.mla_decode import indexer_topk
from crossfeed.models.kernels.paged_cache import store
from crossfeed.models.kernels.rope import Rotary, rotate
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
        heads, size, hidden = config.index_n_heads, config.index_head_dim, config.hidden_size
        self._queries = Linear.load(build, config.q_lora_rank, wq_b=heads * size)
        self._key_and_weights = Linear(
            build.matrix("wk", size, hidden), build.tensor("weights_proj.weight", heads, hidden)
        )
        self._key_norm = (build.tensor("k_norm.weight", size), build.tensor("k_norm.bias", size))
        self._rotary = rotary._replace(adjacent=config.indexer_rope_interleave)
        self._cache = build.paged_state("index_keys", None, size)
        self._size, self._top_k = size, config.index_topk

    def __call__(self, hidden: LinearInput, low_rank_queries: LinearInput, batch: Batch) -> Tensor:
        """[tokens, top_k] positions, or -1"""
        projected, cache = self._key_and_weights(hidden), batch.state[self._cache]
        keys = F.layer_norm(projected[:, : self._size], [self._size], *self._key_norm, _KEY_NORM_EPS)
        queries = self._queries(low_rank_queries).view(len(hidden), -1, self._size)
        for vectors in (queries, keys[:, None]):
            rotate(vectors[..., : self._rotary.channels], self._rotary, batch.positions)
        store(keys, cache, batch)
        batch.exchange(cache)
        return indexer_topk(queries, projected[:, self._size :], cache, batch, self._top_k)


class SparseMLAttention:
    def __init__(self, build: Builder, config: DeepseekV32Config) -> None:
        self._attention = MLAttention(build, config)
        self._indexer = LightningIndexer(build / "indexer", config, self._attention.rotary)

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        queries, low_rank = self._attention.project_and_store(hidden, batch)
        return self._attention.attend_sparsely(queries, self._indexer(hidden, low_rank, batch), batch)


FAMILY = Family(
    ("deepseek_v32",),
    ("DeepseekV32ForCausalLM",),
    DeepseekV32Config,
    partial(build_deepseek, attention=SparseMLAttention),
    build_mtp=partial(build_mtp, attention=SparseMLAttention),
    supports_cp=True,
)
