"""Looks up an argument's type in a tool's JSON schema, for the XML tool parsers.

XML formats write a string without quotes, so only the schema tells "12" from 12.
"""

import json
from typing import Any, Self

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
        properties = self._rules.get("properties")
        known = properties if isinstance(properties, dict) else {}
        return ValueSchema(known.get(key, self._rules.get("additionalProperties")), self._root)

    def item(self) -> "ValueSchema":
        return ValueSchema(self._rules.get("items"), self._root)

    @property
    def types(self) -> set[str]:
        """The allowed JSON types. Empty if the schema names none."""
        branches = [self._rules, *_listed(self._rules.get("anyOf")), *_listed(self._rules.get("oneOf"))]
        kinds = [branch.get("type") for branch in branches if isinstance(branch, dict)]
        named = {name for kind in kinds for name in (*_listed(kind), kind) if isinstance(name, str)}
        return named or {name for value in self._values() for name in _TYPES[type(value)]}

    @property
    def options(self) -> list[str]:
        """The allowed strings, if the schema lists them and has no other rule."""
        plain = self._rules.keys() - {"type"} in ({"enum"}, {"const"}) and self.types == {"string"}
        return [value for value in self._values() if isinstance(value, str)] if plain else []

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
            value = json.loads(text.lower() if types == {"boolean"} else text)
            return dump(value if "string" not in types or _TYPES[type(value)] & types - {"string"} else text)
        except (ValueError, RecursionError):
            return dump(text)

    def standalone(self) -> dict[str, Any]:
        """This schema as a root schema, with its references still resolving."""
        rules: dict[str, Any] = _rebased(self._rules)
        definitions = {"$defs": {"root": _rebased(self._root)}} if rules != self._rules else {}
        return ({"anyOf": [rules, {"type": "null"}]} if self.nullable else rules) | definitions

    def _values(self) -> list[Any]:
        return [self._rules["const"]] if "const" in self._rules else _listed(self._rules.get("enum"))

    def _inner(self) -> object:
        """The schema that this one only refers to, or only makes optional."""
        match self._rules:
            case {"$ref": str(pointer), **rest} if not rest and pointer.startswith("#"):
                node: object = self._root
                for key in pointer.split("/")[1:]:
                    node = node.get(key) if isinstance(node, dict) else None
                return node
            case {"anyOf": [inner, {"type": "null"}] | [{"type": "null"}, inner], **rest} if not rest:
                self.nullable = True
                return inner
        return None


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


def _rebased(node: Any) -> Any:
    if isinstance(node, list):
        return [_rebased(inner) for inner in node]
    if not isinstance(node, dict):
        return node
    return {
        key: f"#/$defs/root{inner[1:]}" if key == "$ref" and isinstance(inner, str) else _rebased(inner)
        for key, inner in node.items()
    }
