"""Looks up an argument's type in a tool's JSON schema, for the XML tool parsers.

XML formats write a string without quotes, so only the schema tells "12" from 12.
"""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self
from urllib.parse import unquote

from crossfeed.core.errors import RequestError

# Keywords that rule no value out.
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"} | {
    "$schema", "$comment", "$defs", "definitions",
}  # fmt: skip
_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_MAX_REF_DEPTH = 32
_INDEX = re.compile("[0-9]{1,9}")


class ValueSchema:
    """One value's schema. It accepts any JSON, since a schema is validated only if it constrains the output."""

    def __init__(self, node: object, root: dict[str, Any]) -> None:
        self._root = root
        self.nullable = False
        for _ in range(_MAX_REF_DEPTH):
            self.identity = id(node)
            self._rules = (
                {k: v for k, v in node.items() if k not in _ANNOTATIONS} if isinstance(node, dict) else {}
            )
            if (node := self._inner()) is None:
                break
        if isinstance(kinds := self._rules.get("type"), list) and len(kinds) == 2 and "null" in kinds:
            self._rules["type"] = kinds[kinds[0] == "null"]
            self.nullable = None in _listed(self._rules.get("enum", [None])) and "const" not in self._rules

    @classmethod
    def of(cls, root: dict[str, Any]) -> Self:
        return cls(root, root)

    def member(self, key: str) -> "ValueSchema":
        parts = list(self._parts())
        properties = [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]
        return self._any_of(
            [known[key] for known in properties if key in known]
            or [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        )

    def item(self) -> "ValueSchema":
        return self._any_of([part["items"] for part in self._parts() if "items" in part])

    @cached_property
    def types(self) -> set[str]:
        """The allowed JSON types. Empty if the schema names none."""
        return self._types_of(self._rules, {}, _MAX_REF_DEPTH)

    @property
    def options(self) -> list[str]:
        """The allowed strings, if the schema lists them and has no other rule."""
        plain = self._rules.keys() - {"type"} in ({"enum"}, {"const"}) and self.types == {"string"}
        return [value for value in _values(self._rules) if isinstance(value, str)] if plain else []

    @property
    def members(self) -> dict[str, bool] | None:
        """Each key and whether it is required, if this is an object with no rule that spans its members."""
        properties, required = self._rules.get("properties", {}), _listed(self._rules.get("required"))
        simple = self._rules.keys() <= {"type", "properties", "required", "additionalProperties"}
        if not (simple and isinstance(properties, dict) and self.types <= {"object"}):
            return None
        keys = [key for key, rule in properties.items() if rule is not False]
        return {key: key in required for key in (*keys, *required) if isinstance(key, str)}

    @property
    def item_counts(self) -> tuple[int, int | None] | None:
        """`minItems` and `maxItems`, if this is an array with no other rule that spans its items."""
        min_items, max_items = self._rules.get("minItems", 0), self._rules.get("maxItems")
        simple = self._rules.keys() <= {"type", "items", "minItems", "maxItems"} and self.types == {"array"}
        valid = type(min_items) is int and type(max_items) in (int, type(None))
        return (min_items, max_items) if simple and valid else None

    def allows_type_of(self, value: object) -> bool:
        allowed = self.types | {"null"} if self.nullable else self.types
        return not self.types or bool(allowed & _TYPES.get(type(value), set()))

    def is_raw_string(self, constrained: bool) -> bool:
        """Whether the value is an unquoted string. Under a grammar, a string with further rules is JSON."""
        if constrained:
            return self._rules == {"type": "string"} or bool(self.options)
        return self.types == {"string"}

    def to_json(self, text: str, constrained: bool) -> str:
        """Converts the text between two tags to JSON."""
        if self.nullable and text.strip() == "null":
            return "null"
        if self.is_raw_string(constrained):
            return dump(text)
        if constrained:
            return text
        types = self.types
        try:
            value = json.loads(text.lower() if types - {"null"} == {"boolean"} else text)
            return dump(value if "string" not in types or _TYPES[type(value)] & types - {"string"} else text)
        except (ValueError, RecursionError):
            return dump(text)

    def standalone(self) -> dict[str, Any]:
        """This schema as a root schema, with its references still resolving."""
        rules: dict[str, Any] = _rebased(self._rules)
        definitions = {"$defs": {"root": _rebased(self._root)}} if rules != self._rules else {}
        return ({"anyOf": [rules, {"type": "null"}]} if self.nullable else rules) | definitions

    def _any_of(self, nodes: list[object]) -> "ValueSchema":
        return ValueSchema({"anyOf": nodes} if len(nodes) > 1 else next(iter(nodes), None), self._root)

    def _inner(self) -> object:
        """The schema that this one only refers to, only wraps, or only makes optional."""
        match self._rules:
            case {"$ref": _, **rest} if not rest:
                return self._target(self._rules)
            case {"allOf": [inner], **rest} if not rest:
                return inner
            case {"anyOf": [inner, {"type": "null"}] | [{"type": "null"}, inner], **rest} if not rest:
                self.nullable = True
                return inner
        return None

    def _target(self, rules: dict[str, Any]) -> object:
        """The schema that `$ref` points to, if any."""
        pointer = rules.get("$ref")
        if not (isinstance(pointer, str) and pointer.startswith("#")):
            return None
        node: object = self._root
        for key in unquote(pointer).split("/")[1:]:
            if isinstance(node, list) and _INDEX.fullmatch(key) and int(key) < len(node):
                node = node[int(key)]
            else:
                node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node

    def _parts(self) -> Iterator[dict[str, Any]]:
        """This schema, and each schema that it combines or refers to, once."""
        pending: list[object] = [self._rules]
        seen = set()
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += [self._target(node), *_listed(node.get("allOf")), *_branches(node)]

    def _types_of(self, node: object, known: dict[int, set[str]], depth: int) -> set[str]:
        """`known` holds the nodes that were visited, since references may repeat and form cycles."""
        if not (isinstance(node, dict) and depth):
            return set()
        if id(node) not in known:
            known[id(node)] = set()
            kind = node.get("type")
            named = {name for name in (*_listed(kind), kind) if isinstance(name, str)}
            allowed = [
                named | {"integer"} if "number" in named else named,
                {name for value in _values(node) for name in _TYPES[type(value)]},
                {name for branch in _branches(node) for name in self._types_of(branch, known, depth - 1)},
                *(
                    self._types_of(part, known, depth - 1)
                    for part in (self._target(node), *_listed(node.get("allOf")))
                ),
            ]
            known[id(node)] = set.intersection(*filter(None, allowed)) if any(allowed) else set()
        return known[id(node)]


def dump(value: object) -> str:
    """Serializes to JSON. Raises ValueError if the value holds what JSON or UTF-8 cannot."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def check_references(what: str, node: object) -> None:
    """Refuses external references: nothing is ever fetched for a schema."""
    if isinstance(node, dict) and isinstance(node.get("$ref"), str) and not node["$ref"].startswith("#"):
        raise RequestError(f"{what} may refer only to its own parts, with a $ref that starts with '#'")
    for inner in node.values() if isinstance(node, dict) else _listed(node):
        check_references(what, inner)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _values(rules: dict[str, Any]) -> list[Any]:
    return [rules["const"]] if "const" in rules else _listed(rules.get("enum"))


def _branches(rules: dict[str, Any]) -> list[Any]:
    return [*_listed(rules.get("anyOf")), *_listed(rules.get("oneOf"))]


def _rebased(node: Any) -> Any:
    if isinstance(node, list):
        return [_rebased(inner) for inner in node]
    if not isinstance(node, dict):
        return node
    return {
        key: f"#/$defs/root{inner[1:]}" if key == "$ref" and isinstance(inner, str) else _rebased(inner)
        for key, inner in node.items()
    }
