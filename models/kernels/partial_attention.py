"""Attention over a subset of the keys, as an output and its LSE (log-sum-exp), and the merge of such results."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.batch import Span
from crossfeed.models.kernels import ops

_SCORES_AT_ONCE = 2**22


class PartialAttention(NamedTuple):
    output: Tensor  # [tokens, heads, width], as if these were all the keys; zero if there are none
    lse: Tensor  # [tokens, heads], float32: the log of the softmax's denominator


def empty_partial(queries: Tensor, v_head_dim: int) -> PartialAttention:
    tokens, heads, _ = queries.shape
    return PartialAttention(
        queries.new_empty(tokens, heads, v_head_dim), queries.new_empty(tokens, heads, dtype=torch.float32)
    )


def merge_attn_states(sinks: Tensor, *partials: PartialAttention) -> Tensor:
    """Merges one or two partial results into one softmax. exp(sinks), [heads], joins the denominator only."""
    lses = torch.stack([*(partial.lse for partial in partials), sinks.expand_as(partials[0].lse)])
    weights = ops.softmax(lses, 0)[:-1, :, :, None]
    outputs = torch.stack([partial.output for partial in partials])
    return ops.sum(weights * outputs, 0).to(outputs.dtype)


def attend(scores: Tensor, mask: Tensor, values: Tensor) -> PartialAttention:
    """Masked softmax attention in torch. scores: [..., keys], float32; values: [..., keys, width]."""
    scores = scores.masked_fill(~mask, -torch.inf)
    lse = ops.logsumexp(scores)
    weights = ops.exp(scores - lse.clamp(min=torch.finfo(torch.float32).min)[..., None])
    return PartialAttention(ops.matmul(weights, values.float()), lse)


def query_tiles(span: Span, scores_per_token: int) -> Iterator[slice]:
    """Tiles a span's rows in the batch, so that the reference kernels' memory stays linear in the context."""
    step, end = max(1, _SCORES_AT_ONCE // max(1, scores_per_token)), span.offset + span.length
    return (slice(start, min(start + step, end)) for start in range(span.offset, end, step))
