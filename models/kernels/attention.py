"""Causal attention over paged keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.dispatch import triton_on_gpu
from crossfeed.models.kernels.paged_cache import read_entries


@triton_on_gpu
def paged_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    """Each token attends to its sequence so far, itself included.

    queries and the result: [tokens, heads, head size]
    cache: [pages, kv heads, page_size, key | value], already holding the batch's own tokens
    """
    # The heads that share a KV head become rows of one query matrix, so that its keys are read once.
    tokens, kv_heads, head_size = len(queries), cache.shape[1], queries.shape[2]
    group = queries.shape[1] // kv_heads
    grouped = queries.reshape(tokens, kv_heads, group, head_size).transpose(0, 1)
    rows = grouped.reshape(1, kv_heads, tokens * group, head_size)
    row_positions = batch.positions.repeat_interleave(group)[:, None]

    attended = []
    for span in batch.spans():
        own = slice(span.offset * group, (span.offset + span.length) * group)
        entries = read_entries(cache, batch, span.slot, span.position + span.length)
        keys, values = entries[None].to(queries.dtype).chunk(2, dim=-1)
        visible = None
        if span.length > 1:
            visible = torch.arange(keys.shape[2], device=keys.device) <= row_positions[own]
        attended.append(F.scaled_dot_product_attention(rows[:, :, own], keys, values, visible, scale=scale))
    return torch.cat(attended, dim=2).view(grouped.shape).transpose(0, 1).reshape(queries.shape)
