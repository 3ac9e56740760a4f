"""How a group's ranks lie on nodes and GPUs, as the all-to-all libraries assume. Pure."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from crossfeed.core.layout import Layout


class RankResources(NamedTuple):
    """A group's Ray resources, in equal bundles. Only a bundle is sure to lie on one node."""

    layout: Layout
    resource: str  # CPU or GPU
    devices_per_rank: float
    tp_groups: int = 1  # in a bundle

    @property
    def bundle_ranks(self) -> int:
        return self.tp_groups * self.layout.tp_size

    @property
    def bundles(self) -> int:
        return self.layout.ranks // self.bundle_ranks

    @property
    def bundle_size(self) -> float:
        size = self.devices_per_rank * self.bundle_ranks
        return math.ceil(size) if size > 1 else size  # Ray takes no fraction above one

    def fits(self, room: Collection[float]) -> bool:
        """Whether nodes with that many devices each can hold the bundles."""
        return sum(int(devices / self.bundle_size + 1e-6) for devices in room) >= self.bundles

    def in_largest_bundles(self, room: Collection[float]) -> "RankResources | None":
        """The bundles that fill the fewest of those nodes. None if none fit."""
        return next((need for need in self._bundlings() if need.fits(room)), None)

    def filling_nodes(self, node_sizes: Collection[float]) -> "RankResources":
        """The largest bundles for those nodes when empty, or for as many more as Ray's autoscaler would add."""
        grown = [max(node_sizes, default=0)] * self.layout.ranks
        return (
            self.in_largest_bundles(node_sizes)
            or self.in_largest_bundles(grown)
            or self._replace(tp_groups=1)
        )

    def _bundlings(self) -> list["RankResources"]:
        """Largest first. A bundle is an equal part of a PP stage, or whole stages. Ranks that share GPUs stay apart."""
        total, stage = self.layout.ranks // self.layout.tp_size, self.layout.ep_size // self.layout.tp_size
        return [
            self._replace(tp_groups=size)
            for size in range(total if self.devices_per_rank >= 1 else 1, 0, -1)
            if total % size == 0 and (stage % size == 0 or size % stage == 0)
        ]


def order_by_node(nodes: Mapping[int, str]) -> list[int]:
    """Orders bundles by node. Ray's order is arbitrary, but the all-to-all expects a node's ranks to be consecutive."""
    sizes = Counter(nodes.values())
    return sorted(nodes, key=lambda bundle: (-sizes[nodes[bundle]], nodes[bundle], bundle))


def number_ranks(layout: Layout, devices: Sequence[tuple[str, str]], has_experts: bool) -> list[int]:
    """Returns each rank's index in `devices`, which are (node, PCI bus id). Nodes keep their order.

    The libraries send to the same local rank of other nodes, so a node's GPUs go in bus order, which keeps that traffic
    on one rail. With experts, a PP stage's ranks are consecutive, as its all-to-all far outweighs the hop to the next.
    """
    nodes = [node for node, _ in devices]
    order = sorted(range(len(devices)), key=lambda index: (nodes.index(nodes[index]), devices[index][1]))
    if not has_experts:
        return order
    coords = map(layout.coords, range(layout.ranks))
    return [order[each.pp_rank * layout.ep_size + layout.ep_rank(each)] for each in coords]
