"""Block-sparse attention: choosing blocks of the context, and attending within them."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.block_sparse import BlockSparseConfig
from crossfeed.models.kernels.triton.attention.block_sparse_prefill import attend_by_tile
from crossfeed.models.kernels.triton.attention.block_sparse_prefill_kv_major import attend_by_block
from crossfeed.models.kernels.triton.attention.sparse_decode import Keys, attend_by_token, with_dense_rows
from crossfeed.models.kernels.triton.indexer import select
from crossfeed.models.kernels.triton.indexer.scores import Scoring

# While tokens choose at least one block in this many, neighbours have enough in common to share a tile.
_SPARSEST_TILE = 4
_LONGEST_TILED = 8192  # tokens of context; the warm-up has longer ones
_FEW_TOKENS = 256  # too few to win back the time of sorting their visits


def select_blocks(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, rule: BlockSparseConfig
) -> Tensor:
    return select(queries, cache, batch, Scoring(blocks=rule, scale=scale), rule.top_k)


def block_sparse_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, blocks: Tensor, block_size: int
) -> Tensor:
    size = queries.shape[2]
    keys = Keys(cache, value_start=size, value_width=size, chosen=blocks, block_size=block_size)
    longest_tiled = min(_LONGEST_TILED, _SPARSEST_TILE * blocks.shape[2] * block_size)
    is_sparse = any(batch.context(chunk) > longest_tiled for chunk in batch.chunks)
    if not batch.chunks or (is_sparse and len(queries) <= _FEW_TOKENS):
        return attend_by_token(queries, keys, batch, scale).output
    queries, output = with_dense_rows(queries), queries.new_empty(queries.shape)
    if batch.decodes:
        output[: batch.decodes] = attend_by_token(queries[: batch.decodes], keys, batch, scale).output
    attend_chunks = attend_by_block if is_sparse else attend_by_tile
    attend_chunks(queries, cache, batch, scale, blocks.contiguous(), block_size, output)
    return output
