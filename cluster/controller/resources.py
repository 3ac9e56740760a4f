"""Which device the ranks run on, and what each asks of Ray."""

import logging
import math
from collections.abc import Mapping

from crossfeed.core.errors import SetupError
from crossfeed.models.platform import CPU, CUDA, Platform, built_for_gpu

log = logging.getLogger(__name__)


def choose_platform(device: str, available: Mapping[str, float]) -> Platform:
    has_gpu = available.get("GPU", 0) >= 1
    if device == "cuda" and not has_gpu:
        raise SetupError("device is cuda, but Ray has no free GPU")
    if device == "auto" and has_gpu and not built_for_gpu():
        log.warning("Ray has a GPU, but this torch is built for the CPU only, so the ranks will use the CPU")
        return CPU
    return CUDA if has_gpu and device != "cpu" else CPU


def rank_resources(platform: Platform, ranks: int, available: Mapping[str, float]) -> dict[str, float]:
    """One device for each rank, or an equal share of one if there are too few."""
    kind = "GPU" if platform is CUDA else "CPU"
    devices = int(available.get(kind, 0))
    if not devices:
        raise SetupError(f"Ray has no free {kind}")
    sharing = math.ceil(ranks / devices)
    if sharing > 1 and platform is CUDA:
        log.warning(
            "%d ranks share %d GPU(s): answers are unaffected, but the ranks take turns", ranks, devices
        )
    return {kind: math.floor(1000 / sharing) / 1000}
