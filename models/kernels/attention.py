"""Causal GQA attention over a paged KV cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.paged_cache import read_kv
from crossfeed.models.kernels.partial_attention import attend, query_tiles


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


def masked_attention(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    is_selected: Callable[[slice, Tensor], Tensor] | None = None,
) -> Tensor:
    """`paged_attention` in float32. `is_selected` maps rows and key positions to a mask: [kv heads, rows, keys]."""
    (tokens, heads, head_size), kv_heads = queries.shape, cache.shape[1]
    grouped = queries.reshape(tokens, kv_heads, heads // kv_heads, head_size).transpose(0, 1)
    output = queries.new_empty(grouped.shape)  # [kv heads, tokens, group, size]
    for span in batch.spans():
        keys, values = (
            read_kv(cache, batch, span.slot, span.position + span.length, head_size).float().chunk(2, dim=-1)
        )
        key_positions = torch.arange(keys.shape[1], device=keys.device)
        for rows in query_tiles(span, heads * keys.shape[1]):
            mask = key_positions <= batch.positions[None, rows, None]
            if is_selected:
                mask = mask & is_selected(rows, key_positions)
            scores = ops.linear(grouped[:, rows].flatten(1, 2).float(), keys) * scale
            partial = attend(scores, mask.repeat_interleave(heads // kv_heads, dim=1), values)
            output[:, rows] = partial.output.view(kv_heads, -1, heads // kv_heads, head_size)
    return output.transpose(0, 1).reshape(queries.shape)
