"""Benchmark workloads, as traces, and their random prompts."""

import itertools
import random
from enum import StrEnum

import numpy as np

from crossfeed.cluster.traces.trace import Trace, TraceRequest

# Tokenizers keep their special tokens at either end, and every real one has these ids.
_MAX_TOKEN_ID = 10_000
# Each is one token, with its space, in the common tokenizers.
_WORDS = (
    "time year way day man thing world life hand part child eye place work week case point group fact house "
    "water room mother area money story month book job word side kind head friend power hour game line end law "
    "car city name team idea body back face level door art war party result change reason girl air force light"
)


class PromptKind(StrEnum):
    TOKENS = "tokens"
    TEXT = "text"
    CHAT = "chat"


def synthetic(
    count: int, prompt_tokens: int, output_tokens: int, shared_tokens: int, rate: float | None, seed: int
) -> Trace:
    """Poisson arrivals at `rate` a second, or all at once."""
    rng = random.Random(seed)
    gaps = (rng.expovariate(rate) if rate else 0.0 for _ in range(count - 1))
    blocks = (0,) if shared_tokens else ()
    times = itertools.accumulate(gaps, initial=0.0)
    return Trace(
        [TraceRequest(time, prompt_tokens, output_tokens, blocks) for time in times], shared_tokens or 1
    )


def rescaled(trace: Trace, count: int | None, speed: float, shrink: int) -> Trace:
    """The first `count` requests, `speed` times as fast and `shrink` times as short."""

    def shorter(tokens: int) -> int:
        return max(tokens // shrink, 1)

    block_tokens = shorter(trace.block_tokens)
    span = block_tokens * shrink  # the original tokens that a new block stands for

    def blocks(original: tuple[int, ...]) -> tuple[int, ...]:
        """Unless `shrink` divides the block size, a new block takes its id from the old one at its middle."""
        if span == trace.block_tokens:
            return original
        middles = range(span // 2, len(original) * trace.block_tokens, span)
        return tuple(original[middle // trace.block_tokens] << 32 | middle for middle in middles)

    requests = [
        TraceRequest(
            each.time / speed, shorter(each.prompt_tokens), shorter(each.output_tokens), blocks(each.blocks)
        )
        for each in trace.requests[:count]
    ]
    return Trace(requests, block_tokens)


class PromptGenerator:
    """Generates a trace's prompts. Each seed permutes the token ids, so no run hits an earlier run's prefix cache."""

    def __init__(self, trace: Trace, kind: PromptKind, vocab_size: int | None, seed: int) -> None:
        highest = min(vocab_size or _MAX_TOKEN_ID, _MAX_TOKEN_ID)
        self._trace = trace
        self._words = None if kind is PromptKind.TOKENS else _WORDS.split()
        self._labels = np.random.default_rng(seed).permutation(np.arange(highest // 10, highest))

    def __getitem__(self, index: int) -> list[int] | str:
        return self._from(self._labels[self._trace.prompt(index, range(len(self._labels)))].tolist())

    def warm_up(self) -> list[int] | str:
        return self._from(self._labels[:4].tolist())

    def _from(self, token_ids: list[int]) -> list[int] | str:
        if self._words is None:
            return token_ids
        return " ".join(self._words[token_id % len(self._words)] for token_id in token_ids)
