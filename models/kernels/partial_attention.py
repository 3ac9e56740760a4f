"""Attention over a part of the keys, and how such parts add up."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.batch import Span

_SCORES_AT_ONCE = 2**22


class PartialAttention(NamedTuple):
    output: Tensor  # [tokens, heads, width], as if these were all the keys; zero if there are none
    log_mass: Tensor  # [tokens, heads], float32: the log of the softmax's denominator


def empty_partial(queries: Tensor, value_width: int) -> PartialAttention:
    tokens, heads, _ = queries.shape
    return PartialAttention(
        queries.new_empty(tokens, heads, value_width), queries.new_empty(tokens, heads, dtype=torch.float32)
    )


def merge(sinks: Tensor, *parts: PartialAttention) -> Tensor:
    """One softmax over one or two parts' keys. exp(sinks), [heads], joins the denominator only."""
    log_masses = torch.stack([*(part.log_mass for part in parts), sinks.expand_as(parts[0].log_mass)])
    shares = log_masses.softmax(0)[:-1, :, :, None]
    return (shares * torch.stack([part.output for part in parts])).sum(0).to(parts[0].output.dtype)


def attend(scores: Tensor, visible: Tensor, values: Tensor) -> PartialAttention:
    """For the plain kernels. scores: [..., keys], float32, of which `visible` count; values: [..., keys, width]."""
    scores = scores.masked_fill(~visible, -torch.inf)
    log_mass = scores.logsumexp(-1)
    shares = (scores - log_mass.clamp(min=torch.finfo(torch.float32).min)[..., None]).exp()
    return PartialAttention(shares @ values.float(), log_mass)


def query_tiles(span: Span, scores_per_token: int) -> Iterator[slice]:
    """A span's rows in the batch, in pieces that keep the plain kernels' memory linear in the context."""
    step, end = max(1, _SCORES_AT_ONCE // max(1, scores_per_token)), span.offset + span.length
    return (slice(start, min(start + step, end)) for start in range(span.offset, end, step))
