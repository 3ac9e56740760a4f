"""Grouped-query attention (GQA)."""

from collections.abc import Callable

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.rope import HeadNorm, rotate_and_store
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.layers.rotary import build_rotary
from crossfeed.models.split import Split

Projection = Callable[[LinearInput], Tensor]


class GroupedQueryAttention:
    def __init__(
        self,
        build: Builder,
        config: GroupedQueryConfig,
        qkv: Projection,
        output: Projection,
        scale: float | None = None,
        norm: HeadNorm | None = None,
    ) -> None:
        """`qkv` and `output` are for this TP rank's heads, and `norm` is for all heads."""
        heads, kv_heads = split_heads(build, config)
        self._qkv, self.output = qkv, output
        self._norm = norm and norm._replace(weights=(heads + kv_heads).take(norm.weights))
        self._head_size = config.head_size
        self.scale = config.head_size**-0.5 if scale is None else scale
        self.rotary = build_rotary(build, config.rope_parameters, config.rotary_channels)
        self.cache = build.paged_state("kv", kv_heads, 2 * config.head_size, fp8=build.fp8.cache)

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        queries = self.project_and_store(hidden, batch)
        return self.output(paged_attention(queries, batch.state[self.cache], batch, self.scale).flatten(1))

    def project_and_store(self, hidden: LinearInput, batch: Batch) -> Tensor:
        """Returns the queries, [tokens, heads, head size]."""
        qkv = self._qkv(hidden).view(len(hidden), -1, self._head_size)
        return rotate_and_store(qkv, self.rotary, batch.state[self.cache], batch, self._norm)


def split_heads(build: Builder, config: GroupedQueryConfig) -> tuple[Split, Split]:
    """This TP rank's query heads, and the KV heads that they read."""
    return (
        build.tp.heads(config.num_attention_heads, "num_attention_heads"),
        build.tp.heads(config.kv_heads, "num_key_value_heads", repeat=True),
    )


def llama_projections(
    build: Builder, config: GroupedQueryConfig, bias: bool = False
) -> tuple[Projection, Linear]:
    """Loads the QKV and the output projection, under their usual names. Only QKV may have a `bias`."""
    query_width, kv_width = (heads * config.head_size for heads in split_heads(build, config))
    widths = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
    qkv = Linear.load(build, config.hidden_size, **widths)
    output = Linear.load(build, query_width, o_proj=config.hidden_size)
    if not bias:
        return qkv, output
    biases = torch.cat([build.tensor(f"{name}.bias", width) for name, width in widths.items()])
    return lambda hidden: qkv(hidden).add_(biases), output


def llama_attention(
    build: Builder, config: GroupedQueryConfig, bias: bool = False, qk_norm: bool = False
) -> GroupedQueryAttention:
    """Builds GQA from the usual names. The heads share the weights of a `qk_norm`."""
    weights = (build.tensor(f"{name}.weight", config.head_size) for name in ("q_norm", "k_norm"))
    norm = head_norm(config, *weights) if qk_norm else None
    return GroupedQueryAttention(build, config, *llama_projections(build, config, bias), norm=norm)


def gqa_with_layer_qk_norm(build: Builder, config: GroupedQueryConfig) -> GroupedQueryAttention:
    """GQA with one QK norm over all heads, so every TP rank projects them all. The norm is not Gemma-style."""
    queries, keys = (heads * config.head_size for heads in split_heads(build, config))
    qkv = Linear.load(build, config.hidden_size, q_proj=queries.total, k_proj=keys.total, v_proj=keys.total)
    query_norm = RMSNorm(build / "q_norm", queries.total, config.rms_norm_eps)
    key_norm = RMSNorm(build / "k_norm", keys.total, config.rms_norm_eps)

    def normed_qkv(hidden: LinearInput) -> Tensor:
        q, k, v = torch.split(qkv(hidden), [queries.total, keys.total, keys.total], dim=1)
        return torch.cat([queries.take(query_norm(q), 1), keys.take(key_norm(k), 1), keys.take(v, 1)], dim=1)

    output = Linear.load(build, queries, o_proj=config.hidden_size)
    return GroupedQueryAttention(build, config, normed_qkv, output)


def head_norm(config: GroupedQueryConfig, query_weight: Tensor, key_weight: Tensor) -> HeadNorm:
    """Builds the QK norm. Each weight is [head size], or [heads, head size]."""
    heads = config.num_attention_heads
    weights = torch.empty(heads + config.kv_heads, config.head_size, device=query_weight.device)
    weights[:heads], weights[heads:] = query_weight, key_weight
    return HeadNorm(weights, config.rms_norm_eps)
