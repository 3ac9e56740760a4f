"""A checkpoint folder, and the model that it holds."""

from collections.abc import Container
from functools import cached_property
from pathlib import Path

import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.builder import Builder, Declarations, TensorSource
from crossfeed.models.checkpoint.files import CONFIG, GENERATION_CONFIG, read_json
from crossfeed.models.checkpoint.manifest import Manifest
from crossfeed.models.checkpoint.shards import Shards
from crossfeed.models.families import recognise
from crossfeed.models.model import Model
from crossfeed.models.parallel import AllToAll, Unconnected

_META = torch.device("meta")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        """Reads only the config, so the weights need not be there yet."""
        self.folder = folder
        self._keys = read_json(folder / CONFIG)
        self.family, self.config = recognise(self._keys)

    @property
    def natural_dtype(self) -> str:
        """float16 overflows in these models' activations, so it is served as bfloat16."""
        return "float32" if self.config.dtype in ("float32", None) else "bfloat16"

    @cached_property
    def eos_token_ids(self) -> list[int]:
        generation = self.folder / GENERATION_CONFIG
        stated = (read_json(generation) if generation.exists() else {}).get("eos_token_id")
        stated = self._keys.get("eos_token_id") if stated is None else stated
        ids = [] if stated is None else stated if isinstance(stated, list) else [stated]
        if not all(isinstance(token, int) and 0 <= token < self.config.vocab_size for token in ids):
            raise SetupError(f"the checkpoint's eos_token_id {stated!r} is not in its vocabulary")
        return ids

    def outline(self, dtype: str, ranks: int) -> Model:
        """One rank's model without its weights. It has their size, and the declared state."""
        return self._build(Manifest(available=()), dtype, _META, Unconnected(0, ranks))

    def verify(self) -> None:
        """Checks the shards' headers against the config. No weight is read."""
        shards = Shards(self.folder)
        self._manifest(shards.tensors).check(shards)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the config calls for."""
        return self._manifest(available=()).shapes

    def load(
        self, dtype: str, device: torch.device, all_to_all: AllToAll, declared: Declarations | None = None
    ) -> Model:
        """Reads one rank's weights from a verified checkpoint. Another thread may watch `declared` grow."""
        return self._build(Shards(self.folder), dtype, device, all_to_all, declared)

    def _manifest(self, available: Container[str]) -> Manifest:
        manifest = Manifest(available)
        self._build(manifest, "float32", _META, Unconnected(0, 1))
        return manifest

    def _build(
        self,
        source: TensorSource,
        dtype: str,
        device: torch.device,
        all_to_all: AllToAll,
        declared: Declarations | None = None,
    ) -> Model:
        declared = declared or Declarations()
        network = self.family.build(
            Builder(source, getattr(torch, dtype), device, all_to_all, declared), self.config
        )
        return Model(
            network,
            self.config.vocab_size,
            tuple(declared.states.values()),
            declared.weight_bytes,
            tuple(declared.expert_services),
        )
