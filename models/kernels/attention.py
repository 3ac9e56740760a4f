"""Causal GQA attention over a paged KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.paged_cache import read_kv


@dispatch_by_device
def paged_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    """Each token attends to its sequence so far, itself included.

    queries and the result: [tokens, heads, head size]
    cache: [pages, kv heads, page_size, key | value], already holding the batch's own tokens
    """
    # A GQA group's heads become rows of one query matrix, so that their keys are read once.
    tokens, kv_heads, head_size = len(queries), cache.shape[1], queries.shape[2]
    gqa_group = queries.shape[1] // kv_heads
    grouped = queries.reshape(tokens, kv_heads, gqa_group, head_size).transpose(0, 1)
    rows = grouped.reshape(1, kv_heads, tokens * gqa_group, head_size)
    row_positions = batch.positions.repeat_interleave(gqa_group)[:, None]

    outputs = []
    for span in batch.spans():
        span_rows = slice(span.offset * gqa_group, (span.offset + span.length) * gqa_group)
        entries = read_kv(cache, batch, span.slot, span.position + span.length, head_size)
        keys, values = entries[None].to(queries.dtype).chunk(2, dim=-1)
        mask = None
        if span.length > 1:
            mask = torch.arange(keys.shape[2], device=keys.device) <= row_positions[span_rows]
        outputs.append(F.scaled_dot_product_attention(rows[:, :, span_rows], keys, values, mask, scale=scale))
    return torch.cat(outputs, dim=2).view(grouped.shape).transpose(0, 1).reshape(queries.shape)
