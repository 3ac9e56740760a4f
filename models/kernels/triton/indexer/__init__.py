"""The sparse attention indexer: one kernel scores each token's candidates, and another selects the top-k."""

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.split_kv import MAX_SPLIT_TOKENS
from crossfeed.models.kernels.triton.indexer.scores import IndexerScoring, indexer_scores
from crossfeed.models.kernels.triton.indexer.top_k import topk_per_row
from crossfeed.models.kernels.triton.tiles import cdiv

_MAX_SCORES = 2**26  # at 8 bytes each
_ROW_ALIGNMENT = 16  # scores


def select_topk(queries: Tensor, cache: Tensor, batch: Batch, scoring: IndexerScoring, top_k: int) -> Tensor:
    """Returns each token's top-k candidates: [tokens, selections, top_k], int32, in any order and then -1s."""
    tokens, selections = len(queries), scoring.selections(queries.shape[1])

    def row_length(context: int) -> int:
        return cdiv(cdiv(context, scoring.tokens_per_candidate), _ROW_ALIGNMENT) * _ROW_ALIGNMENT

    # The scratch does not depend on the contexts, so a warm-up meets its full size.
    max_row_length = row_length(batch.page_table.shape[1] * cache.shape[2] * scoring.tokens_per_entry)
    capacity = max(selections * max_row_length, min(tokens * selections * max_row_length, _MAX_SCORES))
    scores = queries.new_empty(capacity, dtype=torch.float32)
    indices = queries.new_empty(capacity, dtype=torch.int32)
    selected = queries.new_empty(tokens, selections, top_k, dtype=torch.int32)

    # Only the device knows the decodes' context lengths.
    ranges = [(range(batch.decodes), max_row_length, MAX_SPLIT_TOKENS)]
    if batch.chunks:
        context = max(map(batch.context, batch.chunks))
        ranges.append((range(batch.decodes, tokens), min(row_length(context), max_row_length), tokens))
    for token_range, length, max_tokens in ranges:
        size = min(max_tokens, capacity // (selections * length))
        for token_batch in (token_range[start : start + size] for start in range(0, len(token_range), size)):
            indexer_scores(queries, cache, batch, scoring, top_k, token_batch, scores, length)
            topk_per_row(scores, indices, length, batch.positions, scoring, token_batch, selected)
    return selected
