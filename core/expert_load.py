"""What the ranks count of their routing, and how that adds up to a group's recent load."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.core.pulse import ExpertReport

_HALVED_BY = 500_000  # choices of an expert, in one layer


class LayerTally(NamedTuple):
    tokens: NDArray[np.float64]  # [experts]
    work: NDArray[np.float64]  # [ranks]: the same tokens, by where they went


ExpertTally = Mapping[int, LayerTally]  # by the layer's number: the tokens that one rank has routed


class RecentLoad:
    """Old tokens fade as new ones come, so an idle group keeps its last picture."""

    def __init__(self) -> None:
        self._layers: dict[int, LayerTally] = {}

    def add(self, tallies: Iterable[ExpertTally | None]) -> ExpertReport | None:
        """Takes what each rank has counted since it was last asked. None if no rank has experts."""
        for tally in tallies:
            for number, new in (tally or {}).items():
                old, kept = self._layers.get(number), fading(new.tokens)
                self._layers[number] = (
                    LayerTally(old.tokens * kept + new.tokens, old.work * kept + new.work) if old else new
                )
        if not self._layers:
            return None
        layers = [layer for _, layer in sorted(self._layers.items())]
        return ExpertReport(
            [layer.tokens.round().astype(int).tolist() for layer in layers],
            imbalance(np.stack([layer.work for layer in layers])),
        )


def fading(new_tokens: NDArray[np.float64]) -> float:
    """What is kept of a layer's earlier counts when these are added."""
    return float(_HALVED_BY / (_HALVED_BY + new_tokens.sum()))


def imbalance(work: NDArray[np.float64]) -> float:
    """work: [layers, ranks]. Every layer waits for its own busiest rank. 0 if there was no work."""
    mean = work.mean(1).sum()
    return float(work.max(1).sum() / mean) if mean else 0.0
