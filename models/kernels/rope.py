"""Rotary position embedding, and the write of keys and values into their pages."""

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.twin import triton_on_gpu


@triton_on_gpu
def rotate_and_store(qkv: Tensor, frequencies: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    """Rotates queries and keys, stores keys and values, and returns the queries.

    qkv: [tokens, query heads + 2 * kv heads, head size], which may be overwritten
    frequencies: [head size / 2], float32; channel i pairs with i + head size / 2
    cache: [pages, kv heads, page_size, key | value]
    """
    kv_heads, page_size = cache.shape[1:3]
    angles = batch.positions[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    first, second = qkv[:, :-kv_heads].chunk(2, dim=-1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(qkv.dtype)

    pages = batch.page_table[batch.slots, batch.positions // page_size]
    cache[pages, :, batch.positions % page_size] = torch.cat(
        [rotated[:, -kv_heads:], qkv[:, -kv_heads:]], dim=-1
    )
    return rotated[:, :-kv_heads]
