"""A prompt travels as an array of int32, since a list costs a Python object for each token at every stop."""

from array import array
from collections.abc import Sequence

import numpy as np


def pack(tokens: Sequence[int]) -> "array[int]":
    """A list is read token by token. An array or a protobuf field is copied whole."""
    return array("i", np.asarray(tokens, np.int32).tobytes())


def extremes(tokens: Sequence[int]) -> tuple[int, ...]:
    """The lowest and the highest, if there are any."""
    values = np.asarray(tokens)
    return (int(values.min()), int(values.max())) if len(values) else ()


def contains(tokens: Sequence[int], token: int) -> bool:
    return token in np.asarray(tokens)
