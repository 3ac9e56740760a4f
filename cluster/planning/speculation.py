"""Resolves the `speculation` section against the checkpoints."""

import logging
from pathlib import Path

from crossfeed.cluster.deployment.speculation import SpeculationSection
from crossfeed.core.scheduler.speculation import Method, SpeculativeConfig
from crossfeed.models.checkpoint import Checkpoint, Location
from crossfeed.models.checkpoint.hub import fetch_tensor_names

log = logging.getLogger(__name__)

_MARKERS = {"mtp": ".enorm.weight"}  # how the name of a tensor ends that only this drafter has


def resolve_speculation(
    section: SpeculationSection, location: Location, folder: Path, draft_folder: Path | None
) -> SpeculativeConfig:
    """Settles `method: auto`. The folders need only the small files."""
    if section.method != "auto":
        return section.resolve()
    method = "eagle3" if draft_folder else _shipped_drafter(Checkpoint(folder), location)
    if method == "none":
        log.warning(
            "speculation.method: auto found no drafter in %s, so speculation is off. ngram needs none",
            location.model,
        )
    else:
        log.info("speculation.method: auto is %s", method)
    return section.resolve(method)


def _shipped_drafter(checkpoint: Checkpoint, location: Location) -> Method:
    """Asks the tensor names too, since a config often announces a layer that was left out."""
    method = checkpoint.config.own_drafter
    if method == "none" or checkpoint.family.build_mtp is None:
        return "none"
    names = fetch_tensor_names(location, checkpoint.folder)
    return method if names is None or any(name.endswith(_MARKERS[method]) for name in names) else "none"
