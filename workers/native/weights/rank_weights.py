"""One rank's checkpoint and weights, for the life of its process."""

from pathlib import Path
from typing import NamedTuple

from llguidance import LLTokenizer

from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.model_options import ExpertOptions, Fp8Options
from crossfeed.core.protocol.grammar import load_tokenizer
from crossfeed.core.scheduler.speculation import SpeculativeConfig
from crossfeed.models.builder import Declarations
from crossfeed.models.checkpoint import Checkpoint, Location, fetch_weights
from crossfeed.models.kernels.moe_backend import choose_moe_backend
from crossfeed.models.model import LoadedModel
from crossfeed.models.platform import Platform
from crossfeed.workers.native.weights.flat_model import Communicators, FlatModel, Load, load_flat


class WeightOptions(NamedTuple):
    """The settings that decide how a checkpoint's weights lie in a rank's memory."""

    dtype: str
    fp8: Fp8Options
    speculation: SpeculativeConfig
    experts: ExpertOptions


class RankWeights:
    def __init__(self, options: WeightOptions, platform: Platform) -> None:
        self._options, self._platform = options, platform
        self._declared = Declarations()
        self._flat: FlatModel | str = "the rank has no weights yet"
        self.tokenizer: LLTokenizer | str = ""  # a driver's, or why it has none

    @property
    def loaded_bytes(self) -> int:
        return self._declared.weight_bytes

    def open(self, location: Location, draft: Location | None, is_driver: bool) -> None:
        """Opens the checkpoint in storage. No weight is read yet."""
        self._open(fetch_weights(location), draft and fetch_weights(draft), is_driver)

    def build_model(self, communicators: Communicators) -> LoadedModel:
        """Reads the weights of the open checkpoint."""
        self._declared = Declarations()
        model, self._flat = load_flat(self._loader(communicators), self._declared, communicators)
        return model

    def overwrite(self, communicators: Communicators) -> None:
        """Reads the open checkpoint into the tensors of the model that was built before."""
        flat, self._declared = self._require_flat(), Declarations()
        flat.overwrite(self._loader(communicators), self._declared, communicators)
        self._platform.attach_thread()  # waits for the copies

    def _require_flat(self) -> FlatModel:
        if isinstance(self._flat, str):
            raise SetupError(self._flat)
        return self._flat

    def _open(self, folder: Path, draft: Path | None, is_driver: bool) -> None:
        options = self._options
        self.checkpoint = checkpoint = Checkpoint(folder, options.fp8, options.speculation, draft)
        self.moe_backend = choose_moe_backend(
            options.fp8.moe_backend, self._platform.device, options.dtype, checkpoint.has_w8a8_experts
        )
        checkpoint.fp8 = options.fp8._replace(moe_backend=self.moe_backend.name)
        if is_driver and not self.tokenizer:  # an update in place keeps the tokenizer's files
            self.tokenizer = _load_tokenizer(checkpoint)

    def _loader(self, communicators: Communicators) -> Load:
        options, (all_to_all, parallel) = self._options, communicators
        return lambda declared: self.checkpoint.load(
            options.dtype, self._platform.device, all_to_all, declared, parallel, options.experts
        )


def _load_tokenizer(checkpoint: Checkpoint) -> LLTokenizer | str:
    """Returns llguidance's tokenizer, or why there is none. The model then serves everything but grammars."""
    try:
        return load_tokenizer(checkpoint.folder, checkpoint.config.vocab_size, checkpoint.eos_token_ids)
    except RequestError as error:
        return str(error)
