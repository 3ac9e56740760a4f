"""DeepSeek V4's attention: one softmax over a sliding window, the compressed past, and a sink."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v4.config import SPARSE_RATIO, DeepseekV4Config
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.linear import grouped_linear
from crossfeed.models.kernels.mla_decode import LatentCache, indexer_topk
from crossfeed.models.kernels.norm import rms_norm
from crossfeed.models.kernels.rope import Rotary, rotate
from crossfeed.models.kernels.sliding_window import Compression, compress, push, sliding_window_attention
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.layers.rotary import build_rotary


class Compressor:
    """Pools each group of `ratio` tokens into one cached entry. Tokens of unfinished entries wait in a ring buffer."""

    def __init__(
        self,
        build: Builder,
        config: DeepseekV4Config,
        name: str,
        width: int,
        ratio: int,
        rotary: Rotary,
        allow_fp8: bool = False,
    ) -> None:
        overlaps = ratio == SPARSE_RATIO
        groups = 2 if overlaps else 1
        row = groups * width
        self._project = Linear(
            *(build.tensor(f"{part}.weight", row, config.hidden_size) for part in ("wkv", "wgate"))
        )
        gate_bias, norm_weight = build.float32("ape", ratio, row), build.tensor("norm.weight", width)
        self._compression = Compression(ratio, overlaps, gate_bias, norm_weight, config.rms_norm_eps, rotary)
        self._tail = build.ring_state(f"{name}_tail", groups * ratio, 2 * row)
        self._cache = build.paged_state(name, None, width, tokens_per_entry=ratio, allow_fp8=allow_fp8)

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        """Returns the cache, with the entries that this step completes."""
        rows, tail, cache = self._project(hidden), batch.state[self._tail], batch.state[self._cache]
        compress(rows, tail, cache, batch, self._compression)
        push(rows, tail, batch)
        return cache


class CompressedIndexer:
    """V3.2's indexer, over compressed keys of its own."""

    def __init__(self, build: Builder, config: DeepseekV4Config, rotary: Rotary) -> None:
        heads, size = config.index_n_heads, config.index_head_dim
        self._queries = Linear.load(build, config.q_lora_rank, wq_b=heads * size)
        self._weights = Linear(build.tensor("weights_proj.weight", heads, config.hidden_size))
        self._keys = Compressor(build / "compressor", config, "index_keys", size, SPARSE_RATIO, rotary)
        self._rotary, self._size, self._top_k = rotary, size, config.index_topk

    def __call__(self, hidden: LinearInput, low_rank_queries: LinearInput, batch: Batch) -> Tensor:
        """[tokens, top_k] entries, or -1"""
        queries = self._queries(low_rank_queries).view(len(hidden), -1, self._size)
        rotate(queries[..., -self._rotary.channels :], self._rotary, batch.positions)
        keys = self._keys(hidden, batch)
        return indexer_topk(queries, self._weights(hidden), keys, batch, self._top_k, SPARSE_RATIO)


class DeepseekV4Attention:
    """One vector per token, or per entry, is both the key and the value of every head."""

    def __init__(self, build: Builder, config: DeepseekV4Config, ratio: int) -> None:
        self._config, self._ratio = config, ratio
        size, rank, eps = config.head_dim, config.q_lora_rank, config.rms_norm_eps
        heads = build.tp.heads(config.num_attention_heads, "num_attention_heads")
        groups = build.tp.heads(config.o_groups, "o_groups", repeat=True)
        self._groups = len(groups)
        self._scale = size**-0.5
        self._input = Linear.load(build, config.hidden_size, wq_a=rank, wkv=size)
        self._query_norm = RMSNorm(build / "q_norm", rank, eps)
        self._query_up = Linear.load(build, rank, wq_b=heads * size)
        self._kv_norm = RMSNorm(build / "kv_norm", size, eps)
        self._sinks = build.float32("attn_sink", heads)
        group_heads = heads.within(config.num_attention_heads // config.o_groups)
        self._group_down = build.matrix("wo_a", groups * config.o_lora_rank, group_heads * size)
        self._output = Linear.load(build, groups * config.o_lora_rank, wo_b=config.hidden_size)

        rope = config.compress_rope if ratio else config.rope_parameters
        self._rotary = build_rotary(build, rope, config.qk_rope_head_dim, adjacent=True)
        self._window = build.ring_state("window", config.sliding_window, size)
        if ratio:
            self._compressor = Compressor(
                build / "compressor", config, f"compressed_{ratio}", size, ratio, self._rotary, allow_fp8=True
            )
        self._indexer = (
            CompressedIndexer(build / "indexer", config, self._rotary) if ratio == SPARSE_RATIO else None
        )

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        config, tokens, rotary = self._config, len(hidden), self._rotary
        projected = self._input(hidden)
        low_rank = self._query_norm.before_linear(projected[:, : config.q_lora_rank])
        queries = rms_norm(
            self._query_up(low_rank).view(tokens, -1, config.head_dim), None, config.rms_norm_eps
        )
        kv = self._kv_norm(projected[:, config.q_lora_rank :])
        for vectors in (queries, kv[:, None]):
            rotate(vectors[..., -rotary.channels :], rotary, batch.positions)

        window, past = batch.state[self._window], self._past(hidden, low_rank, batch) if self._ratio else None
        attended = sliding_window_attention(
            queries, kv, window, batch, self._scale, config.sliding_window, self._sinks, past
        )
        push(kv, window, batch)

        # The values are the rotated keys, so this leaves each turned by its distance from the token.
        rotate(attended[..., -rotary.channels :], rotary, batch.positions, backwards=True)
        return self._output(grouped_linear(attended.reshape(tokens, self._groups, -1), self._group_down))

    def _past(self, hidden: LinearInput, low_rank: LinearInput, batch: Batch) -> LatentCache:
        cache = self._compressor(hidden, batch)
        return LatentCache(
            cache, self._ratio, self._indexer(hidden, low_rank, batch) if self._indexer else None
        )
