"""Reads settings from YAML and from the command line, and remembers where each was written.

Scalars stay text, and the schema converts them. YAML's own guesses would turn the revision
`0123` into the number 83.
"""

import difflib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from crossfeed.cluster.deployment.schema import UNSUPPORTED_SECTIONS, VERSION, Deployment
from crossfeed.cluster.deployment.section import Section
from crossfeed.core.errors import SetupError

Key = tuple[str, ...]
_Locate = Callable[[yaml.Node], str]


class Setting(NamedTuple):
    key: Key
    value: str | list[str | None] | None
    origin: str  # a file and line, or a flag


def _all_keys(section: type[Section] = Deployment, prefix: Key = ()) -> Iterator[Key]:
    for name, field in section.model_fields.items():
        yield (*prefix, name)
        if isinstance(field.default, Section):
            yield from _all_keys(type(field.default), (*prefix, name))


_KEYS = tuple(_all_keys())
_SECTIONS = {key[:-1] for key in _KEYS}


def read_file(path: Path) -> list[Setting]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None

    def at(line: int) -> str:
        return f"{path}, line {line + 1}"

    try:
        # Given bytes, PyYAML tells UTF-8 from UTF-16 by the byte order mark.
        documents = [node for node in yaml.compose_all(content, yaml.SafeLoader) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if "\N{NO-BREAK SPACE}".encode() in content:  # invisible, and common in text from a web page
            cause += "; replace the file's no-break spaces with plain ones"
        raise SetupError(f"{at(line)}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position)
        raise SetupError(f"{at(line)}: not UTF-8 or UTF-16 text ({error.reason})") from None
    if len(documents) > 1:
        raise SetupError(f"{at(documents[1].start_mark.line)}: a second document, but only one is allowed")
    if not documents:
        return []

    def locate(node: yaml.Node) -> str:
        return at(node.start_mark.line)

    _check_version(documents[0], locate)
    return list(_settings((), documents[0], locate))


def read_assignment(assignment: str) -> list[Setting]:
    """Reads the KEY=VALUE of `--set`. The value is YAML, so it may be a list or a whole section."""
    origin = f"--set {assignment}"
    name, equals, text = assignment.partition("=")
    if not equals:
        raise SetupError(f"{origin}: expected KEY=VALUE, such as decode.ranks=2")
    key = tuple(name.strip().lower().split("."))
    _check_known(key, origin)
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        raise SetupError(f"{origin}: the value is not valid YAML; put it in quotes if it is text") from None
    if node is None:
        raise SetupError(f"{origin}: the value is missing")
    return list(_settings(key, node, lambda _: origin))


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
    """Comes first, since another version's keys would look like mistakes."""
    for name, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if name.value == "version" and (text := _scalar(("version",), value, locate)) != str(VERSION):
            raise SetupError(f"{locate(name)}: version: this release reads version {VERSION}, not {text}")


def _settings(key: Key, node: yaml.Node, locate: _Locate) -> Iterator[Setting]:
    if key not in _SECTIONS:
        if isinstance(node, yaml.SequenceNode):
            yield Setting(key, [_scalar(key, item, locate) for item in node.value], locate(node))
        else:
            yield Setting(key, _scalar(key, node, locate), locate(node))
    elif not _is_null(node):
        for child, value in _entries(key, node, locate).items():
            yield from _settings(child, value, locate)


def _entries(section: Key, node: yaml.Node, locate: _Locate) -> dict[Key, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        names = ", ".join(key[-1] for key in _KEYS if key[:-1] == section)
        raise SetupError(f"{locate(node)}: {'.'.join(section) or 'the file'} must be a mapping of {names}")
    inherited: dict[Key, yaml.Node] = {}
    own: dict[Key, yaml.Node] = {}
    for name, value in node.value:
        if name.tag == "tag:yaml.org,2002:merge":  # `<<: *anchor`
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                inherited = _entries(section, base, locate) | inherited
            continue
        key = (*section, str(_scalar(section, name, locate)).lower())
        _check_known(key, locate(name))
        if key in own:
            raise SetupError(f"{locate(name)}: {'.'.join(key)}: repeated key (also at {locate(own[key])})")
        own[key] = value
    return inherited | own


def _scalar(key: Key, node: yaml.Node, locate: _Locate) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise SetupError(
            f"{locate(node)}: {'.'.join(key) or 'a key'}: expected a plain value, not a list or mapping"
        )
    return None if _is_null(node) else str(node.value)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _check_known(key: Key, origin: str) -> None:
    if key[0] in UNSUPPORTED_SECTIONS:
        raise SetupError(f"{origin}: {key[0]}: this section is not supported by this release")
    if key not in _KEYS:
        raise SetupError(f"{origin}: {'.'.join(key)}: unknown key; {_hint(key)}")


def _hint(key: Key) -> str:
    """The key may be misspelt, or in the wrong section, or both."""
    siblings = [known for known in _KEYS if known[:-1] == key[:-1]]
    misplaced = [known for known in _KEYS if known[-1] == key[-1]]
    for candidates in (misplaced, siblings, _KEYS):
        if close := difflib.get_close_matches(key[-1], [known[-1] for known in candidates], n=1):
            likely = [".".join(known) for known in candidates if known[-1] == close[0]]
            return f"did you mean {' or '.join(likely)}?"
    choices = siblings or [known for known in _KEYS if len(known) == 1]
    return f"the keys here are {', '.join(known[-1] for known in choices)}"
