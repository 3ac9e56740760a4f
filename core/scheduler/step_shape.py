"""The pure half of DP synchronisation: the token counts and CUDA graph size that all DP ranks derive for a step."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class DPMetadata(NamedTuple):
    """What one DP rank has scheduled, as it tells the others."""

    tokens: int
    chunks: int
    drafting: int = 0  # sequences that want drafts from a draft model
    drafts: int = 0  # the most for one sequence


class StepShape(NamedTuple):
    num_tokens_across_dp: tuple[int, ...]  # on each rank, with padding
    bucket: int | None  # the batch size of the CUDA graph that every rank replays, if any
    drafts: int = 0  # a draft model's passes: the first in this shape, and the rest in `draft_shape`
    drafting_tokens: tuple[int, ...] = ()
    drafting_bucket: int | None = None

    @property
    def draft_shape(self) -> "StepShape":
        return StepShape(self.drafting_tokens, self.drafting_bucket)


def graph_buckets(max_tokens: int) -> tuple[int, ...]:
    """The batch sizes to capture as CUDA graphs. Padding costs little, since decode is bound by reading weights."""
    sizes = (1, 2, 4, 8, *range(16, 256, 16), *range(256, max_tokens, 64))
    return (*(size for size in sizes if size < max_tokens), max_tokens)


def shape_step(metadata: Sequence[DPMetadata], buckets: Sequence[int]) -> StepShape | None:
    """Combines the DP ranks' metadata, and pads to a CUDA graph if none prefills. None if all are idle."""
    tokens, chunks, drafting, drafts = zip(*metadata, strict=True)
    if not any(tokens):
        return None
    if any(chunks) or max(tokens) > max(buckets, default=0):
        buckets = ()  # for the draft model too: an idle replica has no rows to pad
    shape = _pad(tokens, buckets)
    return StepShape(*shape, max(drafts), *_pad(drafting, buckets)) if any(drafts) else StepShape(*shape)


def _pad(tokens: tuple[int, ...], buckets: Sequence[int]) -> tuple[tuple[int, ...], int | None]:
    if not buckets:
        return tokens, None
    bucket = buckets[bisect_left(buckets, max(tokens))]
    return (bucket,) * len(tokens), bucket
