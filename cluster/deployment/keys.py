"""The schema's keys and their kinds, so that a mistake can be named before any value is read."""

import difflib
from collections.abc import Iterator
from enum import Enum, auto
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from crossfeed.cluster.deployment.fields import Section
from crossfeed.cluster.deployment.schema import Deployment
from crossfeed.core.errors import SetupError

Key = tuple[str | int, ...]  # a number is a place in a list


class KeyKind(Enum):
    VALUE = auto()  # or a list of values
    SECTION = auto()
    OPTIONAL_SECTION = auto()
    SECTIONS = auto()  # a list of them
    MAPPING = auto()  # with names of the user's choosing


def kind_of(key: Key) -> KeyKind:
    return KeyKind.SECTION if not key or isinstance(key[-1], int) else _KEYS.get(_names(key), KeyKind.VALUE)


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


def names_in(section: Key) -> list[str]:
    return [known[-1] for known in _KEYS if known[:-1] == _names(section)]


def check_known(key: Key, origin: str) -> None:
    if _names(key) not in _KEYS:
        raise SetupError(f"{origin}: {dotted(key)}: unknown key; {_hint(_names(key))}")


def _names(key: Key) -> tuple[str, ...]:
    return tuple(part for part in key if isinstance(part, str))


def _hint(key: tuple[str, ...]) -> str:
    """Suggests a known key. The given one may be misspelt, or in the wrong section, or both."""
    siblings = [known for known in _KEYS if known[:-1] == key[:-1]]
    misplaced = [known for known in _KEYS if known[-1] == key[-1]]
    for candidates, cutoff in ((siblings, 0.8), (misplaced, 1), (siblings, 0.6), (list(_KEYS), 0.7)):
        if close := difflib.get_close_matches(key[-1], [known[-1] for known in candidates], 1, cutoff):
            likely = [".".join(known) for known in candidates if known[-1] == close[0]]
            return f"did you mean {' or '.join(likely)}?"
    return f"the keys here are {', '.join(names_in(key[:-1]) or names_in(()))}"


def _alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for argument in get_args(annotation) for kind in _alternatives(argument)]
    return [annotation]


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and get_origin(kind) is None and issubclass(kind, Section)


def _walk(section: type[Section], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], KeyKind]]:
    for name, field in section.model_fields.items():
        key = (*prefix, field.alias or name)
        kind, *others = _alternatives(field.annotation)
        if _is_section(kind):
            yield key, KeyKind.OPTIONAL_SECTION if NoneType in others else KeyKind.SECTION
            yield from _walk(kind, key)
        elif get_origin(kind) in (tuple, list) and _is_section(get_args(kind)[0]):
            yield key, KeyKind.SECTIONS
            yield from _walk(get_args(kind)[0], key)
        else:
            yield key, KeyKind.MAPPING if get_origin(kind) is dict else KeyKind.VALUE


_KEYS = dict(_walk(Deployment))
