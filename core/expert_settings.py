"""How a group's ranks share their experts."""

from typing import Literal, NamedTuple

Backend = Literal["auto", "torch", "deepep", "mori"]


class ExpertSettings(NamedTuple):
    all_to_all: Backend = "auto"
    fp8_dispatch: bool = False
    two_batch_overlap: bool = False
    redundant: int = 0  # extra copies of experts in each layer, over all ranks
    rebalance_every: int | None = None  # steps
