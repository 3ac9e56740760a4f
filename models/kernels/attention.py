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
    output = queries.new_empty(queries.shape)
    for span in batch.spans():
        rows = slice(span.offset, span.offset + span.length)
        keys, values = gather_context(cache, batch, span)[None].chunk(2, dim=-1)
        visible = torch.ones(span.length, keys.shape[2], dtype=torch.bool, device=queries.device)
        attended = F.scaled_dot_product_attention(
            queries[rows].transpose(0, 1)[None],
            keys,
            values,
            attn_mask=visible.tril(span.position),
            scale=scale,
            enable_gqa=True,
        )
        output[rows] = attended[0].transpose(0, 1)
    return output


def gather_context(cache: Tensor, batch: Batch, span: Span) -> Tensor:
    """[heads, tokens, width]: the span's sequence, up to the span's last token."""
    tokens, page_size = span.position + span.length, cache.shape[2]
    pages = batch.page_table[span.slot, : -(-tokens // page_size)]
    return cache[pages].transpose(0, 1).flatten(1, 2)[:, :tokens]
