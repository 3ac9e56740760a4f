"""Reads settings from YAML and from the command line, and remembers where each was written.

Scalars stay text, and the schema converts them. YAML's implicit typing would turn the revision
`0123` into the number 83.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from crossfeed.cluster.deployment.keys import Key, KeyKind, check_known, dotted, kind_of, names_in
from crossfeed.cluster.deployment.schema import VERSION
from crossfeed.core.errors import SetupError

_Locate = Callable[[yaml.Node], str]
_VERSION_SPELLINGS = (str(VERSION), f"{VERSION}.0")
_TAG = "tag:yaml.org,2002:"


class Setting(NamedTuple):
    """One key's value. A section comes as an empty dict (a list of sections as a list of them) before its keys."""

    key: Key
    value: Any
    origin: str  # a file and line, or a flag


def read_document(content: str, name: str, section: str | None = None) -> list[Setting]:
    """Reads a deployment. With `section`, the document may be Helm values, which hold it under that key."""
    root, locate = _compose(content, name)
    if section and (values := _chart_entries(root, locate)):
        root = values[section][1] if section in values else None
    if root is None:
        return []
    _check_version(root, locate)
    return list(_settings((), root, locate(root), locate))


def read_chart_values(content: str, name: str) -> dict[str, Any]:
    """Reads Helm values, except `deployment`. A deployment file has none."""
    root, locate = _compose(content, name)
    entries = _chart_entries(root, locate)
    for key, (origin, _) in entries.items():
        if key in names_in(()) and key != "router":  # the chart has a `router` too
            raise SetupError(f"{origin}: {key}: belongs under `deployment` in Helm values")
    return {key: _typed((key,), node, locate) for key, (_, node) in entries.items() if key != "deployment"}


def _chart_entries(root: yaml.Node | None, locate: _Locate) -> dict[str, tuple[str, yaml.Node]]:
    entries = _entries((), root, locate, str) if isinstance(root, yaml.MappingNode) else {}
    return entries if "deployment" in entries or ("workers" in entries and "model" not in entries) else {}


def _compose(content: str, name: str) -> tuple[yaml.Node | None, _Locate]:
    def at(line: int) -> str:
        return f"{name}, line {line + 1}"

    if content.lstrip("\ufeff \t\r\n").startswith("{"):
        content = content.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        documents = [node for node in yaml.compose_all(content, yaml.SafeLoader) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if "\N{NO-BREAK SPACE}" in content:  # invisible, and common in text from a web page
            cause += "; replace the file's no-break spaces with plain ones"
        raise SetupError(f"{at(line)}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = content.count("\n", 0, error.position)
        raise SetupError(f"{at(line)}: not valid YAML: {error.reason}") from None
    if len(documents) > 1:
        raise SetupError(f"{at(documents[1].start_mark.line)}: a second document, but only one is allowed")
    return next(iter(documents), None), lambda node: at(node.start_mark.line)


def read_assignment(assignment: str) -> list[Setting]:
    """Reads the KEY=VALUE of `--set`. The value is YAML, so it may be a list or a whole section."""
    origin = f"--set {assignment}"
    name, equals, text = assignment.partition("=")
    if not equals:
        raise SetupError(f"{origin}: expected KEY=VALUE, such as decode.ranks=2")
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        raise SetupError(f"{origin}: the value is not valid YAML; put it in quotes if it is text") from None
    if node is None:
        raise SetupError(f"{origin}: the value is missing")
    parts = name.strip().split(".")
    key = tuple(part.lower() for part in parts)
    for length in range(1, len(key)):
        if kind_of(key[:length]) is KeyKind.MAPPING:
            return [Setting((*key[:length], *parts[length:]), _typed(key, node, lambda _: origin), origin)]
        if kind_of(key[:length]) is KeyKind.SECTIONS:
            raise SetupError(f"{origin}: {dotted(key[:length])} is a list, and can only be set whole")
    check_known(key, origin)
    return list(_settings(key, node, origin, lambda _: origin))


def read_layout(role: str, text: str) -> list[Setting]:
    """Reads the GROUPSxRANKS of `--prefill` and `--decode`."""
    origin = f"--{role} {text}"
    if text == "0":
        return [Setting((role, "groups"), text, origin)]
    match = re.fullmatch(r"([0-9]+)[xX]([0-9]+)", text)
    if not match:
        raise SetupError(f"{origin}: expected GROUPSxRANKS, such as 1x2 for one group of two ranks")
    return [Setting((role, "groups"), match[1], origin), Setting((role, "ranks"), match[2], origin)]


def _check_version(root: yaml.Node, locate: _Locate) -> None:
    """Checks `version` before any other key, since another version's keys would look like mistakes."""
    for name, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if (
            name.value == "version"
            and (text := _scalar(("version",), value, locate)) not in _VERSION_SPELLINGS
        ):
            raise SetupError(f"{locate(name)}: version: this release reads version {VERSION}, not {text}")


def _settings(key: Key, node: yaml.Node, origin: str, locate: _Locate) -> Iterator[Setting]:
    match kind_of(key):
        case KeyKind.VALUE if isinstance(node, yaml.SequenceNode):
            yield Setting(key, [_scalar(key, item, locate) for item in node.value], origin)
        case KeyKind.VALUE:
            yield Setting(key, _scalar(key, node, locate), origin)
        case KeyKind.OPTIONAL_SECTION if _is_null(node):
            yield Setting(key, None, origin)
        case KeyKind.SECTIONS:
            if not _is_null(node) and not isinstance(node, yaml.SequenceNode):
                raise SetupError(f"{origin}: {dotted(key)} must be a list; start each entry with a dash")
            entries = [] if _is_null(node) else node.value
            yield Setting(key, [{} for _ in entries], origin)
            for index, entry in enumerate(entries):
                yield from _settings((*key, index), entry, locate(entry), locate)
        case _ if _is_null(node):
            pass
        case _ if not isinstance(node, yaml.MappingNode):
            names = ", ".join(names_in(key)) or "names to values"
            raise SetupError(f"{locate(node)}: {dotted(key) or 'the file'} must be a mapping of {names}")
        case KeyKind.MAPPING:
            for name, (where, value) in _entries(key, node, locate, str).items():
                yield Setting((*key, name), _typed((*key, name), value, locate), where)
        case _:
            if key:
                yield Setting(key, {}, origin)
            for name, (where, value) in _entries(key, node, locate, str.lower).items():
                check_known((*key, name), where)
                yield from _settings((*key, name), value, where, locate)


def _entries(
    key: Key, node: yaml.Node, locate: _Locate, normal: Callable[[str], str]
) -> dict[str, tuple[str, yaml.Node]]:
    """A mapping's values by name, each with the place of its name."""
    if not isinstance(node, yaml.MappingNode):
        raise SetupError(f"{locate(node)}: {dotted(key) or 'the file'}: only a mapping can be merged with <<")
    inherited: dict[str, tuple[str, yaml.Node]] = {}
    own: dict[str, tuple[str, yaml.Node]] = {}
    for written, value in node.value:
        if written.tag == f"{_TAG}merge":  # `<<: *anchor`
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                inherited = _entries(key, base, locate, normal) | inherited
            continue
        name = normal(str(_scalar(key, written, locate)).strip())
        if name in own:
            raise SetupError(
                f"{locate(written)}: {dotted((*key, name))}: repeated key (also at {own[name][0]})"
            )
        own[name] = locate(written), value
    return inherited | own


def _typed(key: Key, node: yaml.Node, locate: _Locate) -> Any:
    """A value that no schema describes, with those of YAML's types that JSON has too."""
    if isinstance(node, yaml.MappingNode):
        entries = _entries(key, node, locate, str)
        return {name: _typed((*key, name), value, locate) for name, (_, value) in entries.items()}
    if isinstance(node, yaml.SequenceNode):
        return [_typed(key, item, locate) for item in node.value]
    assert isinstance(node, yaml.ScalarNode)
    if node.style is None and re.fullmatch(r"-?[0-9.]*[0-9][eE][-+]?[0-9]+", node.value):
        return float(node.value) if node.value.count(".") < 2 else node.value  # YAML 1.1 reads 1e-5 as text
    if node.tag.removeprefix(_TAG) in ("null", "bool", "int", "float"):
        return yaml.safe_load(node.value)
    return _scalar(key, node, locate)


def _scalar(key: Key, node: yaml.Node, locate: _Locate) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise SetupError(
            f"{locate(node)}: {dotted(key) or 'a key'}: expected a plain value, not a list or mapping"
        )
    # JSON escapes a character above U+FFFF as a surrogate pair, which PyYAML leaves as two characters.
    text = str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return None if _is_null(node) else text


def _is_null(node: yaml.Node) -> bool:
    return node.tag == f"{_TAG}null"
