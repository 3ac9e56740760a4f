"""How work is cut into programs."""

from dataclasses import dataclass

import torch
from triton.language.target_info import cuda_capability_geq


@dataclass
class Tile:
    """One program's share of a matrix product."""

    rows: int
    columns: int
    depth: int  # of one step along the summed dimension
    warps: int
    stages: int  # how many steps' loads are in flight

    def __post_init__(self) -> None:
        if torch.version.hip:  # with one step's loads, the largest tiles just fit gfx942's 64 KiB
            self.stages = 1


def has_hoppers_shared_memory() -> bool:
    """227 KiB for a program, which the largest tiles need."""
    return bool(cuda_capability_geq(9) and not cuda_capability_geq(11))


# Triton has these two as well, but its versions cost microseconds on every launch.


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()
