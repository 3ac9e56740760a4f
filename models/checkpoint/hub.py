"""Turns a model's name into a local folder."""

import logging
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint import remote
from crossfeed.models.checkpoint.files import CONFIG, GENERATION_CONFIG, SHARD_INDEX, indexed_shards
from crossfeed.models.checkpoint.progress import show_progress
from crossfeed.models.checkpoint.snapshot import Snapshot, cache_folder

log = logging.getLogger(__name__)

_DEFAULT_REVISION = "main"
_BESIDE_THE_CONFIG = (
    GENERATION_CONFIG,
    SHARD_INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


class Location(NamedTuple):
    """Names the same files on every machine."""

    model: str  # a hub name, or an absolute folder
    commit: str | None  # None for a folder


def fetch_config(model: str, revision: str | None, recheck: bool = False) -> tuple[Location, Path]:
    """Everything but the weights, so that an unsupported model is refused before they are fetched.

    With `recheck`, cached files are verified too, so the cache cannot stand in for an absent hub.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise SetupError(f"revision {revision!r} was given, but {model} is a folder, not a hub model")
        return Location(str(folder.resolve()), None), folder.resolve()
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise SetupError(f"unknown model: {model} is not a folder")

    revision = revision or _DEFAULT_REVISION
    cached = _cached(model, revision)
    try:
        snapshot = Snapshot(model, remote.resolve(model, revision))
        _fetch_small_files(snapshot, recheck)
    except SetupError as error:
        if recheck or cached is None:
            raise
        log.warning("Using the cached commit %s (%s)", cached.commit[:12], error)
        snapshot = cached
    location = Location(model, snapshot.commit)
    if cached is None:
        remember_revision(location, revision)
    return location, snapshot.folder


def fetch_weights(location: Location, recheck: bool = False) -> Path:
    """The whole checkpoint. Without `recheck`, the hub is not asked if the cache already holds it."""
    if location.commit is None:
        return Path(location.model)
    snapshot = Snapshot(location.model, location.commit)
    if not recheck and all(map(snapshot.has, [CONFIG, *_shards(snapshot)])):
        return snapshot.folder

    listed = _fetch_small_files(snapshot, recheck=False)
    shards = _shards(snapshot)
    if absent := [name for name in shards if name not in listed]:
        raise SetupError(f"{location.model} has no {absent[0]} on the hub; only safetensors weights are read")
    files = [listed[name] for name in shards if recheck or not snapshot.has(name)]
    snapshot.check_space(files)
    log.info("Fetching and verifying the weights of %s at %s", location.model, location.commit[:12])
    with show_progress(sum(file.size for file in files)) as report:
        snapshot.fetch(files, report)
    return snapshot.folder


def remember_revision(location: Location, revision: str | None) -> None:
    """Makes this the commit that `revision` means without the hub.

    Call it once the weights are there: until then, a branch that has moved must keep its older, whole checkpoint.
    """
    if location.commit in (None, revision):
        return
    ref = _ref(location.model, revision or _DEFAULT_REVISION)
    with suppress(OSError):  # a cache may be read-only
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = ref.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(str(location.commit))
        draft.replace(ref)


def _fetch_small_files(snapshot: Snapshot, recheck: bool) -> dict[str, remote.RemoteFile]:
    """Returns all that the hub lists. The config comes last, so that it vouches for the others."""
    listed = remote.list_files(snapshot.model, snapshot.commit)
    if CONFIG not in listed:
        raise SetupError(f"{snapshot.model} has no {CONFIG} on the hub")
    for names in (_BESIDE_THE_CONFIG, (CONFIG,)):
        if files := [
            listed[name] for name in names if name in listed and (recheck or not snapshot.has(name))
        ]:
            snapshot.check_space(files)
            snapshot.fetch(files, report=lambda name, byte_count: None)
    return listed


def _cached(model: str, revision: str) -> Snapshot | None:
    ref = _ref(model, revision)
    snapshot = Snapshot(model, ref.read_text().strip() if ref.is_file() else revision)
    return snapshot if snapshot.has(CONFIG) else None


def _ref(model: str, revision: str) -> Path:
    return cache_folder(model) / "refs" / revision


def _shards(snapshot: Snapshot) -> list[str]:
    return indexed_shards(snapshot.folder) or ["model.safetensors"]
