"""Merges the deployment file, `--set` and the named flags, in rising order of precedence."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from crossfeed.cluster.deployment.schema import Deployment
from crossfeed.cluster.deployment.section import SectionConflict
from crossfeed.cluster.deployment.sources import Key, Setting, read_assignment, read_file, read_layout
from crossfeed.core.errors import SetupError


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
) -> Deployment:
    """Takes each argument as the user typed it. Raises SetupError for the first mistake."""
    try:
        settings = read_file(file) if file else []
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
    return _validate({setting.key: setting for setting in settings}, file)


def _validate(settings: dict[Key, Setting], file: Path | None) -> Deployment:
    if ("model",) not in settings:
        raise SetupError(f"no model: name one on the command line, or as `model` in {file or 'a file (-f)'}")
    tree: dict[str, Any] = {}
    for (*sections, name), setting in settings.items():
        section = tree
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = setting.value
    try:
        return Deployment.model_validate(tree)
    except ValidationError as error:
        raise SetupError(_explain(error.errors()[0], settings)) from None


def _explain(error: ErrorDetails, settings: dict[Key, Setting]) -> str:
    key = tuple(part for part in error["loc"] if isinstance(part, str))
    raised = error.get("ctx", {}).get("error")
    if isinstance(raised, SectionConflict):
        key += (raised.key,)
    if raised is not None:
        cause = str(raised)
    elif error["type"] == "tuple_type":
        cause = "should be a list, such as [one, another]"
    else:
        expectation = error["msg"].removeprefix("Input ").partition(", unable to")[0]
        cause = f"{expectation}, not {'null' if error['input'] is None else repr(error['input'])}"
    return f"{settings[key].origin}: {'.'.join(key)}: {cause}"
