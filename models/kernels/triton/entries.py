"""Attention over entries that all heads share, and the choice of the entries that matter."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.partial import Partial
from crossfeed.models.kernels.triton.attention.by_token import Keys, attend_by_token
from crossfeed.models.kernels.triton.selection import select
from crossfeed.models.kernels.triton.selection.scores import Scoring


def attend_to_entries(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, value_width: int, tokens_per_entry: int = 1
) -> Partial:
    return attend_by_token(queries, Keys(cache, 0, value_width, tokens_per_entry), batch, scale)


def attend_to_selected(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, value_width: int, selected: Tensor
) -> Partial:
    return attend_by_token(queries, Keys(cache, 0, value_width, chosen=selected[:, None]), batch, scale)


def select_entries(
    queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, top_k: int, tokens_per_entry: int = 1
) -> Tensor:
    return select(queries, cache, batch, Scoring(weights, tokens_per_entry), top_k)[:, 0]
