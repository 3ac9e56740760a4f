"""Merges the deployment file, `--set` and the named flags, in rising order of precedence."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from crossfeed.cluster.deployment.fields import SectionConflict
from crossfeed.cluster.deployment.keys import Key, dotted
from crossfeed.cluster.deployment.schema import Deployment
from crossfeed.cluster.deployment.sources import Setting, read_assignment, read_document, read_layout
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text


def load_deployment(
    file: Path | None = None,
    assignments: Sequence[str] = (),
    *,
    model: str | None = None,
    revision: str | None = None,
    prefill: str | None = None,
    decode: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    engine: str | None = None,
    section: str | None = None,
) -> Deployment:
    """Builds the deployment from arguments as the user typed them. Raises SetupError for the first mistake.

    The file may hold the deployment under the key `section`.
    """
    try:
        settings = read_document(read_text(file), str(file), section) if file else []
        for assignment in assignments:
            settings += read_assignment(assignment)
    except RecursionError:
        raise SetupError(f"{file or '--set'}: the YAML is nested too deeply, or includes itself") from None
    if model is not None:
        settings.append(Setting(("model",), model, "the MODEL argument"))
    for role, layout in (("prefill", prefill), ("decode", decode)):
        if layout is not None:
            settings += read_layout(role, layout)
    for name, value in (("revision", revision), ("device", device), ("dtype", dtype), ("engine", engine)):
        if value is not None:
            settings.append(Setting((name,), value, f"--{name} {value}"))
    if not any(setting.key == ("model",) for setting in settings):
        raise SetupError(f"no model: name one on the command line, or as `model` in {file or 'a file (-f)'}")
    return _validate(settings)


def parse_deployment(text: str, name: str) -> Deployment:
    """Reads a whole deployment, as YAML or JSON. `name` is what errors call it."""
    try:
        settings = read_document(text, name)
    except RecursionError:
        raise SetupError(f"{name}: the YAML is nested too deeply, or includes itself") from None
    if not any(setting.key == ("model",) for setting in settings):
        raise SetupError(f"{name}: no model: name one as `model`")
    return _validate(settings)


def _validate(settings: list[Setting]) -> Deployment:
    tree: dict[str, Any] = {}
    for (*sections, name), value, _ in settings:
        section: Any = tree
        for part in sections:
            if isinstance(part, str) and not isinstance(section.get(part), dict | list):
                section[part] = {}
            section = section[part]
        is_open_section = value == {} and (isinstance(name, int) or isinstance(section.get(name), dict))
        if not is_open_section:
            section[name] = value
    try:
        return Deployment.model_validate(tree)
    except ValidationError as error:
        origins = {
            setting.key[:end]: setting.origin for setting in settings for end in range(len(setting.key))
        }
        origins |= {setting.key: setting.origin for setting in settings}
        raise SetupError(_explain(error.errors()[0], origins)) from None


def _explain(error: ErrorDetails, origins: dict[Key, str]) -> str:
    key: Key = error["loc"]
    raised = error.get("ctx", {}).get("error")
    if isinstance(raised, SectionConflict):
        key += tuple(raised.key.split("."))
    # A key that was left to its default has no place of its own, so its section's is given.
    written = next(key[:end] for end in range(len(key), -1, -1) if key[:end] in origins)
    if raised is not None:
        cause = str(raised)
    elif error["type"] == "missing":
        cause = "is required"
    elif error["type"] == "tuple_type":
        cause = "should be a list, such as [one, another]"
    else:
        key = written
        expectation = error["msg"].removeprefix("Input ").partition(", unable to")[0]
        cause = f"{expectation}, not {'null' if error['input'] is None else repr(error['input'])}"
    return ": ".join(filter(None, (origins[written], dotted(key), cause)))
