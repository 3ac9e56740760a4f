"""MLA decode (absorbed, MQA-style), sparse MLA, and the indexer's top-k.

A cache entry is shared by all heads and stands for `tokens_per_entry` tokens. A token sees the entries that are
complete at its position.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.paged_cache import read_entries, unpack
from crossfeed.models.kernels.partial_attention import PartialAttention, attend, empty_partial, query_tiles


class LatentCache(NamedTuple):
    """The arguments of `mla_absorbed_attention`, or with `selected`, of `sparse_mla_attention`."""

    cache: Tensor
    tokens_per_entry: int = 1
    selected: Tensor | None = None

    def attend(self, queries: Tensor, batch: Batch, scale: float) -> PartialAttention:
        """Attends with each whole entry as both key and value."""
        if self.selected is None:
            return mla_absorbed_attention(
                queries, self.cache, batch, scale, queries.shape[2], self.tokens_per_entry
            )
        return sparse_mla_attention(queries, self.cache, batch, scale, queries.shape[2], self.selected)


@dispatch_by_device
def mla_absorbed_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, v_head_dim: int, tokens_per_entry: int = 1
) -> PartialAttention:
    """MLA decode with absorbed weights. A whole entry is the key, and its first `v_head_dim` channels the value.

    queries: [tokens, heads, width], for all of the batch or for its decodes only
    cache: [pages, 1, entries in a page, width]
    """
    result = empty_partial(queries, v_head_dim)
    for span in batch.spans(decodes_only=len(queries) == batch.decodes):
        stored = read_entries(cache, batch, span.slot, batch.context(span) // tokens_per_entry)[0]
        entries = unpack(stored, queries.shape[2]).float()
        for rows in query_tiles(span, queries.shape[1] * len(entries)):
            visible = _visible(batch.positions[rows], len(entries), tokens_per_entry)[:, None]
            scores = ops.linear(queries[rows].float(), entries) * scale
            result.output[rows], result.lse[rows] = attend(scores, visible, entries[:, :v_head_dim])
    return result


@dispatch_by_device
def sparse_mla_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, v_head_dim: int, selected: Tensor
) -> PartialAttention:
    """`mla_absorbed_attention` over only `selected`: [tokens, top_k] indices of entries, or -1."""
    result, page_size = empty_partial(queries, v_head_dim), cache.shape[2]
    for span in batch.spans():
        for rows in query_tiles(span, selected.shape[1] * max(queries.shape[1:])):
            valid, indices = selected[rows] >= 0, selected[rows].clamp(min=0)
            entries = cache[batch.page_table[span.slot, indices // page_size], 0, indices % page_size]
            entries = unpack(entries, queries.shape[2]).float()  # [rows, top_k, width]
            entries = entries.masked_fill(~valid[:, :, None], 0)
            scores = ops.linear(queries[rows].float(), entries) * scale
            result.output[rows], result.lse[rows] = attend(scores, valid[:, None], entries[..., :v_head_dim])
    return result


@dispatch_by_device
def indexer_topk(
    queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, top_k: int, tokens_per_entry: int = 1
) -> Tensor:
    """Selects the top-k entries by sum over heads of weight * relu(query . key), in any order, padded with -1.

    queries: [tokens, index heads, width], E4M3 if the cache is packed; weights: [tokens, index heads]
    cache: the index keys
    Returns [tokens, top_k], int32.
    """
    selected = torch.full((len(queries), top_k), -1, dtype=torch.int32, device=queries.device)
    for span in batch.spans():
        stored = read_entries(cache, batch, span.slot, batch.context(span) // tokens_per_entry)[0]
        keys = unpack(stored, queries.shape[2]).float()
        for rows in query_tiles(span, queries.shape[1] * len(keys)):
            by_head = ops.linear(queries[rows].float(), keys).relu_()
            scores = ops.matmul(weights[rows, None].float(), by_head)[:, 0]
            visible = _visible(batch.positions[rows], len(keys), tokens_per_entry)
            _, topk = ops.topk(scores.masked_fill(~visible, -torch.inf), min(top_k, len(keys)))
            selected[rows, : topk.shape[1]] = topk.masked_fill(~visible.gather(1, topk), -1)
    return selected


def _visible(positions: Tensor, entries: int, tokens_per_entry: int) -> Tensor:
    """The causal mask, [tokens, entries]."""
    return torch.arange(entries, device=positions.device) < (positions[:, None] + 1) // tokens_per_entry
