"""The pure half of DP synchronisation: the token counts and CUDA graph size that all DP ranks derive for a step."""

import operator
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from crossfeed.core.layout import Layout
from crossfeed.core.scheduler.limits import AttentionType, SchedulerLimits

# A graph runs its first rows through the decode kernels, prompt tokens too, and the rest through the prefill kernels.
MAX_GRAPH_CHUNKS = 64  # for the prefill kernels, the padding's included
_MAX_GRAPH_PREFIX = 12288  # the sum of those chunks' positions, each with CONTEXT_ALIGNMENT added
CONTEXT_ALIGNMENT = 128  # MLA prefill rounds each context up to this
# Of a prompt token and a key. More would take longer than an eager step's launches.
_MAX_DECODE_KERNEL_PAIRS = 2**21
_CHEAP_GQA_PAIRS = 2**18  # more would take longer than padding the decode rows
# Tokens times the hidden size, on one DP rank and on all. They bound the graphs' memory.
_MAX_RANK_VALUES, _MAX_GROUP_VALUES = 2**24, 2**26


class DPMetadata(NamedTuple):
    """What one DP rank has scheduled, as it tells the others."""

    tokens: int
    needs_eager: bool = False  # its chunks fit no CUDA graph
    drafting: int = 0  # the rows of a draft model's pass for the sequences that want drafts
    drafts: int = 0  # the most for one sequence
    chunk_padding: int = 0  # rows that precede its chunks in a graph


class StepShape(NamedTuple):
    num_tokens_across_dp: tuple[int, ...]  # on each rank, with padding
    bucket: int | None  # the token count of the CUDA graph that every rank replays, if any
    drafts: int = (
        0  # the most for one sequence. A draft model's first pass has this shape, and the rest `draft_shape`
    )
    drafting_tokens: tuple[int, ...] = ()
    drafting_bucket: int | None = None

    @property
    def draft_shape(self) -> "StepShape":
        return StepShape(self.drafting_tokens, self.drafting_bucket)


def max_bucket(limits: SchedulerLimits, hidden_size: int, layout: Layout) -> int:
    """The largest bucket that is worth a CUDA graph's memory."""
    if layout.cp_size > 1:  # the host deals the chunks out to the CP ranks
        return limits.max_decode_tokens
    by_memory = min(_MAX_RANK_VALUES, _MAX_GROUP_VALUES // layout.dp_size) // hidden_size
    largest = min(by_memory, limits.max_step_tokens, limits.max_context)
    return graph_buckets(limits.max_decode_tokens, largest)[-1]


def graph_buckets(max_decodes: int, max_tokens: int = 0) -> tuple[int, ...]:
    """The token counts to capture as CUDA graphs. Those above `max_decodes` are a quarter of an octave apart."""
    small = (1, 2, 4, 8, *range(16, 256, 16), *range(256, max_decodes, 64))
    large = (size for size in range(64, max_tokens + 1, 64) if size % 2 ** (size.bit_length() - 3) == 0)
    return (
        *(size for size in small if size < max_decodes),
        max_decodes,
        *(size for size in large if size > max_decodes),
    )


def max_graph_prefix(limits: SchedulerLimits) -> int:
    """The position for which a graph's prefill kernels are launched."""
    return _MAX_GRAPH_PREFIX if limits.attention_type == "other" else limits.max_context


def chunks_fit_graph(
    chunks: Iterable[tuple[int, int]],
    spare_decode_rows: int,
    attention_type: AttentionType = "other",
    max_pairs: int = _MAX_DECODE_KERNEL_PAIRS,
) -> bool:
    """Whether chunks, each a (position, length), fit a graph whose decodes leave `spare_decode_rows`."""
    pairs, count, prefix = 0, 1, CONTEXT_ALIGNMENT  # the padding is a chunk too
    for position, length in chunks:
        head = min(length, spare_decode_rows)
        spare_decode_rows -= head
        pairs += head * (position + head // 2)
        if head < length:
            count += 1
            prefix += position + head + CONTEXT_ALIGNMENT
    return (
        count <= MAX_GRAPH_CHUNKS
        and (pairs <= max_pairs or attention_type == "sparse")
        and (prefix <= _MAX_GRAPH_PREFIX or attention_type != "other")
    )


def chunk_padding(decodes: int, chunks: Sequence[tuple[int, int]], limits: SchedulerLimits) -> int | None:
    """The rows of padding between a graph's decodes and its chunks, or None if no graph takes the chunks.

    After a long prefix, it is quicker to pad the spare decode rows than to run prompt tokens in them.
    """
    spare, kind = max(limits.max_decode_tokens - decodes, 0), limits.attention_type
    cheap_pairs = _CHEAP_GQA_PAIRS if kind == "gqa" else _MAX_DECODE_KERNEL_PAIRS
    if chunks_fit_graph(chunks, spare, kind, cheap_pairs):
        return 0
    has_room = decodes + spare + sum(length for _, length in chunks) <= limits.max_graph_tokens
    if has_room and chunks_fit_graph(chunks, 0, kind):
        return spare
    return 0 if chunks_fit_graph(chunks, spare, kind) else None


def shape_step(metadata: Sequence[DPMetadata], buckets: Sequence[int]) -> StepShape | None:
    """Combines the DP ranks' metadata, and pads to a CUDA graph if all fit one. None if all are idle."""
    tokens, needs_eager, drafting, drafts, paddings = zip(*metadata, strict=True)
    if not any(tokens):
        return None
    graph_tokens = tuple(map(operator.add, tokens, paddings))
    if any(needs_eager) or max(graph_tokens) > max(buckets, default=0):
        buckets = ()  # for the draft model too: an idle replica has no rows to pad
    shape = _pad(graph_tokens if buckets else tokens, buckets)
    if max(drafting) > max(buckets, default=0):
        buckets = ()  # a block drafter may have more rows than the model
    return StepShape(*shape, max(drafts), *_pad(drafting, buckets)) if any(drafts) else StepShape(*shape)


def _pad(tokens: tuple[int, ...], buckets: Sequence[int]) -> tuple[tuple[int, ...], int | None]:
    if not buckets:
        return tokens, None
    bucket = buckets[bisect_left(buckets, max(tokens))]
    return (bucket,) * len(tokens), bucket
