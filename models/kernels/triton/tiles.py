"""How work is cut into programs."""

from typing import NamedTuple


class Tile(NamedTuple):
    """One program's share of a matrix product."""

    rows: int
    columns: int
    depth: int  # of one step along the summed dimension
    warps: int
    stages: int  # how many steps' loads are in flight


# Triton has these two as well, but its versions cost microseconds on every launch.


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()
