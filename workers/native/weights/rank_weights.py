"""One rank's checkpoint and weights, for the life of its process."""

import functools
import hashlib
import pickle
import sys
import tempfile
import threading
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from llguidance import LLTokenizer

import crossfeed.models
from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.layout import Layout, RankCoords
from crossfeed.core.model_options import ExpertOptions, Fp8Options
from crossfeed.core.protocol.grammar import load_tokenizer
from crossfeed.core.scheduler.speculation import SpeculativeConfig
from crossfeed.models.builder import Declarations
from crossfeed.models.checkpoint import Checkpoint, Location, fetch_weights
from crossfeed.models.checkpoint.files import read_headers
from crossfeed.models.checkpoint.hub import read_small_files
from crossfeed.models.kernels.cpu.library import can_use_amx, load_library
from crossfeed.models.kernels.moe_backend import choose_moe_backend
from crossfeed.models.model import LoadedModel
from crossfeed.models.platform import Platform
from crossfeed.workers.native.weights.digest import buffer_digest
from crossfeed.workers.native.weights.flat_model import Communicators, FlatModel, Load, load_flat
from crossfeed.workers.native.weights.peer_transfer import Lender, pull_model


class WeightOptions(NamedTuple):
    """The settings that decide how a checkpoint's weights lie in a rank's memory."""

    dtype: str
    fp8: Fp8Options
    speculation: SpeculativeConfig
    experts: ExpertOptions
    layout: Layout
    coords: RankCoords
    deterministic: bool


class RankWeights:
    def __init__(self, options: WeightOptions, platform: Platform) -> None:
        self._options, self._platform = options, platform
        self._source = _source_digest()  # now, since an upgrade may replace the files
        self._declared = Declarations()
        self._flat: FlatModel | str = "the rank has no weights yet"
        self._small_files: list[dict[str, bytes]] = []  # the model's and the draft model's, for a peer
        self._lender: Lender | None = None
        self._offer = b""
        self._lock = threading.Lock()  # keeps an offer's digests from spanning an update
        self.all_experts_are_w8a8 = False  # as stored. Checked only with EP, for `fp8_dispatch: auto`
        self.tokenizer: LLTokenizer | str = ""  # a driver's, or why it has none

    @property
    def loaded_bytes(self) -> int:
        return self._declared.weight_bytes

    @property
    def are_in_memory(self) -> bool:
        """Whether `build_model` needs no storage."""
        return isinstance(self._flat, FlatModel)

    def open(self, location: Location, draft: Location | None) -> None:
        """Opens the checkpoint in storage. No weight is read yet."""
        self._open([fetch_weights(each) for each in (location, draft) if each])
        if self._options.layout.ep_size > 1 and self.checkpoint.has_w8a8_experts:
            outline = self.checkpoint.outline_replica(
                self._options.dtype, read_headers(self.checkpoint.folder)
            )
            self.all_experts_are_w8a8 = outline.all_experts_are_w8a8

    def build_model(self, communicators: Communicators) -> LoadedModel:
        """Builds the model on the weights in memory, or else reads those of the open checkpoint."""
        if isinstance(self._flat, FlatModel):
            model = self._flat.build(communicators)
            self._declared = Declarations(model.weight_bytes)
            return model
        self._declared = Declarations()
        model, self._flat = load_flat(self._loader(communicators), self._declared, communicators)
        return model

    def overwrite(self, communicators: Communicators) -> None:
        """Reads the open checkpoint into the tensors of the model that was built before."""
        with self._lock:
            flat, self._declared, self._offer = self._require_flat(), Declarations(), b""
            flat.overwrite(self._loader(communicators), self._declared, communicators)
            self._platform.attach_thread()  # waits for the copies

    def digests(self) -> list[bytes]:
        """Of the weights that the next `build_model` would reuse."""
        return [*map(buffer_digest, self._flat.weights.values())] if isinstance(self._flat, FlatModel) else []

    def offer(self) -> bytes:
        """Describes the weights to a peer's `pull`. Safe on any thread."""
        with self._lock:
            if not self._offer:
                self._platform.attach_thread()
                self._lender = self._lender or Lender(self._require_flat(), self._platform)
                with self._platform.side_stream():
                    lent = self._lender.offer()
                offer = self._format(), self._small_files, pickle.dumps((self.all_experts_are_w8a8, lent))
                self._offer = zlib.compress(pickle.dumps(offer), 1)
            return self._offer

    def pull(self, offer: bytes, seconds: float) -> None:
        """Takes the config, the tokenizer and the weights from a peer. After a SetupError, the rank has no weights."""
        # The model stays pickled until the formats are known to match, since only then do its classes.
        their_format, small_files, model = pickle.loads(zlib.decompress(offer))
        declared = self._declared = Declarations()

        def count(byte_count: int) -> None:
            declared.weight_bytes += byte_count

        try:
            with tempfile.TemporaryDirectory(prefix="crossfeed-") as root:
                self._open([_write(files, Path(root, str(n))) for n, files in enumerate(small_files)])
            for name, own in self._format().items():
                if their_format.get(name) != own:
                    raise SetupError(f"the lender's {name} is {their_format.get(name)}, not {own}")
            self.all_experts_are_w8a8, lent = pickle.loads(model)
            self._flat = pull_model(lent, self._platform, seconds, count)
        except OSError as error:
            raise SetupError(str(error)) from None

    def _format(self) -> dict[str, str]:
        """What must be equal for one rank to run another's weights."""
        platform, options = self._platform, self._options
        experts = options.experts.for_weights
        return {
            "source code": self._source,
            "Python": sys.implementation.cache_tag,
            "torch": str(torch.__version__),
            "device": platform.architecture() if platform.asynchronous else _describe_cpu(),
            "MoE backend": self.moe_backend.name,
        } | {name: str(value) for name, value in options._replace(experts=experts)._asdict().items()}

    def _require_flat(self) -> FlatModel:
        if isinstance(self._flat, str):
            raise SetupError(self._flat)
        return self._flat

    def _open(self, folders: list[Path]) -> None:
        options, draft = self._options, folders[1] if len(folders) > 1 else None
        self.checkpoint = checkpoint = Checkpoint(
            folders[0], options.fp8, options.speculation, draft, options.deterministic
        )
        self.moe_backend = choose_moe_backend(
            options.fp8.moe_backend,
            self._platform.device,
            options.dtype,
            checkpoint.has_w8a8_experts,
            options.deterministic,
        )
        checkpoint.fp8 = options.fp8._replace(moe_backend=self.moe_backend.name)
        self._small_files = [read_small_files(folder) for folder in folders]
        if options.coords.is_driver and not self.tokenizer:  # an update in place keeps the tokenizer's files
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


def _describe_cpu() -> str:
    """What decides how this host packs a matrix."""
    amx = " with AMX" * can_use_amx()
    return torch.backends.cpu.get_cpu_capability() + amx + ", without C kernels" * (not load_library())


def _write(files: dict[str, bytes], folder: Path) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@functools.cache
def _source_digest() -> str:
    """Of the code that a pickled model refers to."""
    folders = Path(crossfeed.models.__file__).parent, Path(__file__).parent
    files = (path for folder in folders for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
