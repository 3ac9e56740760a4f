"""MLA decode, sparse MLA and the indexer: chooses between the Hopper kernel and the portable one."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.mla_decode import LatentCache
from crossfeed.models.kernels.partial_attention import PartialAttention
from crossfeed.models.kernels.triton.attention.sparse_decode import PagedKV, contiguous_rows, sparse_decode
from crossfeed.models.kernels.triton.hopper import mla_decode as hopper
from crossfeed.models.kernels.triton.indexer import select_topk
from crossfeed.models.kernels.triton.indexer.scores import IndexerScoring


def mla_absorbed_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, v_head_dim: int, tokens_per_entry: int = 1
) -> PartialAttention:
    return _mla_decode(queries, LatentCache(cache, tokens_per_entry), batch, scale, v_head_dim)


def sparse_mla_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, v_head_dim: int, selected: Tensor
) -> PartialAttention:
    return _mla_decode(queries, LatentCache(cache, selected=selected), batch, scale, v_head_dim)


def _mla_decode(
    queries: Tensor, latents: LatentCache, batch: Batch, scale: float, v_head_dim: int
) -> PartialAttention:
    queries, (cache, tokens_per_entry, selected) = contiguous_rows(queries), latents
    if hopper.is_supported(queries, v_head_dim, latents):
        return hopper.mla_decode(queries, latents, batch, scale)
    topk_blocks = None if selected is None else selected[:, None]
    return sparse_decode(queries, PagedKV(cache, 0, v_head_dim, tokens_per_entry, topk_blocks), batch, scale)


def indexer_topk(
    queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, top_k: int, tokens_per_entry: int = 1
) -> Tensor:
    return select_topk(queries, cache, batch, IndexerScoring(weights, tokens_per_entry), top_k)[:, 0]
