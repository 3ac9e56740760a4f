"""The files of a checkpoint folder: their names, and how the safetensors shards are read and checked."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.models.quantization.config import QuantizationConfig
from crossfeed.models.quantization.storage import Kind

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SHARD_INDEX = "model.safetensors.index.json"
HEADER_LENGTH_BYTES = 8  # a shard begins with the length of its header


def indexed_shards(folder: Path) -> list[str] | None:
    """The names of the shards that the index lists, or None without an index."""
    if not (folder / SHARD_INDEX).exists():
        return None
    shard_of_tensor = read_json(folder / SHARD_INDEX).get("weight_map")
    if not isinstance(shard_of_tensor, dict) or not all(
        isinstance(name, str) for name in shard_of_tensor.values()
    ):
        raise SetupError(f"{folder / SHARD_INDEX} has no weight_map from tensors to file names")
    return sorted(set(shard_of_tensor.values()))


# A mapped file's pages count against the process until it is closed.
_BYTES_PER_MAPPING = 256 * 2**20


class StoredTensor(NamedTuple):
    shard: Path
    name: str  # in the shard
    dtype: str  # as safetensors names it


ShardHeader = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's dtype and shape, by its name
TensorRead = tuple[str, range | None]  # a name, and the rows of it that are read
Renames = Sequence[tuple[str, str]]  # regular expressions and their replacements


class TensorIndex:
    """Lists the shards' tensors by their published names. `renames` maps other layouts' names to those."""

    def __init__(self, headers: Mapping[Path, ShardHeader], renames: Renames = ()) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        patterns = [(re.compile(pattern), replacement) for pattern, replacement in renames]
        for shard, header in headers.items():
            for stored_name, (dtype, shape) in header.items():
                name = stored_name
                for pattern, replacement in patterns:
                    name = pattern.sub(replacement, name)
                if name in self.tensors:
                    raise SetupError(f"tensor {name} is in both {self.tensors[name].shard} and {shard}")
                self.tensors[name], self.shapes[name] = StoredTensor(shard, stored_name, dtype), shape


class ShardReader(TensorIndex):
    """Reads tensors by their published names."""

    def __init__(self, folder: Path, renames: Renames = ()) -> None:
        super().__init__(headers := read_headers(folder), renames)
        self.file_bytes = sum(shard.stat().st_size for shard in headers)
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def read(self, name: str, shape: tuple[int, ...], kind: Kind, rows: range | None) -> Tensor:
        """Returns a view of the mapped file. Only the rows that are asked for are read from disk."""
        if self._mapped_bytes > _BYTES_PER_MAPPING:
            self._open, self._mapped_bytes = {}, 0
        stored = self.tensors[name]
        if stored.shard not in self._open:
            self._open[stored.shard] = _open_shard(stored.shard)
        whole: Tensor = self._open[stored.shard].get_tensor(stored.name)
        tensor = whole if rows is None else whole[rows.start : rows.stop]
        self._mapped_bytes += tensor.nbytes
        return tensor


def read_headers(folder: Path) -> dict[Path, ShardHeader]:
    return {shard: _read_header(shard) for shard in _find_shards(folder)}


def _read_header(shard: Path) -> ShardHeader:
    file = _open_shard(shard)
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
    return {name: (tensor.get_dtype(), tuple(tensor.get_shape())) for name, tensor in slices.items()}


def _find_shards(folder: Path) -> list[Path]:
    names = indexed_shards(folder)
    if names is None:
        # Other files, such as consolidated.safetensors or an adapter, may lie beside the standard ones.
        for pattern in ("model.safetensors", "model-*-of-*.safetensors", "[!.]*.safetensors"):
            if shards := sorted(folder.glob(pattern)):
                return shards
        raise SetupError(f"{folder} has no .safetensors file; other weight formats are not read")
    if missing := [name for name in names if not (folder / name).exists()]:
        raise SetupError(f"shard {missing[0]} is missing from {folder}, but {SHARD_INDEX} lists it")
    return [folder / name for name in names]


def _open_shard(shard: Path) -> Any:
    try:
        return safe_open(shard, framework="pt")
    except SafetensorError as error:
        raise SetupError(
            f"shard {shard} is cut off or damaged at {shard.stat().st_size:,} bytes: {error}"
        ) from None
    except OSError as error:
        raise SetupError(f"cannot read shard {shard}: {error}") from None


_DERIVED = ".rotary_emb.inv_freq"  # older checkpoints saved this table, which follows from the config
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class Manifest:
    """A tensor source that returns meta tensors, and records each request."""

    def __init__(self, shards: TensorIndex | None) -> None:
        self.shapes = shards.shapes if shards else None
        self._stored = shards.tensors if shards else {}
        self.asked: dict[str, tuple[tuple[int, ...], Kind]] = {}
        self.reads: list[TensorRead] = []

    def read(self, name: str, shape: tuple[int, ...], kind: Kind, rows: range | None) -> Tensor:
        self.asked[name] = (shape, kind)
        self.reads.append((name, rows))
        shape = shape if rows is None else (len(rows), *shape[1:])
        return torch.empty(shape, dtype=kind.value[0], device="meta")

    def check(self, skipped_prefixes: Sequence[str], quantization: QuantizationConfig | None = None) -> None:
        assert self.shapes is not None
        if missing := [name for name in self.asked if name not in self._stored]:
            raise SetupError(f"the checkpoint is missing {_some(missing)}")
        for name, (shape, kind) in self.asked.items():
            stored = self._stored[name]
            if DTYPES.get(stored.dtype) not in kind.value:
                raise SetupError(
                    f"tensor {stored.name} is stored as {stored.dtype}, which config.json does not call for; "
                    "for another quantization, use --engine vllm"
                )
            if self.shapes[name] != shape:
                found = list(self.shapes[name])
                raise SetupError(
                    f"tensor {stored.name} has shape {found}, but config.json implies {list(shape)}"
                )
        skipped = tuple(skipped_prefixes)
        if extra := [
            stored.name
            for name, stored in self._stored.items()
            if not (name in self.asked or f"{name}.".startswith(skipped) or name.endswith(_DERIVED))
            and not (quantization and quantization.is_unused(name, self.asked))
        ]:
            advice = "; for another quantization, use --engine vllm" if quantization else ""
            raise SetupError(
                f"the checkpoint has unexpected {_some(extra)}, which config.json does not call for{advice}"
            )


def _some(names: Collection[str]) -> str:
    shown = sorted(names)[:3]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"tensor{'s' if len(names) > 1 else ''} {', '.join(shown)}{more}"
