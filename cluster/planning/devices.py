"""Chooses the ranks' device type, and how much of a device each rank requests."""

import logging
import math

from crossfeed.cluster.deployment import Deployment
from crossfeed.core.errors import SetupError

log = logging.getLogger(__name__)

_CPUS_PER_RANK = 0.01  # CPU ranks divide their host's cores by themselves, so Ray should not limit them


def choose_devices(deployment: Deployment, gpus: int, can_grow: bool) -> tuple[str, float]:
    """Returns cpu or cuda, and the devices per rank. A joined Ray `can_grow`: its autoscaler may add nodes."""
    kind = (
        deployment.device if deployment.device != "auto" else "cuda" if gpus and _torch_has_gpus() else "cpu"
    )
    asked = deployment.placement.devices_per_rank
    if kind == "cpu":
        return kind, asked or _CPUS_PER_RANK
    if not gpus and not can_grow:
        raise SetupError("device is cuda, but Ray has no GPU")
    if asked and asked > 1:
        raise SetupError(f"placement.devices_per_rank is {asked}, but a rank uses one GPU at most")
    ranks = sum(section.groups * section.ranks for section in (deployment.prefill, deployment.decode))
    if asked or can_grow or ranks <= gpus:
        return kind, asked or 1
    log.warning(
        "%d ranks share %d GPU(s): outputs are unaffected, but the ranks are time-sliced", ranks, gpus
    )
    return kind, math.floor(1000 / math.ceil(ranks / gpus)) / 1000


def _torch_has_gpus() -> bool:
    from crossfeed.models.platform import built_for_gpu  # imports torch

    if not built_for_gpu():
        log.warning("Ray has a GPU, but this torch is built for the CPU only, so the ranks will use the CPU")
    return built_for_gpu()
