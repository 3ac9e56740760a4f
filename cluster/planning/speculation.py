"""Resolves the `speculation` section against the checkpoints."""

import logging
from pathlib import Path

from crossfeed.cluster.deployment.speculation import SpeculationSection
from crossfeed.core.scheduler.speculation import Method, SpeculativeConfig
from crossfeed.models.checkpoint import Checkpoint, Location
from crossfeed.models.checkpoint.draft import DraftCheckpoint, draft_model_method
from crossfeed.models.checkpoint.hub import fetch_tensor_names

log = logging.getLogger(__name__)

_MARKERS = {"mtp": ".enorm.weight", "dspark": ".main_norm.weight"}  # a tensor that only this drafter has


def resolve_speculation(
    section: SpeculationSection, location: Location, folder: Path, draft_folder: Path | None
) -> SpeculativeConfig:
    """Settles `method: auto` and the default of `tokens`. The folders need only the small files."""
    if section.method != "auto" and section.tokens:
        return section.resolve()
    checkpoint = Checkpoint(folder)
    method = _find_method(checkpoint, location, draft_folder) if section.method == "auto" else section.method
    config = (
        DraftCheckpoint(draft_folder, checkpoint.config, method).config if draft_folder else checkpoint.config
    )
    return section.resolve(method, config.trained_drafts)


def _find_method(checkpoint: Checkpoint, location: Location, draft_folder: Path | None) -> Method:
    method = draft_model_method(draft_folder) if draft_folder else _shipped_drafter(checkpoint, location)
    if method == "none":
        log.warning(
            "speculation.method: auto found no drafter in %s, so speculation is off. ngram works with any model",
            location.model,
        )
    else:
        log.info("speculation.method: auto is %s", method)
    return method


def _shipped_drafter(checkpoint: Checkpoint, location: Location) -> Method:
    """Asks the tensor names too, since a config often announces a layer that was left out."""
    method = checkpoint.config.own_drafter
    if checkpoint.family.drafter_builder(method) is None:
        return "none"
    names = fetch_tensor_names(location, checkpoint.folder)
    return method if names is None or any(name.endswith(_MARKERS[method]) for name in names) else "none"
