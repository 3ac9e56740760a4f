"""Reads tensors from a folder's safetensors files."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint.files import SHARD_INDEX, indexed_shards

# A mapped file's pages count against the process until it is closed.
_BYTES_PER_MAPPING = 256 * 2**20


class Stored(NamedTuple):
    shard: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


class Shards:
    def __init__(self, folder: Path) -> None:
        self.tensors: dict[str, Stored] = {}
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0
        for shard in _find_shards(folder):
            self._list_tensors(shard)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, shape: tuple[int, ...], rows: range | None) -> Tensor:
        """A view of the file. Only the rows that are asked for are read from disk."""
        if self._mapped_bytes > _BYTES_PER_MAPPING:
            self._open, self._mapped_bytes = {}, 0
        shard = self.tensors[name].shard
        if shard not in self._open:
            self._open[shard] = _open_shard(shard)
        whole: Tensor = self._open[shard].get_tensor(name)
        tensor = whole if rows is None else whole[rows.start : rows.stop]
        self._mapped_bytes += tensor.nbytes
        return tensor

    def _list_tensors(self, shard: Path) -> None:
        file = _open_shard(shard)
        for name in file.keys():  # noqa: SIM118 (not a mapping)
            if name in self.tensors:
                raise SetupError(f"tensor {name} is in both {self.tensors[name].shard} and {shard}")
            header = file.get_slice(name)
            self.tensors[name] = Stored(shard, tuple(header.get_shape()), header.get_dtype())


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
