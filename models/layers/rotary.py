"""The frequencies of rotary position embedding."""

import math

import torch
from torch import Tensor

from crossfeed.models.config import RopeConfig


def rotary_frequencies(rope: RopeConfig, channels: int) -> Tensor:
    """[channels / 2], float32, in radians per position."""
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    if rope.rope_type == "llama3":
        # Channels that turn few times within the trained context are slowed; fast ones are kept.
        turns = frequencies * rope.original_max_position_embeddings / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        return frequencies * (kept + (1 - kept) / rope.factor)
    return frequencies
