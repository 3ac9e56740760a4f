"""Causal attention over paged keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.batch import Batch, Span
from crossfeed.models.kernels.twin import triton_on_gpu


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
        keys, values = gather_context(cache, batch, span)[None].chunk(2, dim=-1)
        visible = None
        if span.length > 1:
            visible = torch.arange(keys.shape[2], device=keys.device) <= row_positions[own]
        attended.append(F.scaled_dot_product_attention(rows[:, :, own], keys, values, visible, scale=scale))
    return torch.cat(attended, dim=2).view(grouped.shape).transpose(0, 1).reshape(queries.shape)


def gather_context(cache: Tensor, batch: Batch, span: Span) -> Tensor:
    """[heads, tokens, width]: the span's sequence, up to the span's last token."""
    tokens, page_size = span.position + span.length, cache.shape[2]
    pages = batch.page_table[span.slot, : -(-tokens // page_size)]
    return torch.cat([cache[page] for page in pages.tolist()], dim=1)[:, :tokens]
