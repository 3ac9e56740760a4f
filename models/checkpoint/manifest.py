"""What a model asks of a checkpoint, and whether the checkpoint holds exactly that."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint.shards import Shards
from crossfeed.models.quantization.storage import Kind

_DERIVED = ".rotary_emb.inv_freq"  # older checkpoints saved this table, which follows from the config
_DTYPES = {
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
    """A tensor source that reads nothing, and notes what it was asked for."""

    def __init__(self, shards: Shards | None) -> None:
        self.shapes = shards.shapes if shards else None
        self._stored = shards.tensors if shards else {}
        self.asked: dict[str, tuple[tuple[int, ...], Kind]] = {}

    def read(self, name: str, shape: tuple[int, ...], kind: Kind, rows: range | None) -> Tensor:
        self.asked[name] = (shape, kind)
        shape = shape if rows is None else (len(rows), *shape[1:])
        return torch.empty(shape, dtype=kind.value[0], device="meta")

    def check(self, skipped_prefixes: Sequence[str]) -> None:
        assert self.shapes is not None
        if missing := [name for name in self.asked if name not in self._stored]:
            raise SetupError(f"the checkpoint is missing {_some(missing)}")
        for name, (shape, kind) in self.asked.items():
            stored = self._stored[name]
            if _DTYPES.get(stored.dtype) not in kind.value:
                raise SetupError(
                    f"tensor {stored.name} is stored as {stored.dtype}, which config.json does not call for"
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
            if not (name in self.asked or name.startswith(skipped) or name.endswith(_DERIVED))
        ]:
            raise SetupError(
                f"the checkpoint has unexpected {_some(extra)}, which config.json does not call for"
            )


def _some(names: Collection[str]) -> str:
    shown = sorted(names)[:3]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"tensor{'s' if len(names) > 1 else ''} {', '.join(shown)}{more}"
