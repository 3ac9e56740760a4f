"""Decode attention, which reads the paged KV cache in place."""

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.cpu.library import call, takes
from crossfeed.models.kernels.cpu.paged_cache import cache_arguments


def paged_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor | None:
    if batch.chunks or not takes(queries, cache):
        return None
    return decode_attention(queries, cache, batch, scale)


def decode_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    """`paged_attention` with every token as a decode, which is slower than torch's for a chunk."""
    queries = queries.contiguous()
    out, (tokens, heads, _) = torch.empty_like(queries), queries.shape
    gqa_group = heads // cache.shape[1]
    call("paged_attention", queries, out, tokens, gqa_group, float(scale), *cache_arguments(cache, batch))
    return out
