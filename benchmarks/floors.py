"""The least time that a step can take on an H200, worked out from the kernels that it calls."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels import (
    attention,
    block_sparse,
    bmm,
    fused_moe,
    linear,
    mla_decode,
    mla_prefill,
    moe_gate,
    sliding_window,
)
from crossfeed.models.quantization.quantized import Quantized, Weight

# Measured.
BYTES_PER_SECOND, OPERATIONS_PER_SECOND, FP8_OPERATIONS_PER_SECOND = 4.25e12, 693e12, 1258e12
_ALL = 2**31 - 1


@dataclass(frozen=True)
class Work:
    """Weights and state are read once. Activations are free."""

    bytes: float = 0
    products: float = 0  # at two operations each
    fp8_products: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            *(own + theirs for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def floor(self) -> float:
        computing = self.products / OPERATIONS_PER_SECOND + self.fp8_products / FP8_OPERATIONS_PER_SECOND
        return max(self.bytes / BYTES_PER_SECOND, 2 * computing)


@dataclass
class Survey:
    whole: Work = Work()
    attention: Work = Work()  # without the projections
    attention_calls: list[Callable[[], object]] = field(default_factory=list)
    experts_touched: list[int] = field(default_factory=list)  # by layer


def survey(step: Callable[[], object]) -> Survey:
    """Runs the step, with the layers' calls of kernels watched."""
    found = Survey()

    def watched(kernel: Callable, *arguments: object) -> object:
        work = (_ATTENTION | _PRODUCTS)[kernel](*arguments)
        found.whole += work
        if kernel in _ATTENTION:
            found.attention += work
            found.attention_calls.append(functools.partial(kernel, *arguments))
        if kernel is fused_moe.fused_experts:
            found.experts_touched.append(len(arguments[1].unique()))
        return kernel(*arguments)

    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("crossfeed.models.") and ".kernels" not in name:
                for kernel in _ATTENTION | _PRODUCTS:
                    if getattr(module, kernel.__name__, None) is kernel:
                        watcher = functools.partial(watched, kernel)
                        patches.enter_context(mock.patch.object(module, kernel.__name__, watcher))
        step()
    return found


def _product(weight: Weight, rows: float, share_read: float = 1) -> Work:
    """Each of the rows meets all of `weight`. Quantised weights could all use the FP8 units."""
    if not isinstance(weight, Tensor | Quantized):  # packed for the CPU, which has no floor here
        return Work()
    if isinstance(weight, Tensor):
        return Work(weight.nbytes * share_read, rows * weight.numel())
    values = weight.values.numel() * (2 if weight.values.dtype == torch.uint8 else 1)
    return Work((weight.values.nbytes + weight.scales.nbytes) * share_read, fp8_products=rows * values)


def _experts(_: Tensor, ids: Tensor, __: Tensor, gate_up: Weight, down: Weight, *___: object) -> Work:
    if not isinstance(down, Tensor | Quantized):
        return Work()
    rows, share_read = ids.numel() / len(down), len(ids.unique()) / len(down)
    return _product(gate_up, rows, share_read) + _product(down, rows, share_read)


def _reading(
    cache: Tensor, batch: Batch, per_key: int, rows: slice = slice(None), ratio: int = 1, most: int = _ALL
) -> Work:
    """Each token in `rows` meets up to `most` entries, of `ratio` tokens each, with `per_key` products."""
    visible, slots = (batch.positions[rows].long().cpu() + 1) // ratio, batch.slots[rows].cpu()
    met = visible.clamp(max=most)
    # A sequence's tokens share what they read.
    read = sum(min(met[slots == slot].sum(), visible[slots == slot].max()) for slot in slots.unique())
    return Work(int(read) * cache[0, ..., 0, :].nbytes, int(met.sum()) * per_key)


def _expanded(queries: Tensor, up: Tensor, cache: Tensor, batch: Batch, _: float) -> Work:
    (heads, key_and_value, latent), chunks = up.shape, slice(batch.decodes, None)
    per_key = heads * (key_and_value + cache.shape[3] - latent)
    return _reading(cache, batch, per_key, chunks) + _product(up, len(queries[chunks]))


def _selected(queries: Tensor, cache: Tensor, batch: Batch, _: float, value: int, selected: Tensor) -> Work:
    distinct = sum(int((selected[batch.slots == slot].unique() >= 0).sum()) for slot in batch.slots.unique())
    per_key = queries[0].numel() + queries.shape[1] * value
    return Work(distinct * cache[0, :, 0].nbytes, int((selected >= 0).sum()) * per_key)


def _entries(queries: Tensor, cache: Tensor, batch: Batch, _: float, value: int, ratio: int = 1) -> Work:
    return _reading(cache, batch, queries[0].numel() + queries.shape[1] * value, slice(len(queries)), ratio)


def _window(
    queries: Tensor,
    _: Tensor,
    ring: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    __: Tensor,
    past: mla_decode.LatentCache | None,
) -> Work:
    rings, width = len(batch.slots.unique()) * ring[0, :window].nbytes, queries.shape[2]
    work = Work(rings, _reading(ring, batch, 2 * queries[0].numel(), most=window).products)
    if past is None:
        return work
    if past.selected is None:
        return work + _entries(queries, past.cache, batch, scale, width, past.tokens_per_entry)
    return work + _selected(queries, past.cache, batch, scale, width, past.selected)


_PRODUCTS: dict[Callable, Callable[..., Work]] = {
    linear.linear: lambda x, weight: _product(weight, len(x)),
    linear.grouped_linear: lambda x, weight: _product(weight, len(x)),
    bmm.bmm_per_head: lambda x, weights: _product(weights, len(x)),
    moe_gate.select_experts: lambda x, router, *_: _product(router, len(x)),
    fused_moe.fused_experts: _experts,
}
_ATTENTION: dict[Callable, Callable[..., Work]] = {
    attention.paged_attention: lambda q, cache, batch, _: _reading(cache, batch, 2 * q[0].numel()),
    mla_prefill.mla_prefill_attention: _expanded,
    mla_decode.mla_absorbed_attention: _entries,
    mla_decode.indexer_topk: lambda q, _, cache, batch, __, ratio=1: _reading(
        cache, batch, q[0].numel(), ratio=ratio
    ),
    mla_decode.sparse_mla_attention: _selected,
    block_sparse.select_blocks: lambda q, cache, batch, *_: _reading(cache, batch, q[0].numel()),
    block_sparse.block_sparse_attention: lambda q, cache, batch, _, chosen, size: _reading(
        cache, batch, 2 * q[0].numel(), most=chosen.shape[2] * size
    ),
    sliding_window.sliding_window_attention: _window,
    sliding_window.compress: lambda *_: Work(),
}
