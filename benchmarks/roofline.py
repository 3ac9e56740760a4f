"""A step's roofline time on an H200, worked out from the kernels that it calls."""

import functools
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels import (
    attention,
    block_sparse,
    bmm,
    fused_moe,
    indexer_inputs,
    linear,
    mla_decode,
    mla_prefill,
    moe_gate,
    sliding_window,
)
from crossfeed.models.kernels.mxfp4 import PackedMxfp4
from crossfeed.models.kernels.paged_cache import is_packed, rope_dim_of
from crossfeed.models.quantization.quantized import Quantized, Weight

# Measured.
BYTES_PER_SECOND, OPERATIONS_PER_SECOND, FP8_OPERATIONS_PER_SECOND = 4.25e12, 693e12, 1258e12
_ALL = 2**31 - 1


@dataclass(frozen=True)
class KernelCost:
    """A kernel's memory traffic and arithmetic. Weights and state are read once. Activations are free."""

    bytes: float = 0
    macs: float = 0  # multiply-accumulates, at two operations each
    fp8_macs: float = 0

    def __add__(self, other: "KernelCost") -> "KernelCost":
        return KernelCost(
            *(own + theirs for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def roofline(self) -> float:
        computing = self.macs / OPERATIONS_PER_SECOND + self.fp8_macs / FP8_OPERATIONS_PER_SECOND
        return max(self.bytes / BYTES_PER_SECOND, 2 * computing)


@dataclass
class StepProfile:
    whole: KernelCost = KernelCost()
    attention: KernelCost = KernelCost()  # without the projections
    kernel_rooflines: float = 0  # their sum, without experts that got their rows from an all-to-all
    attention_calls: list[Callable[[], object]] = field(default_factory=list)
    experts_touched: list[int] = field(default_factory=list)  # by layer


def profile_step(step: Callable[[], object]) -> StepProfile:
    """Runs the step, and adds up the cost of each kernel that its layers call."""
    profile = StepProfile()

    def record(kernel: Callable, *arguments: object) -> object:
        cost = (_ATTENTION | _GEMMS)[kernel](*arguments)
        profile.whole += cost
        profile.kernel_rooflines += cost.roofline
        if kernel in _ATTENTION:
            profile.attention += cost
            profile.attention_calls.append(functools.partial(kernel, *arguments))
        if kernel is fused_moe.fused_experts:
            profile.experts_touched.append(len(arguments[1].unique()))
        return kernel(*arguments)

    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("crossfeed.models.") and ".kernels" not in name:
                for kernel in _ATTENTION | _GEMMS:
                    if getattr(module, kernel.__name__, None) is kernel:
                        recorder = functools.partial(record, kernel)
                        patches.enter_context(mock.patch.object(module, kernel.__name__, recorder))
        step()
    return profile


def _gemm(weight: Weight, rows: float, fraction_read: float = 1) -> KernelCost:
    """The cost of multiplying `rows` by all of `weight`. Quantized weights could all use the FP8 tensor cores."""
    if isinstance(weight, PackedMxfp4):
        stored = sum(tensor.nbytes for tensor in fused_moe.stored_tensors(weight))
        return KernelCost(stored * fraction_read, fp8_macs=rows * math.prod(weight.shape))
    if not isinstance(weight, Tensor | Quantized):  # packed for the CPU, which has no roofline here
        return KernelCost()
    if isinstance(weight, Tensor):
        return KernelCost(weight.nbytes * fraction_read, rows * weight.numel())
    return KernelCost(weight.nbytes * fraction_read, fp8_macs=rows * math.prod(weight.shape))


def experts_cost(counts: Tensor, w13: Weight, w2: Weight) -> KernelCost:
    """counts: each expert's rows."""
    rows, fraction_read = counts.float().mean().item(), (counts > 0).float().mean().item()
    return _gemm(w13, rows, fraction_read) + _gemm(w2, rows, fraction_read)


def _experts(
    _: Tensor, ids: Tensor, __: Tensor, w13: Weight, w2: Weight, ___: object, expected: int | None
) -> KernelCost:
    if expected or not isinstance(w2, Tensor | Quantized | PackedMxfp4):
        return KernelCost()
    return experts_cost(ids[ids >= 0].bincount(minlength=len(w2)), w13, w2)


def _attention(
    cache: Tensor, batch: Batch, per_key: int, rows: slice = slice(None), ratio: int = 1, max_keys: int = _ALL
) -> KernelCost:
    """Each token in `rows` attends to up to `max_keys` entries, of `ratio` tokens each, at `per_key` MACs."""
    visible, slots = (batch.positions[rows].long().cpu() + 1) // ratio, batch.slots[rows].cpu()
    attended = visible.clamp(max=max_keys)
    # A sequence's tokens share what they read.
    read = sum(min(attended[slots == slot].sum(), visible[slots == slot].max()) for slot in slots.unique())
    return KernelCost(int(read) * cache[0, ..., 0, :].nbytes, int(attended.sum()) * per_key)


def _mla_prefill(queries: Tensor, w_kv: Tensor, cache: Tensor, batch: Batch, _: float) -> KernelCost:
    (heads, key_and_value, latent), chunks = w_kv.shape, slice(batch.decodes, None)
    per_key = heads * (key_and_value + rope_dim_of(cache, latent))
    return _attention(cache, batch, per_key, chunks) + _gemm(w_kv, len(queries[chunks]))


def _sparse_mla(
    queries: Tensor, cache: Tensor, batch: Batch, _: float, value: int, selected: Tensor
) -> KernelCost:
    distinct = sum(int((selected[batch.slots == slot].unique() >= 0).sum()) for slot in batch.slots.unique())
    per_key = queries[0].numel() + queries.shape[1] * value
    return KernelCost(distinct * cache[0, :, 0].nbytes, int((selected >= 0).sum()) * per_key)


def _mla_decode(
    queries: Tensor, cache: Tensor, batch: Batch, _: float, value: int, ratio: int = 1
) -> KernelCost:
    return _attention(cache, batch, queries[0].numel() + queries.shape[1] * value, slice(len(queries)), ratio)


def _indexer(queries: Tensor, _: Tensor, cache: Tensor, batch: Batch, __: int, ratio: int = 1) -> KernelCost:
    cost = _attention(cache, batch, queries[0].numel(), ratio=ratio)
    return KernelCost(cost.bytes, fp8_macs=cost.macs) if is_packed(cache) else cost


def _window(
    queries: Tensor,
    _: Tensor,
    ring: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    __: Tensor,
    latents: mla_decode.LatentCache | None,
) -> KernelCost:
    rings, width = len(batch.slots.unique()) * ring[0, :window].nbytes, queries.shape[2]
    cost = KernelCost(rings, _attention(ring, batch, 2 * queries[0].numel(), max_keys=window).macs)
    if latents is None:
        return cost
    if latents.selected is None:
        return cost + _mla_decode(queries, latents.cache, batch, scale, width, latents.tokens_per_entry)
    return cost + _sparse_mla(queries, latents.cache, batch, scale, width, latents.selected)


_GEMMS: dict[Callable, Callable[..., KernelCost]] = {
    linear.linear: lambda x, weight: _gemm(weight, len(x)),
    linear.grouped_linear: lambda x, weight, _: _gemm(weight, len(x)),
    bmm.bmm_per_head: lambda x, weights: _gemm(weights, len(x)),
    bmm.bmm_per_head_quantized: lambda x, weights, _: _gemm(weights, len(x)),
    moe_gate.select_experts: lambda x, router, *_: _gemm(router, len(x)),
    fused_moe.fused_experts: _experts,
}
_ATTENTION: dict[Callable, Callable[..., KernelCost]] = {
    attention.paged_attention: lambda q, cache, batch, _: _attention(cache, batch, 2 * q[0].numel()),
    mla_prefill.mla_prefill_attention: _mla_prefill,
    mla_decode.mla_absorbed_attention: _mla_decode,
    indexer_inputs.prepare_indexer_inputs: lambda *_: KernelCost(),
    mla_decode.indexer_topk: _indexer,
    mla_decode.sparse_mla_attention: _sparse_mla,
    block_sparse.select_blocks: lambda q, cache, batch, *_: _attention(cache, batch, q[0].numel()),
    block_sparse.block_sparse_attention: lambda q, cache, batch, _, blocks, size: _attention(
        cache, batch, 2 * q[0].numel(), max_keys=blocks.shape[2] * size
    ),
    sliding_window.sliding_window_attention: _window,
    sliding_window.compress: lambda *_: KernelCost(),
}
