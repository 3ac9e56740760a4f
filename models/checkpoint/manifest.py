"""What a model asks of a checkpoint, and whether the checkpoint holds exactly that."""

import re
from collections.abc import Collection, Container

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint.shards import Shards

_FLOAT_TYPES = ("F32", "BF16", "F16", "F64")
# Older checkpoints saved a table that follows from the config.
_DERIVED = re.compile(r".*\.rotary_emb\.inv_freq")


class Manifest:
    """A tensor source that reads nothing, and notes what it was asked for."""

    def __init__(self, available: Container[str]) -> None:
        self._available = available
        self.shapes: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._available

    def read(self, name: str, shape: tuple[int, ...], rows: range | None) -> Tensor:
        self.shapes[name] = shape
        return torch.empty(shape if rows is None else (len(rows), *shape[1:]), device="meta")

    def check(self, shards: Shards) -> None:
        stored = shards.tensors
        if missing := [name for name in self.shapes if name not in stored]:
            raise SetupError(f"the checkpoint is missing {_some(missing)}")
        if extra := [name for name in stored if name not in self.shapes and not _DERIVED.fullmatch(name)]:
            raise SetupError(
                f"the checkpoint has unexpected {_some(extra)}, which config.json does not call for"
            )
        for name, shape in self.shapes.items():
            if stored[name].shape != shape:
                found = list(stored[name].shape)
                raise SetupError(f"tensor {name} has shape {found}, but config.json implies {list(shape)}")
            if stored[name].dtype not in _FLOAT_TYPES:
                raise SetupError(f"tensor {name} is stored as {stored[name].dtype}, which is not supported")


def _some(names: Collection[str]) -> str:
    shown = sorted(names)[:3]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"tensor{'s' if len(names) > 1 else ''} {', '.join(shown)}{more}"
