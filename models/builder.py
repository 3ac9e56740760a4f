"""How layers get their weights and declare their state.

A layer asks for each tensor by its checkpoint name as it is built. Building on the meta device
therefore lists what a checkpoint must hold, and how much memory a rank needs, without reading it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.core.state import PagedState
from crossfeed.models.batch import StateKey
from crossfeed.models.parallel import AllToAll


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], rows: range | None) -> Tensor:
        """The tensor as stored, or just `rows` of its first dimension."""


@dataclass
class Declarations:
    """What the layers built so far have said about themselves."""

    weight_bytes: int = 0
    states: dict[str, PagedState] = field(default_factory=dict)
    expert_services: list[Callable[[tuple[int, ...]], None]] = field(default_factory=list)


@dataclass(frozen=True)
class Builder:
    """A position among a checkpoint's names: `build / "model" / "norm"`."""

    source: TensorSource
    dtype: torch.dtype
    device: torch.device
    all_to_all: AllToAll
    declared: Declarations
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Builder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source

    def tensor(self, name: str, *shape: int, rows: range | None = None) -> Tensor:
        stored = self.source.read(self.prefix + name, shape, rows)
        # Always a copy, so that no weight keeps its file mapped.
        tensor = stored.to(self.device, self.dtype, copy=True)
        self.declared.weight_bytes += tensor.nbytes
        return tensor

    def paged_state(self, name: str, heads: int | None, width: int) -> StateKey:
        """Adds a layer to the named state."""
        state = PagedState(name, 0, heads, width, str(self.dtype).removeprefix("torch."))
        state = self.declared.states.get(name, state)
        self.declared.states[name] = replace(state, layers=state.layers + 1)
        return StateKey(name, state.layers)

    def local_experts(self, experts: int) -> range:
        """This rank's share. Ranks hold equal, contiguous ranges."""
        rank, ranks = self.all_to_all.rank, self.all_to_all.ranks
        if experts % ranks:
            fits = ", ".join(str(count) for count in range(1, experts + 1) if experts % count == 0)
            raise SetupError(
                f"{experts} experts do not divide among {ranks} ranks; a group can have {fits} ranks"
            )
        return range(experts // ranks * rank, experts // ranks * (rank + 1))
