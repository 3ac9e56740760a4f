"""RoPE (rotary position embedding), alone and fused with QK norm and the KV cache write."""

from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.norm import torch_rms_norm
from crossfeed.models.kernels.paged_cache import write_entries


class Rotary(NamedTuple):
    frequencies: Tensor  # [channels / 2], float32, in radians per position
    adjacent: bool = False  # channel 2i pairs with 2i + 1; otherwise i pairs with i + channels / 2
    magnitude: float = 1.0  # of the cosines and sines

    @property
    def channels(self) -> int:
        return 2 * len(self.frequencies)


class HeadNorm(NamedTuple):
    weights: Tensor  # [query heads + kv heads, head size], float32
    eps: float


@dispatch_by_device
def rotate(x: Tensor, rotary: Rotary, positions: Tensor, backwards: bool = False) -> None:
    """Applies RoPE in place. x: [tokens, heads, rotary dim], which may be a view of some of a tensor's channels."""
    angles = positions[:, None, None] * (-rotary.frequencies if backwards else rotary.frequencies)
    cos, sin = ops.cos(angles) * rotary.magnitude, ops.sin(angles) * rotary.magnitude
    x1, x2 = (x[..., 0::2], x[..., 1::2]) if rotary.adjacent else x.chunk(2, dim=-1)
    x1[:], x2[:] = x1 * cos - x2 * sin, x2 * cos + x1 * sin


@dispatch_by_device
def rotate_and_store(
    qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch, norm: HeadNorm | None = None
) -> Tensor:
    """Applies QK norm, and RoPE to the first channels. Caches the keys and values, and returns the queries.

    qkv: [tokens, query heads + 2 * kv heads, head size], which may be overwritten
    cache: [pages, kv heads, page_size, key | value]
    """
    kv_heads = cache.shape[1]
    qk, values = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
    if norm is not None:
        qk = torch_rms_norm(qk, norm.weights, norm.eps)
    rotate(qk[..., : rotary.channels], rotary, batch.positions)
    entries = torch.cat([qk[:, -kv_heads:], values], dim=-1)
    write_entries(entries, cache, batch, batch.slots, batch.positions, groups=2)
    return qk[:, :-kv_heads]
