"""Tile sizes and launch arithmetic."""

from dataclasses import dataclass

import torch
from triton.language.target_info import cuda_capability_geq

NUM_SMS = 132  # of an H100 or H200


@dataclass
class Tile:
    """A GEMM or attention kernel's tile sizes and launch options. For attention: query rows, keys and head size."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int  # of the software pipeline

    def __post_init__(self) -> None:
        if torch.version.hip:  # with one stage, the largest tiles just fit gfx942's 64 KiB
            self.stages = 1


def has_hopper_smem() -> bool:
    """Whether a program may have 227 KiB of shared memory, which the largest tiles need."""
    return bool(cuda_capability_geq(9) and not cuda_capability_geq(11))


# Triton has these two as well, but its versions cost microseconds on every launch.


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
