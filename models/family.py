"""How a family describes itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

from crossfeed.models.builder import Builder
from crossfeed.models.config import ModelConfig
from crossfeed.models.model import DraftNetwork, Network


class Family(NamedTuple):
    model_types: tuple[str, ...]
    architectures: tuple[str, ...]
    config: type[ModelConfig]
    build: Callable[[Builder, Any], Network]
    # Regular expressions and their replacements, applied in turn, from other tensor names to the published ones.
    renames: tuple[tuple[str, str], ...] = ()
    splits_context: bool = False  # every layer with state heeds a batch's `stride`, and calls its `exchange`
    # Builds its multi-token prediction layer, after `build`.
    predictor: Callable[[Builder, Any], DraftNetwork] | None = None
