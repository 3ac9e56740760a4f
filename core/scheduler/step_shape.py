"""The shape of a step, which every replica of a group derives from the same votes."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class DPMetadata(NamedTuple):
    """What one replica wants to compute."""

    tokens: int
    chunks: int
    drafting: int = 0  # sequences that want drafts from a draft model
    drafts: int = 0  # the most that one of them wants


class StepShape(NamedTuple):
    num_tokens_across_dp: tuple[int, ...]  # on each rank, with padding
    bucket: int | None  # the graph that every rank replays, if there is one
    drafts: int = 0  # the first is from a draft model's pass in this shape, and the rest from `further` ones
    drafting_tokens: tuple[int, ...] = ()
    drafting_bucket: int | None = None

    @property
    def further(self) -> "StepShape":
        return StepShape(self.drafting_tokens, self.drafting_bucket)


def graph_buckets(max_tokens: int) -> tuple[int, ...]:
    """The batch sizes to capture. Padding costs little, since a decode step is bound by its weights."""
    sizes = (1, 2, 4, 8, *range(16, 256, 16), *range(256, max_tokens, 64))
    return (*(size for size in sizes if size < max_tokens), max_tokens)


def shape_step(votes: Sequence[DPMetadata], buckets: Sequence[int]) -> StepShape | None:
    """None if no replica has work."""
    tokens, chunks, drafting, drafts = zip(*votes, strict=True)
    if not any(tokens):
        return None
    if any(chunks):
        buckets = ()  # for the draft model too: an idle replica has no rows to pad
    shape = _pad(tokens, buckets)
    return StepShape(*shape, max(drafts), *_pad(drafting, buckets)) if any(drafts) else StepShape(*shape)


def _pad(tokens: tuple[int, ...], buckets: Sequence[int]) -> tuple[tuple[int, ...], int | None]:
    if not buckets:
        return tokens, None
    bucket = buckets[bisect_left(buckets, max(tokens))]
    return (bucket,) * len(tokens), bucket
