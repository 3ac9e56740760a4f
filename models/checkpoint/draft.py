"""The checkpoint of an EAGLE-3 or DFlash draft model."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.core.scheduler.speculation import Method
from crossfeed.models.builder import Builder
from crossfeed.models.checkpoint.files import CONFIG, Manifest, ShardHeader, ShardReader, TensorIndex
from crossfeed.models.config import ModelConfig
from crossfeed.models.drafters.dflash import DFlash, DFlashConfig
from crossfeed.models.drafters.eagle3 import Eagle3, Eagle3Config
from crossfeed.models.model import DraftNetwork
from crossfeed.models.parallel.parallel_state import UNSHARDED

_UNUSED = ("t2d",)  # the inverse of d2t


@contextmanager
def draft_model_errors() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise type(error)(f"speculation.model: {error}") from None


def draft_model_method(folder: Path) -> Method:
    """Tells a draft model's kind from its config. Only a block drafter has a block size."""
    with draft_model_errors():
        return "dflash" if read_json(folder / CONFIG).keys() & {"block_size", "dflash_config"} else "eagle3"


class DraftCheckpoint:
    def __init__(self, folder: Path, target: ModelConfig, method: Method) -> None:
        """Reads only the config."""
        self._folder, self._first_layer = folder, target.num_hidden_layers
        kind = DFlashConfig if method == "dflash" else Eagle3Config
        with draft_model_errors():
            self.config: DFlashConfig | Eagle3Config = kind.for_target(read_json(folder / CONFIG), target)
        self.aux_hidden_layers = tuple(self.config.aux_hidden_layers or ())
        self._index: TensorIndex | None = None

    def with_headers(self, headers: dict[Path, ShardHeader]) -> "DraftCheckpoint":
        """A copy whose `build` checks these headers, and needs no shard."""
        draft = copy(self)
        with draft_model_errors():
            draft._index = TensorIndex(headers, self.config.renames)
        return draft

    def build(self, target: Builder) -> DraftNetwork:
        """Loads the weights if `target` does. A dry build checks the headers, if it has them."""
        with draft_model_errors():
            is_dry = isinstance(target.source, Manifest) or target.source.shapes is None
            source = Manifest(self._index) if is_dry else ShardReader(self._folder, self.config.renames)
            quantization = self.config.quantization_config
            build = replace(
                target, source=source, quantization=quantization, parallel=UNSHARDED, layer=self._first_layer
            )
            config = self.config
            network = DFlash(build, config) if isinstance(config, DFlashConfig) else Eagle3(build, config)
            if isinstance(source, Manifest) and source.shapes is not None:
                source.check(_UNUSED, quantization)
        return network
