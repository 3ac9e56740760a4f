"""Applies `allowed_token_ids`, `bad_words` and `min_tokens` to a token bitmask, for both engines.

The result depends only on the output so far, so a handoff, a preemption, a draft and a failover need no state.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from crossfeed.core.protocol.sampling import SamplingParams

Bitmask = NDArray[np.uint8]  # a bit for each token, the lowest first


class TokenFilter:
    def __init__(self, sampling: SamplingParams) -> None:
        self._sampling = sampling
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in sampling.bad_words:
            self._banned_after[tuple(prefix)].append(last)
        self._prefix_lengths = sorted(set(map(len, self._banned_after)))

    def apply(self, bits: Bitmask, tokens: Sequence[int], start: int, drafts: Sequence[int] = ()) -> None:
        """Clears bits in place. The output so far is `tokens[start:]`, then `drafts`."""
        sampling = self._sampling
        if sampling.allowed_token_ids:
            bits &= _bitmask(sampling.allowed_token_ids, len(bits))
        if self._prefix_lengths:
            tail = (*tokens[max(start, len(tokens) - self._prefix_lengths[-1]) :], *drafts)
            prefixes = (tail[len(tail) - n :] for n in self._prefix_lengths if n <= len(tail))
            _ban(bits, [token for prefix in prefixes for token in self._banned_after.get(prefix, ())])
        if len(tokens) - start + len(drafts) < sampling.min_tokens:
            _ban(bits, sampling.stop_token_ids)


def _ban(bits: Bitmask, tokens: Collection[int]) -> None:
    """Bans the tokens unless no other is allowed, as where a grammar ends."""
    if tokens and (rest := bits & ~_bitmask(tokens, len(bits))).any():
        bits[:] = rest


def _bitmask(tokens: Collection[int], size: int) -> Bitmask:
    bits, ids = np.zeros(size, np.uint8), np.fromiter(tokens, np.int64, len(tokens))
    np.bitwise_or.at(bits, ids // 8, (1 << ids % 8).astype(np.uint8))
    return bits
