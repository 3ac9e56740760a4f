"""Drafts from a sequence's own text."""

from collections.abc import Sequence

import numpy as np

SHORTEST_MATCH, LONGEST_MATCH = 2, 8  # tokens


def continuation(tokens: Sequence[int], count: int) -> list[int]:
    """What followed when the text last ended as it does now. The longest match wins. Empty if there is none."""
    text = np.asarray(tokens)
    ends = np.flatnonzero(text[:-1] == text[-1])  # where the earlier occurrences end
    matched, ending = 1, tokens[-LONGEST_MATCH:]
    while len(ends):
        end = int(ends[-1]) + 1
        if tokens[max(end - LONGEST_MATCH, 0) : end] == ending:  # as it is while an answer copies
            matched = LONGEST_MATCH
            break
        ends = ends[ends >= matched]
        if not len(ends := ends[text[ends - matched] == text[-1 - matched]]):
            break
        matched += 1
    if matched < SHORTEST_MATCH:
        return []
    return [tokens[end + index % (len(tokens) - end)] for index in range(count)]  # a short period repeats
