"""The shape of a step, which every replica of a group derives from the same votes."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class Vote(NamedTuple):
    """What one replica wants to compute."""

    tokens: int
    chunks: int


class StepShape(NamedTuple):
    group_tokens: tuple[int, ...]  # on each rank, with padding
    bucket: int | None  # the graph that every rank replays, if there is one


def graph_buckets(most_tokens: int) -> tuple[int, ...]:
    """The batch sizes to capture. Padding costs little, since a decode step is bound by its weights."""
    sizes = (1, 2, 4, 8, *range(16, 256, 16), *range(256, most_tokens, 64))
    return (*(size for size in sizes if size < most_tokens), most_tokens)


def shape_step(votes: Sequence[Vote], buckets: Sequence[int]) -> StepShape | None:
    """None if no replica has work."""
    most = max(vote.tokens for vote in votes)
    if not most:
        return None
    if not buckets or any(vote.chunks for vote in votes):
        return StepShape(tuple(vote.tokens for vote in votes), None)
    bucket = buckets[bisect_left(buckets, most)]
    return StepShape((bucket,) * len(votes), bucket)
