"""Attention over entries that all heads share, and the choice of the entries that matter."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.entries import Entries
from crossfeed.models.kernels.partial import Partial
from crossfeed.models.kernels.triton.attention.by_token import Keys, attend_by_token, with_dense_rows
from crossfeed.models.kernels.triton.hopper import entries as hopper
from crossfeed.models.kernels.triton.selection import select
from crossfeed.models.kernels.triton.selection.scores import Scoring


def attend_to_entries(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, value_width: int, tokens_per_entry: int = 1
) -> Partial:
    return _attend(queries, Entries(cache, tokens_per_entry), batch, scale, value_width)


def attend_to_selected(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, value_width: int, selected: Tensor
) -> Partial:
    return _attend(queries, Entries(cache, selected=selected), batch, scale, value_width)


def _attend(queries: Tensor, entries: Entries, batch: Batch, scale: float, value_width: int) -> Partial:
    queries, (cache, tokens_per_entry, selected) = with_dense_rows(queries), entries
    if hopper.suits(queries, value_width, cache):
        return hopper.attend(queries, entries, batch, scale)
    chosen = None if selected is None else selected[:, None]
    return attend_by_token(queries, Keys(cache, 0, value_width, tokens_per_entry, chosen), batch, scale)


def select_entries(
    queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, top_k: int, tokens_per_entry: int = 1
) -> Tensor:
    return select(queries, cache, batch, Scoring(weights, tokens_per_entry), top_k)[:, 0]
