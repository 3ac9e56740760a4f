"""An EAGLE-3 draft model's checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.models.builder import Builder
from crossfeed.models.checkpoint.files import CONFIG, Manifest, ShardReader
from crossfeed.models.config import ModelConfig
from crossfeed.models.eagle3 import RENAMES, UNUSED, Eagle3, Eagle3Config
from crossfeed.models.parallel.parallel_state import UNSHARDED


@contextmanager
def draft_model_errors() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"speculation.model: {error}") from None


class DraftCheckpoint:
    def __init__(self, folder: Path, target: ModelConfig) -> None:
        """Reads only the config."""
        self._folder, self._first_layer = folder, target.num_hidden_layers
        with draft_model_errors():
            self.config = Eagle3Config.for_target(read_json(folder / CONFIG), target)
        self.aux_hidden_layers = tuple(self.config.aux_hidden_layers or ())

    def build(self, target: Builder) -> Eagle3:
        """Loads the weights, checks their headers or only sizes them, as `target` did for the target model."""
        with draft_model_errors():
            shards = None if target.source.shapes is None else ShardReader(self._folder, RENAMES)
            source = shards if shards and not isinstance(target.source, Manifest) else Manifest(shards)
            quantization = self.config.quantization_config
            build = replace(
                target, source=source, quantization=quantization, parallel=UNSHARDED, layer=self._first_layer
            )
            network = Eagle3(build, self.config)
            if shards and isinstance(source, Manifest):
                source.check(UNUSED, quantization)
        return network
