"""RoPE frequencies, with YaRN and Llama 3 scaling."""

import math

import torch
from torch import Tensor

from crossfeed.models.builder import Builder
from crossfeed.models.config import RopeConfig
from crossfeed.models.kernels.rope import Rotary


def build_rotary(build: Builder, rope: RopeConfig, channels: int, adjacent: bool = False) -> Rotary:
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    if trained := rope.rope_type != "default" and rope.original_max_position_embeddings:
        # Channels that turn few times within the trained context are slowed; fast ones are kept.
        slowed = (
            _yarn_ramp(rope, channels, trained) if rope.is_yarn else _llama3_ramp(rope, frequencies, trained)
        )
        frequencies = frequencies * (1 - slowed) + frequencies / rope.factor * slowed
    return Rotary(frequencies.to(build.device), adjacent, _magnitude(rope))


def yarn_mscale(rope: RopeConfig, strength: float | None) -> float:
    """YaRN's attention scale, which sharpens the softmax to offset the longer context."""
    return (
        1 + 0.1 * strength * math.log(rope.factor) if rope.is_yarn and strength and rope.factor > 1 else 1.0
    )


def _magnitude(rope: RopeConfig) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return yarn_mscale(rope, rope.mscale) / yarn_mscale(rope, rope.mscale_all_dim)
    return yarn_mscale(rope, 1)


def _yarn_ramp(rope: RopeConfig, channels: int, trained: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        return channels * math.log(trained / (2 * math.pi * times)) / (2 * math.log(rope.rope_theta))

    low = max(math.floor(pair_that_turns(rope.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(rope.beta_slow)), channels - 1)
    return ((torch.arange(channels // 2) - low) / ((high - low) or 1e-3)).clamp(0, 1)


def _llama3_ramp(rope: RopeConfig, frequencies: Tensor, trained: int) -> Tensor:
    turns = frequencies * trained / (2 * math.pi)
    return ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
