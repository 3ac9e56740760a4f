"""How a model family registers its config, its builder and the drafters that its checkpoints ship."""

from collections.abc import Callable
from typing import Any, NamedTuple

from crossfeed.core.scheduler.limits import AttentionType
from crossfeed.core.scheduler.speculation import Method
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
    supports_cp: bool = False  # every layer with state honours `Batch.stride`, and calls `Batch.exchange`
    attention_type: AttentionType = "other"
    # Builds the MTP layer, after `build`.
    build_mtp: Callable[[Builder, Any], DraftNetwork] | None = None
    build_dspark: Callable[[Builder, Any], DraftNetwork] | None = None  # and the DSpark drafter

    def drafter_builder(self, method: Method) -> Callable[[Builder, Any], DraftNetwork] | None:
        return {"mtp": self.build_mtp, "dspark": self.build_dspark}.get(method)
