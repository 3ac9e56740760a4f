"""Separates a model's objects from its tensors' memory, whatever its family has fused, packed or captured in closures.

The pickle has bytecode, so only a process that runs the same source on the same Python may load it.
"""

import ctypes
import importlib
import io
import marshal
import pickle
from collections.abc import Iterable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossfeed.models.builder import Declarations
from crossfeed.models.checkpoint.files import ShardReader
from crossfeed.models.checkpoint.read_ahead import ReadAhead
from crossfeed.models.checkpoint.upload import Uploader

_LOADING_ONLY = ShardReader, ReadAhead, Uploader, Declarations


class TensorView(NamedTuple):
    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...] = ()
    offset: int = 0


class Flattened(NamedTuple):
    structure: bytes
    buffers: list[Tensor]  # each is a whole storage as bytes, or a matrix in oneDNN's opaque layout
    views: list[TensorView]  # the tensors, in the order in which they were found


def flatten(value: object, named: Mapping[str, object], skipped: Iterable[object] = ()) -> Flattened:
    """The `named` objects are left for `unflatten` to supply, and the `skipped` ones become None."""
    file = io.BytesIO()
    names = {id(each): name for name, each in named.items() if each is not None}
    pickler = _ModelPickler(file, names | {id(each): "" for each in skipped})
    pickler.dump(value)
    return Flattened(file.getvalue(), pickler.buffers, pickler.views)


def unflatten(structure: bytes, buffers: Sequence[Tensor], named: Mapping[str, object]) -> Any:
    """Rebuilds the objects around `buffers`, which are not copied."""

    class ModelUnpickler(pickle.Unpickler):
        def persistent_load(self, reference: str | TensorView) -> object:
            if isinstance(reference, str):
                return named[reference] if reference else None
            if (buffer := buffers[reference.buffer]).is_mkldnn:
                return buffer
            tensor = buffer.new_empty(0, dtype=reference.dtype)
            return tensor.set_(buffer.untyped_storage(), reference.offset, reference.shape, reference.stride)

    return ModelUnpickler(io.BytesIO(structure)).load()


def as_bytes(buffer: Tensor) -> Tensor:
    """A buffer's memory."""
    if not buffer.is_mkldnn:
        return buffer
    memory = (ctypes.c_uint8 * torch.ops.mkldnn._nbytes(buffer)).from_address(address_of(buffer)[1])
    vars(memory)["owner"] = buffer  # the result keeps the array alive, and so the matrix
    return torch.frombuffer(memory, dtype=torch.uint8)


def address_of(tensor: Tensor) -> tuple[str, int]:
    """Equal for tensors in the same buffer."""
    start = torch.ops.mkldnn.data_ptr(tensor) if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()
    return tensor.device.type, start


class _ModelPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, names: Mapping[int, str]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.buffers: list[Tensor] = []
        self.views: list[TensorView] = []
        self._names = names
        self._indices: dict[tuple[str, int], int] = {}

    def persistent_id(self, value: object) -> str | TensorView | None:
        if isinstance(value, Tensor):
            self.views.append(self._view(value))
            return self.views[-1]
        # A closure may have captured its builder, which is of no use after loading.
        return "" if isinstance(value, _LOADING_ONLY) else self._names.get(id(value))

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CellType):  # filled afterwards, since a closure may refer to itself
            return _new_cell, (), (value.cell_contents,), None, None, _fill_cell
        if isinstance(value, FunctionType) and "<" in value.__qualname__:  # a lambda or a local function
            code = value.__globals__["__name__"], marshal.dumps(value.__code__)
            return _new_function, (*code, value.__closure__, value.__defaults__, value.__kwdefaults__)
        return NotImplemented

    def _view(self, tensor: Tensor) -> TensorView:
        index = self._indices.setdefault(address_of(tensor), len(self.buffers))
        if tensor.is_mkldnn:
            self.buffers += [tensor] * (index == len(self.buffers))
            return TensorView(index, tensor.dtype, tuple(tensor.shape))
        if index == len(self.buffers):
            self.buffers.append(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
        return TensorView(
            index, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        )


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, state: tuple[object]) -> None:
    (cell.cell_contents,) = state


def _new_function(
    module: str,
    code: bytes,
    closure: tuple[CellType, ...] | None,
    defaults: tuple[object, ...] | None,
    keyword_defaults: dict[str, object] | None,
) -> FunctionType:
    function = FunctionType(
        marshal.loads(code), vars(importlib.import_module(module)), None, defaults, closure
    )
    function.__kwdefaults__ = keyword_defaults
    return function
