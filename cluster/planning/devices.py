"""Which kind of device the ranks run on, and what each asks of Ray. Pure."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from crossfeed.cluster.deployment import Deployment
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout

log = logging.getLogger(__name__)

_CPU_SHARE = 0.01  # CPU ranks divide their host's cores by themselves, so Ray's count should not limit them


class RankResources(NamedTuple):
    layout: Layout
    resource: str  # CPU or GPU
    share: float  # for each rank

    @property
    def bundles(self) -> int:
        """One for each set of tensor-parallel ranks, since only a bundle is sure to lie on one node."""
        return self.layout.ranks // self.layout.tp_size

    @property
    def bundle_size(self) -> float:
        size = self.share * self.layout.tp_size
        return math.ceil(size) if size > 1 else size  # Ray takes no fraction above one


def order_by_node(nodes: Mapping[int, str]) -> list[int]:
    """Ray's neighbouring bundles need not share a node, but the all-to-all expects neighbouring ranks to."""
    sizes = Counter(nodes.values())
    return sorted(nodes, key=lambda bundle: (-sizes[nodes[bundle]], nodes[bundle], bundle))


def choose_devices(deployment: Deployment, gpus: int, can_grow: bool) -> tuple[str, float]:
    """The kind, and each rank's share. A Ray that was joined `can_grow`: nodes may yet be brought for a group."""
    kind = (
        deployment.device if deployment.device != "auto" else "cuda" if gpus and _torch_has_gpus() else "cpu"
    )
    asked = deployment.placement.devices_per_rank
    if kind == "cpu":
        return kind, asked or _CPU_SHARE
    if not gpus and not can_grow:
        raise SetupError("device is cuda, but Ray has no GPU")
    if asked and asked > 1:
        raise SetupError(f"placement.devices_per_rank is {asked}, but a rank uses one GPU at most")
    ranks = sum(section.groups * section.ranks for section in (deployment.prefill, deployment.decode))
    if asked or can_grow or ranks <= gpus:
        return kind, asked or 1
    log.warning("%d ranks share %d GPU(s): answers are unaffected, but the ranks take turns", ranks, gpus)
    return kind, math.floor(1000 / math.ceil(ranks / gpus)) / 1000


def _torch_has_gpus() -> bool:
    from crossfeed.models.platform import built_for_gpu  # imports torch

    if not built_for_gpu():
        log.warning("Ray has a GPU, but this torch is built for the CPU only, so the ranks will use the CPU")
    return built_for_gpu()
