"""A tensor dimension that is sharded across TP ranks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Split:
    """This rank's shard of a dimension. It stands wherever a size does: `heads * head_size` is its heads' rows."""

    total: int
    runs: tuple[range, ...]  # what is held, in order

    @classmethod
    def of(cls, total: int, runs: Iterable[range]) -> "Split":
        joined: list[range] = []
        for run in runs:
            if joined and joined[-1].stop == run.start:
                run = range(joined.pop().start, run.stop)
            joined.append(run)
        return cls(total, tuple(joined))

    @property
    def first(self) -> int:
        return self.runs[0].start

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def __mul__(self, width: int) -> "Split":
        """Each item becomes `width` neighbours."""
        return Split.of(self.total * width, (range(run.start * width, run.stop * width) for run in self.runs))

    def __add__(self, other: "Split") -> "Split":
        """Concatenates two dimensions, as in a fused matrix."""
        shifted = (range(self.total + run.start, self.total + run.stop) for run in other.runs)
        return Split.of(self.total + other.total, (*self.runs, *shifted))

    def within(self, group: int) -> "Split":
        """The shard of each `group` neighbouring items: all of them, or a part of one group."""
        first = self.first % group
        return Split.of(group, [range(first, first + min(len(self), group))])

    def in_blocks(self, block: int) -> tuple["Split", int]:
        """Returns the shard of the quantization scales, and how many items each scale now covers.

        Where an edge falls inside a block, the blocks are cut smaller and their scales repeated, which is exact.
        """
        edges = (edge for run in self.runs for edge in (run.start, run.stop) if edge < self.total)
        size, blocks = math.gcd(block, *edges), -(-self.total // block)
        if size == block:
            return Split.of(blocks, (range(r.start // block, -(-r.stop // block)) for r in self.runs)), size
        repeated = (range(i // block, i // block + 1) for r in self.runs for i in r[::size])
        return Split.of(blocks, repeated), size

    def take(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Selects the shard from a whole tensor. It is a view if the shard is one run."""
        pieces = [tensor.narrow(dim, run.start, len(run)) for run in self.runs]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


Size = int | Split


def total(size: Size) -> int:
    return size.total if isinstance(size, Split) else size


def in_blocks(size: Size, block: int) -> tuple[Size, int]:
    return size.in_blocks(block) if isinstance(size, Split) else (-(-size // block), block)
