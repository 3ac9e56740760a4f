"""Block-sparse attention: top-k block selection, and the choice of decode, query-major or KV-major kernel."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.block_sparse import BlockSparseConfig
from crossfeed.models.kernels.triton.attention.block_sparse_prefill import q_major_attention
from crossfeed.models.kernels.triton.attention.block_sparse_prefill_kv_major import kv_major_attention
from crossfeed.models.kernels.triton.attention.sparse_decode import PagedKV, contiguous_rows, sparse_decode
from crossfeed.models.kernels.triton.indexer import select_topk
from crossfeed.models.kernels.triton.indexer.scores import IndexerScoring

# While tokens select at least one block in this many, neighbours have enough in common to share a tile.
_MAX_Q_MAJOR_SPARSITY = 4
_MAX_Q_MAJOR_CONTEXT = 8192  # tokens of context; the warm-up has longer ones
_MAX_PER_TOKEN_BATCH = 256  # too few tokens to win back the KV-major kernel's sort


def select_blocks(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, config: BlockSparseConfig
) -> Tensor:
    return select_topk(queries, cache, batch, IndexerScoring(blocks=config, scale=scale), config.top_k)


def block_sparse_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, blocks: Tensor, block_size: int
) -> Tensor:
    head_size = queries.shape[2]
    kv = PagedKV(cache, head_size, head_size, topk_blocks=blocks, block_size=block_size)
    max_q_major = min(_MAX_Q_MAJOR_CONTEXT, _MAX_Q_MAJOR_SPARSITY * blocks.shape[2] * block_size)
    # A graph's contexts are mostly far below its bound.
    is_sparse = not batch.padded and any(batch.context(chunk) > max_q_major for chunk in batch.chunks)
    if MODE.is_on or not batch.chunks or (is_sparse and len(queries) <= _MAX_PER_TOKEN_BATCH):
        return sparse_decode(queries, kv, batch, scale).output
    queries, output = contiguous_rows(queries), queries.new_empty(queries.shape)
    if batch.decodes:
        output[: batch.decodes] = sparse_decode(queries[: batch.decodes], kv, batch, scale).output
    prefill = kv_major_attention if is_sparse else q_major_attention
    prefill(queries, cache, batch, scale, blocks.contiguous(), block_size, output)
    return output
