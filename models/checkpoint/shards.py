"""Reads tensors from a folder's safetensors files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint.files import SHARD_INDEX, indexed_shards
from crossfeed.models.quantization.storage import Kind

# A mapped file's pages count against the process until it is closed.
_BYTES_PER_MAPPING = 256 * 2**20


class Stored(NamedTuple):
    shard: Path
    name: str  # in the shard
    dtype: str  # as safetensors names it


class Shards:
    """Tensors are known by their published names: `renames` turns the names of other layouts into those."""

    def __init__(self, folder: Path, renames: Sequence[tuple[str, str]] = ()) -> None:
        self.tensors: dict[str, Stored] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._renames = [(re.compile(pattern), replacement) for pattern, replacement in renames]
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0
        for shard in _find_shards(folder):
            self._list_tensors(shard)

    def read(self, name: str, shape: tuple[int, ...], kind: Kind, rows: range | None) -> Tensor:
        """A view of the file. Only the rows that are asked for are read from disk."""
        if self._mapped_bytes > _BYTES_PER_MAPPING:
            self._open, self._mapped_bytes = {}, 0
        stored = self.tensors[name]
        if stored.shard not in self._open:
            self._open[stored.shard] = _open_shard(stored.shard)
        whole: Tensor = self._open[stored.shard].get_tensor(stored.name)
        tensor = whole if rows is None else whole[rows.start : rows.stop]
        self._mapped_bytes += tensor.nbytes
        return tensor

    def _list_tensors(self, shard: Path) -> None:
        file = _open_shard(shard)
        for stored_name in file.keys():  # noqa: SIM118 (not a mapping)
            name = stored_name
            for pattern, replacement in self._renames:
                name = pattern.sub(replacement, name)
            if name in self.tensors:
                raise SetupError(f"tensor {name} is in both {self.tensors[name].shard} and {shard}")
            header = file.get_slice(stored_name)
            self.tensors[name] = Stored(shard, stored_name, header.get_dtype())
            self.shapes[name] = tuple(header.get_shape())


def _find_shards(folder: Path) -> list[Path]:
    names = indexed_shards(folder)
    if names is None:
        if shards := sorted(folder.glob("*.safetensors")):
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
