"""Reads a checkpoint's sampling defaults from generation_config.json."""

from pathlib import Path
from typing import Any

from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.files import read_json
from crossfeed.core.protocol.sampling import SamplingParams

# From the keys of generation_config.json to the fields of `SamplingParams`.
_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def generation_defaults(folder: Path) -> dict[str, Any]:
    """Reads a checkpoint's sampling defaults, named as in `SamplingParams`. Raises SetupError."""
    path = folder / "generation_config.json"
    config = read_json(path, optional=True)
    defaults = {ours: config[theirs] for theirs, ours in _DEFAULTS.items() if config.get(theirs) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    for name, value in defaults.items():
        if type(value) not in ((int,) if name in ("top_k", "max_tokens") else (int, float)):
            raise SetupError(f"{path}: {value!r} is not a valid {name}")
    try:
        SamplingParams(**{"max_tokens": 1, **defaults})
    except RequestError as error:
        raise SetupError(f"{path}: {error}") from None
    return defaults
