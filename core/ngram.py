"""Drafts from a sequence's own text."""

from collections.abc import Sequence

import numpy as np

SHORTEST_MATCH, LONGEST_MATCH = 2, 8  # tokens


def continuation(tokens: Sequence[int], count: int) -> list[int]:
    """What followed when the text last ended as it does now. The longest match wins. Empty if there is none."""
    text = np.asarray(tokens)
    ends = np.flatnonzero(text[:-1] == text[-1])  # where the earlier occurrences end
    for matched in range(1, LONGEST_MATCH):
        longer = ends[ends >= matched]
        if len(longer):
            longer = longer[text[longer - matched] == text[-1 - matched]]
        if not len(longer):
            if matched < SHORTEST_MATCH:
                return []
            break
        ends = longer
    following = text[ends[-1] + 1 :][:count].tolist()
    return [following[index % len(following)] for index in range(count)]  # a short period goes on repeating
