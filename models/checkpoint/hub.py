"""Turns a model's name into a local folder."""

from pathlib import Path
from typing import NamedTuple

from huggingface_hub import errors, snapshot_download

from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint.files import CONFIG, GENERATION_CONFIG, SHARD_INDEX, indexed_shards

_SMALL_FILES = [
    CONFIG,
    GENERATION_CONFIG,
    SHARD_INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


class Location(NamedTuple):
    """Names the same files on every machine."""

    model: str  # a hub name, or an absolute folder
    commit: str | None  # None for a folder


def fetch_config(model: str, revision: str | None) -> tuple[Location, Path]:
    """Everything but the weights, so that an unsupported model is refused before they are fetched."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise SetupError(f"revision {revision!r} was given, but {model} is a folder, not a hub model")
        return Location(str(folder.resolve()), None), folder.resolve()
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise SetupError(f"unknown model: {model} is not a folder")
    folder = _download(model, revision, _SMALL_FILES)
    return Location(model, commit=folder.name), folder


def fetch_weights(location: Location) -> Path:
    """The whole checkpoint. The hub is not asked if the cache already holds it."""
    if location.commit is None:
        return Path(location.model)
    try:
        folder = _download(*location, _SMALL_FILES, offline=True)
    except SetupError:
        folder = _download(*location, _SMALL_FILES)
    shards = indexed_shards(folder) or ["model.safetensors"]
    if all((folder / name).exists() for name in [CONFIG, *shards]):
        return folder
    return _download(*location, [*_SMALL_FILES, *shards])


def _download(model: str, revision: str | None, files: list[str], offline: bool = False) -> Path:
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=files, local_files_only=offline)
        )
    except errors.GatedRepoError:
        cause = "it is gated: accept its terms on the hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(f"unknown model: {model} is neither a folder nor a model on the hub") from None
    except (errors.HfHubHTTPError, OSError) as error:
        cause = f"it is not a folder, and the hub did not supply it ({str(error).strip().splitlines()[0]})"
    raise SetupError(f"cannot fetch model {model}: {cause}")
