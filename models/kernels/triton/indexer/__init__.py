"""Chooses what each token attends to: one kernel scores the candidates, and another keeps the best."""

from collections.abc import Iterator

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.split_kv import MAX_TOKENS
from crossfeed.models.kernels.triton.indexer.scores import Scoring, write_scores
from crossfeed.models.kernels.triton.indexer.top_k import keep_best
from crossfeed.models.kernels.triton.tiles import ceil_div

_SCORES_AT_ONCE = 2**26  # at 8 bytes each
_ROW_ALIGNMENT = 16  # scores


def select(queries: Tensor, cache: Tensor, batch: Batch, scoring: Scoring, top_k: int) -> Tensor:
    """[tokens, lists, top_k], int32, in any order and then -1s."""
    tokens, lists = len(queries), scoring.lists(queries.shape[1])

    def row_length(context: int) -> int:
        return ceil_div(ceil_div(context, scoring.tokens_per_candidate), _ROW_ALIGNMENT) * _ROW_ALIGNMENT

    # The scratch does not depend on the contexts, so a warm-up meets its full size.
    longest = row_length(batch.page_table.shape[1] * cache.shape[2] * scoring.tokens_per_entry)
    room = max(lists * longest, min(tokens * lists * longest, _SCORES_AT_ONCE))
    scores, indices = queries.new_empty(room, dtype=torch.float32), queries.new_empty(room, dtype=torch.int32)
    selected = queries.new_empty(tokens, lists, top_k, dtype=torch.int32)

    # Only the device knows the contexts of one-token sequences.
    kinds = [(range(batch.decodes), longest, MAX_TOKENS)]
    if batch.chunks:
        context = max(map(batch.context, batch.chunks))
        kinds.append((range(batch.decodes, tokens), row_length(context), tokens))
    for kind, length, most in kinds:
        for some in _pieces(kind, min(most, room // (lists * length))):
            write_scores(queries, cache, batch, scoring, top_k, some, scores, length)
            keep_best(scores, indices, length, batch.positions, scoring, some, selected)
    return selected


def _pieces(tokens: range, size: int) -> Iterator[range]:
    return (tokens[start : start + size] for start in range(0, len(tokens), size))
