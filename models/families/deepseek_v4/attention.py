"""DeepSeek V4's attention: one softmax over a sliding window, the compressed past, and a sink."""

from collections.abc import Callable

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v4.config import SPARSE_RATIO, DeepseekV4Config
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.indexer_inputs import prepare_indexer_inputs
from crossfeed.models.kernels.linear import grouped_act_quant, grouped_linear
from crossfeed.models.kernels.mla_decode import LatentCache, indexer_topk
from crossfeed.models.kernels.multi_stream import start_on_side_stream
from crossfeed.models.kernels.rope import Rotary
from crossfeed.models.kernels.sliding_window import Compression, compress, push, sliding_window_attention
from crossfeed.models.kernels.tail_rope import norm_and_rotate, rotate_back
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.layers.rotary import build_rotary

_COMPRESSOR_STREAM, _QUERY_STREAM = 0, 1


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
        fp8: bool,
    ) -> None:
        overlaps = ratio == SPARSE_RATIO
        groups = 2 if overlaps else 1
        row = groups * width
        self.row_width = 2 * row
        gate_bias, norm_weight = build.float32("ape", ratio, row), build.tensor("norm.weight", width)
        self._compression = Compression(ratio, overlaps, gate_bias, norm_weight, config.rms_norm_eps, rotary)
        self._tail = build.ring_state(f"{name}_tail", groups * ratio, 2 * row)
        self._cache = build.paged_state(name, None, width, tokens_per_entry=ratio, fp8=fp8)

    def load_projections(self, build: Builder, hidden_size: int) -> list[Tensor]:
        """The matrices whose outputs, side by side, are the compressor's rows."""
        return [build.tensor(f"{part}.weight", self.row_width // 2, hidden_size) for part in ("wkv", "wgate")]

    def __call__(self, rows: Tensor, batch: Batch) -> Tensor:
        """Returns the cache, with the entries that this step completes."""
        tail, cache = batch.state[self._tail], batch.state[self._cache]
        compress(rows, tail, cache, batch, self._compression)
        push(rows, tail, batch)
        return cache


class CompressedPast:
    """A layer's compressed entries. At the sparse ratio, V3.2's indexer picks among them by its own keys."""

    def __init__(self, build: Builder, config: DeepseekV4Config, ratio: int, rotary: Rotary) -> None:
        self._config, self._ratio, self._rotary = config, ratio, rotary
        own, indexer, hidden_size = build / "compressor", build / "indexer", config.hidden_size
        fp8 = build.fp8.cache and ratio == SPARSE_RATIO  # the other layers have too few entries to matter
        self._entries = Compressor(own, config, f"compressed_{ratio}", config.head_dim, ratio, rotary, fp8)
        projections = self._entries.load_projections(own, hidden_size)
        if ratio == SPARSE_RATIO:
            heads, size = config.index_n_heads, config.index_head_dim
            self._index_queries = Linear.load(indexer, config.q_lora_rank, wq_b=heads * size)
            self._index_keys = Compressor(
                indexer / "compressor", config, "index_keys", size, ratio, rotary, fp8=bool(build.act_quant)
            )
            projections += self._index_keys.load_projections(indexer / "compressor", hidden_size)
            projections.append(indexer.tensor("weights_proj.weight", heads, hidden_size))
        self._project = Linear(*projections)

    def start(self, hidden: LinearInput, batch: Batch) -> Callable[[LinearInput], LatentCache]:
        """Starts to compress the step's tokens. Returns a function from the low-rank queries to what they attend to."""
        compressed = start_on_side_stream(hidden, _COMPRESSOR_STREAM, lambda: self._compress(hidden, batch))

        def select(low_rank: LinearInput) -> LatentCache:
            if self._ratio != SPARSE_RATIO:
                return LatentCache(compressed()[0], self._ratio, None)
            queries = self._index_queries(low_rank).view(len(hidden), -1, self._config.index_head_dim)
            cache, keys, head_weights = compressed()
            rope_start = queries.shape[2] - self._rotary.channels
            inputs = prepare_indexer_inputs(queries, head_weights, keys, batch, self._rotary, rope_start)
            selected = indexer_topk(*inputs, keys, batch, self._config.index_topk, SPARSE_RATIO)
            return LatentCache(cache, self._ratio, selected)

        return select

    def _compress(self, hidden: LinearInput, batch: Batch) -> tuple[Tensor, ...]:
        """Returns the cache, followed at the sparse ratio by the indexer's keys and its heads' weights."""
        projected = self._project(hidden)
        if self._ratio != SPARSE_RATIO:
            return (self._entries(projected, batch),)
        widths = self._entries.row_width, self._index_keys.row_width, self._config.index_n_heads
        rows, key_rows, head_weights = torch.split(projected, list(widths), dim=1)
        return self._entries(rows, batch), self._index_keys(key_rows, batch), head_weights


class DeepseekV4Attention:
    """One vector per token, or per entry, is both the key and the value of every head."""

    def __init__(self, build: Builder, config: DeepseekV4Config, ratio: int) -> None:
        self._config = config
        size, rank, eps = config.head_dim, config.q_lora_rank, config.rms_norm_eps
        heads = build.tp.heads(config.num_attention_heads, "num_attention_heads")
        groups = build.tp.heads(config.o_groups, "o_groups", repeat=True)
        self._groups = len(groups)
        self._scale = size**-0.5
        self._input = Linear.load(build, config.hidden_size, wq_a=rank, wkv=size)
        self._query_norm = RMSNorm(build / "q_norm", rank, eps)
        self._query_up = Linear.load(build, rank, wq_b=heads * size)
        self._kv_norm_weight = build.tensor("kv_norm.weight", size)
        self._sinks = build.float32("attn_sink", heads)
        group_heads = heads.within(config.num_attention_heads // config.o_groups)
        self._group_down = build.matrix("wo_a", groups * config.o_lora_rank, group_heads * size)
        self._output = Linear.load(build, groups * config.o_lora_rank, wo_b=config.hidden_size)

        rope = config.compress_rope if ratio else config.rope_parameters
        self._rotary = build_rotary(build, rope, config.qk_rope_head_dim, adjacent=True)
        self._window = build.ring_state("window", config.sliding_window, size)
        self._past = CompressedPast(build, config, ratio, self._rotary) if ratio else None

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        window = batch.state[self._window]
        select = self._past.start(hidden, batch) if self._past else None
        low_rank, kv = self._project_down(hidden)
        rotated = start_on_side_stream(
            hidden, _QUERY_STREAM, lambda: self._queries_and_kv(low_rank, kv, batch)
        )
        past = select(low_rank) if select else None
        queries, rows = rotated()
        attended = sliding_window_attention(
            queries, rows, window, batch, self._scale, self._config.sliding_window, self._sinks, past
        )
        pushed = start_on_side_stream(hidden, _QUERY_STREAM, lambda: push(rows, window, batch))
        output = self._project_output(attended, batch)
        pushed()
        return output

    def _project_down(self, hidden: LinearInput) -> tuple[LinearInput, Tensor]:
        """The low-rank queries, and the KV before its norm."""
        projected, rank = self._input(hidden), self._config.q_lora_rank
        return self._query_norm.before_linear(projected[:, :rank]), projected[:, rank:]

    def _queries_and_kv(self, low_rank: LinearInput, kv: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        queries, eps = self._query_up(low_rank).view(len(kv), -1, kv.shape[1]), self._config.rms_norm_eps
        return norm_and_rotate(queries, kv, self._kv_norm_weight, eps, self._rotary, batch.positions)

    def _project_output(self, attended: Tensor, batch: Batch) -> Tensor:
        # The values are the rotated keys, so this leaves each turned by its distance from the token.
        quant = grouped_act_quant(self._group_down, self._groups)
        heads = rotate_back(attended, self._rotary, batch.positions, quant)
        return self._output(grouped_linear(heads, self._group_down, self._groups))
