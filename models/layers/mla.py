"""Multi-head latent attention (MLA): all heads' keys and values are linear in one cached vector per token."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import ConfigSection, ModelConfig
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.bmm import bmm_per_head, bmm_per_head_quantized
from crossfeed.models.kernels.mla_decode import mla_absorbed_attention, sparse_mla_attention
from crossfeed.models.kernels.mla_prefill import mla_prefill_attention, store_mla_kv
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.layers.rotary import build_rotary, yarn_mscale
from crossfeed.models.quantization.quantized import Weight


class QueryScaling(ConfigSection):
    """Queries are multiplied by 1 + beta * ln(1 + floor(position / original_max_position_embeddings))."""

    original_max_position_embeddings: PositiveInt
    beta: float


class MLAConfig(ModelConfig):
    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True
    llama_4_scaling: QueryScaling | None = None
    use_mla: Literal[True] = True


class MLAttention:
    def __init__(
        self,
        build: Builder,
        config: MLAConfig,
        fused_with_input: Sequence[Weight] = (),
        fused_with_queries: Sequence[Weight] = (),
        absorbs_prefill: bool = False,
    ) -> None:
        """An indexer's projections of the input, and of the low-rank queries, may share this layer's GEMMs."""
        self._config = config
        # Absorbed and expanded MLA round differently, and any token may be computed in a chunk or as a decode.
        self._absorbs_prefill = absorbs_prefill or build.deterministic
        heads = build.tp.heads(config.num_attention_heads, "num_attention_heads")
        self._heads, hidden, eps = len(heads), config.hidden_size, config.rms_norm_eps
        query_size = config.qk_nope_head_dim + config.qk_rope_head_dim
        self._entry_width = config.kv_lora_rank + config.qk_rope_head_dim
        self._query_width = self._heads * query_size
        if rank := config.q_lora_rank:
            self._query_norm = RMSNorm(build / "q_a_layernorm", rank, eps)
            self._query_up = Linear(*fused_with_queries, build.matrix("q_b_proj", heads * query_size, rank))
        self._input = Linear(
            *fused_with_input,
            build.matrix("q_a_proj", rank, hidden)
            if rank
            else build.matrix("q_proj", heads * query_size, hidden),
            build.matrix("kv_a_proj_with_mqa", self._entry_width, hidden),
        )
        self._input_widths = [sum(map(len, fused_with_input)), rank or self._query_width, self._entry_width]
        self._latent_norm = RMSNorm(build / "kv_a_layernorm", config.kv_lora_rank, eps)
        # [heads, nope key | value, latent]. Decode multiplies by its transpose too, so it is kept unquantized.
        self._up = build.dense_matrix(
            "kv_b_proj", heads * (config.qk_nope_head_dim + config.v_head_dim), config.kv_lora_rank
        ).view(self._heads, -1, config.kv_lora_rank)
        self._output = Linear.load(build, heads * config.v_head_dim, o_proj=hidden)

        rope = config.rope_parameters
        self.rotary = build_rotary(build, rope, config.qk_rope_head_dim, adjacent=config.rope_interleave)
        self._scale = yarn_mscale(rope, rope.mscale_all_dim) ** 2 * query_size**-0.5
        self._cache = build.paged_state(
            "latent", None, self._entry_width, fp8=build.fp8.cache, rope_dim=config.qk_rope_head_dim
        )

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        """Decode is memory-bound, so it uses absorbed MLA. Prefill is cheaper with the latents expanded."""
        queries, _, _ = self.project_and_store(hidden, batch)
        if self._absorbs_prefill or not batch.chunks:
            return self._absorbed_output(self._attend_absorbed(queries, batch, None))
        attended = mla_prefill_attention(queries, self._up, batch.state[self._cache], batch, self._scale)
        if batch.decodes:
            latents = self._attend_absorbed(queries[: batch.decodes], batch, None)
            attended = torch.cat(
                [bmm_per_head(latents, self._up[:, self._config.qk_nope_head_dim :]), attended]
            )
        return self._output(attended.flatten(1))

    def attend_sparsely(self, queries: Tensor, selected: Tensor, batch: Batch) -> Tensor:
        """Sparse MLA. selected: [tokens, top_k] positions, or -1. Returns [tokens, hidden]."""
        return self._absorbed_output(self._attend_absorbed(queries, batch, selected))

    def project_and_store(self, hidden: LinearInput, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, [tokens, heads, nope | rope], and the outputs of the two fused projections."""
        config, norm, cache = self._config, self._latent_norm, batch.state[self._cache]
        from_input, queries, kv = self._input(hidden).split_with_sizes(self._input_widths, dim=1)
        if config.q_lora_rank:
            queries = self._query_up(self._query_norm.before_linear(queries))
        from_queries, queries = queries.tensor_split([-self._query_width], dim=1)
        queries = queries.view(len(hidden), self._heads, -1)
        store_mla_kv(queries, kv, norm.weight, norm.eps, self.rotary, cache, batch)
        batch.exchange(cache)
        if scaling := config.llama_4_scaling:
            periods = batch.positions // scaling.original_max_position_embeddings
            queries *= (1 + scaling.beta * ops.log1p(periods.float()))[:, None, None]
        return queries, from_input, from_queries

    def _attend_absorbed(self, queries: Tensor, batch: Batch, selected: Tensor | None) -> Tensor:
        """Absorbed MLA: q . (U c) = (U^T q) . c, so no latent is expanded. Returns [tokens, heads, latent]."""
        cache, latent = batch.state[self._cache], self._config.kv_lora_rank
        absorbed = bmm_per_head(queries, self._up[:, : self._config.qk_nope_head_dim].transpose(1, 2))
        if selected is None:
            return mla_absorbed_attention(absorbed, cache, batch, self._scale, latent).output
        return sparse_mla_attention(absorbed, cache, batch, self._scale, latent, selected).output

    def _absorbed_output(self, latents: Tensor) -> Tensor:
        value_up, quant = self._up[:, self._config.qk_nope_head_dim :], self._output.act_quant
        if quant:
            return self._output(bmm_per_head_quantized(latents, value_up, quant))
        return self._output(bmm_per_head(latents, value_up).flatten(1))
