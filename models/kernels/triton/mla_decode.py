"""Attention over entries that all heads share, and the choice of the entries that matter."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.mla_decode import LatentCache
from crossfeed.models.kernels.partial_attention import PartialAttention
from crossfeed.models.kernels.triton.attention.sparse_decode import Keys, attend_by_token, with_dense_rows
from crossfeed.models.kernels.triton.hopper import mla_decode as hopper
from crossfeed.models.kernels.triton.indexer import select
from crossfeed.models.kernels.triton.indexer.scores import Scoring


def mla_absorbed_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, value_width: int, tokens_per_entry: int = 1
) -> PartialAttention:
    return _attend(queries, LatentCache(cache, tokens_per_entry), batch, scale, value_width)


def sparse_mla_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, value_width: int, selected: Tensor
) -> PartialAttention:
    return _attend(queries, LatentCache(cache, selected=selected), batch, scale, value_width)


def _attend(
    queries: Tensor, entries: LatentCache, batch: Batch, scale: float, value_width: int
) -> PartialAttention:
    queries, (cache, tokens_per_entry, selected) = with_dense_rows(queries), entries
    if hopper.suits(queries, value_width, cache):
        return hopper.attend(queries, entries, batch, scale)
    chosen = None if selected is None else selected[:, None]
    return attend_by_token(queries, Keys(cache, 0, value_width, tokens_per_entry, chosen), batch, scale)


def indexer_topk(
    queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, top_k: int, tokens_per_entry: int = 1
) -> Tensor:
    return select(queries, cache, batch, Scoring(weights, tokens_per_entry), top_k)[:, 0]
