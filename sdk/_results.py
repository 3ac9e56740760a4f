"""Turns protobuf messages into the dataclasses that have the same fields."""

import functools
import typing
from collections.abc import Callable
from dataclasses import is_dataclass
from operator import attrgetter
from types import UnionType
from typing import Any, Literal, TypeVar

_Result = TypeVar("_Result")
_Reader = Callable[[Any], Any]


def read(result: type[_Result], message: object) -> _Result:
    return result(*[reader(message) for reader in _readers(typing.cast(type, result))])


@functools.cache
def _readers(result: type) -> list[_Reader]:
    return [_reader(name, hint) for name, hint in typing.get_type_hints(result).items()]


def _reader(name: str, hint: Any) -> _Reader:
    """Reads the field `name` of a message, as the type that `hint` names."""
    field, origin = attrgetter(name), typing.get_origin(hint)
    inner = next(iter(typing.get_args(hint)), None)
    if origin is UnionType:  # `inner | None`
        present = _reader(name, inner)
        return lambda message: present(message) if message.HasField(name) else None
    if origin is Literal:
        return functools.partial(_enum_word, name)
    if origin is list and isinstance(inner, type) and is_dataclass(inner):
        return lambda message: [read(inner, item) for item in field(message)]
    if origin is list:
        return lambda message: field(message)[:]
    if origin is dict:
        return lambda message: dict(field(message))
    if isinstance(hint, type) and is_dataclass(hint):
        return lambda message: read(hint, field(message))
    return field


def _enum_word(name: str, message: Any) -> str:
    """FINISH_REASON_STOP in the field `finish_reason` is "stop". A newer server's value is "unspecified"."""
    values = message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number
    return str(values.get(getattr(message, name), values[0]).name.lower().removeprefix(f"{name}_"))
