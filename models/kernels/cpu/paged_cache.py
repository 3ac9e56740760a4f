"""Passes a paged KV cache to a C kernel."""

import torch
from torch import Tensor

from crossfeed.models.batch import Batch


def cache_arguments(cache: Tensor, batch: Batch) -> tuple[Tensor | int, ...]:
    """For `PAGED_CACHE` in paged_cache.h."""
    _, kv_heads, page_size, width = cache.shape
    table, slots, positions = batch.page_table, batch.slots.contiguous(), batch.positions.contiguous()
    assert table.dtype == slots.dtype == positions.dtype == torch.int32
    return (
        cache,
        kv_heads,
        page_size,
        width // 2,
        *cache.stride()[:3],
        table,
        table.stride(0),
        slots,
        positions,
    )
