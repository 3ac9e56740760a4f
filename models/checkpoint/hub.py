"""Resolves a model's name on the Hugging Face hub, or as a path, to a local folder."""

import json
import logging
import re
import uuid
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_backoff  # type: ignore[attr-defined]

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_json
from crossfeed.core.tiktoken_vocabulary import TIKTOKEN_FILE
from crossfeed.models.checkpoint.download import (
    CachedCommit,
    RemoteFile,
    cache_folder,
    hub_errors,
    show_progress,
)
from crossfeed.models.checkpoint.files import (
    CONFIG,
    GENERATION_CONFIG,
    HEADER_LENGTH_BYTES,
    SHARD_INDEX,
    ShardHeader,
    indexed_shards,
    read_headers,
)
from crossfeed.models.quantization.config_files import QUANTIZATION_FILES

log = logging.getLogger(__name__)

_DEFAULT_REVISION = "main"
_PARALLEL_HEADERS = 8
_MAX_HEADER_BYTES = 10**8  # as in safetensors
_SMALL_FILES = (
    GENERATION_CONFIG,
    SHARD_INDEX,
    *QUANTIZATION_FILES,
    "tokenizer.json",
    TIKTOKEN_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "encoding/encoding_dsv32.py",  # DeepSeek's prompt encoders, which are parsed but never run
    "encoding/encoding_dsv4.py",
    # vLLM reads these for a multimodal checkpoint.
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)


class Location(NamedTuple):
    """Names the same files on every machine."""

    model: str  # a hub name, or an absolute folder
    commit: str | None  # None for a folder


def fetch_config(model: str, revision: str | None, recheck: bool = False) -> tuple[Location, Path]:
    """Fetches everything but the weights, so that an unsupported model is refused before they are fetched.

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
        snapshot = CachedCommit(model, _resolve(model, revision, wait=recheck or cached is None))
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


def read_small_files(folder: Path) -> dict[str, bytes]:
    """A checkpoint's config and tokenizer: every file that is read, but for the shards and their index."""
    paths = {name: folder / name for name in (CONFIG, *_SMALL_FILES) if name != SHARD_INDEX}
    try:
        return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from None


def has_weights(location: Location) -> bool:
    """Whether a folder has any shard, or the cache has all of a hub model's."""
    if location.commit is None:
        return any(Path(location.model).glob("*.safetensors"))
    snapshot = CachedCommit(location.model, location.commit)
    return all(map(snapshot.has, [CONFIG, *_shards(snapshot)]))


def fetch_headers(location: Location) -> dict[Path, ShardHeader]:
    """Reads the shards' headers. From the hub, range requests fetch them without any weight."""
    if location.commit is None:
        return read_headers(Path(location.model))
    snapshot = CachedCommit(location.model, location.commit)
    names = [file.name for file in _list_shards(snapshot)]
    with ThreadPool(_PARALLEL_HEADERS) as pool:
        headers = pool.imap(lambda name: _fetch_header(snapshot, name), names)
        return dict(zip(map(Path, names), headers, strict=True))


def fetch_tensor_names(location: Location, folder: Path) -> list[str] | None:
    """Lists a checkpoint's tensors, from the index in `folder` if it has one. None for a config without weights."""
    if indexed_shards(folder):
        return list(read_json(folder / SHARD_INDEX)["weight_map"])
    if has_weights(location):
        headers = read_headers(folder)
    elif location.commit:
        headers = fetch_headers(location)
    else:
        return None
    return [name for header in headers.values() for name in header]


def fetch_weights(location: Location, recheck: bool = False) -> Path:
    """Fetches the whole checkpoint. Without `recheck`, the hub is not asked if the cache already holds it."""
    if location.commit is None:
        return Path(location.model)
    snapshot = CachedCommit(location.model, location.commit)
    if not recheck and has_weights(location):
        return snapshot.folder

    files = [file for file in _list_shards(snapshot) if recheck or not snapshot.has(file.name)]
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
        temporary = ref.with_name(f".{uuid.uuid4().hex}")
        temporary.write_text(str(location.commit))
        temporary.replace(ref)


def _resolve(model: str, revision: str, wait: bool) -> str:
    """The commit that a branch or a tag names now. With `wait`, a rate limit is waited out.

    It is the commit of the config, as in transformers: a mirror's model info may name one whose files it lacks.
    """
    with hub_errors(model, revision):
        url = hub.hf_hub_url(model, CONFIG, revision=revision)
        ask = partial(hub.get_hf_file_metadata, url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        try:
            metadata = ask()
        except errors.RemoteEntryNotFoundError:
            raise SetupError(f"{model} has no {CONFIG} on the hub") from None
        except errors.HfHubHTTPError as error:
            if not (wait and error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS):
                raise
            metadata = ask(retry_on_errors=True)  # not at first, since it also waits for an unreachable hub
        return _checked_digest(metadata.commit_hash)


def _list_files(model: str, commit: str) -> dict[str, RemoteFile]:
    from huggingface_hub.hf_api import RepoFile  # slow to import, and a rank seldom asks the hub

    with hub_errors(model, commit):
        return {
            entry.path: RemoteFile(
                entry.path, entry.size, _checked_digest(entry.lfs.sha256 if entry.lfs else entry.blob_id)
            )
            for entry in hub.HfApi().list_repo_tree(model, revision=commit, recursive=True)
            if isinstance(entry, RepoFile) and not {"", ".."} & set(entry.path.split("/"))
        }


def _checked_digest(digest: str | None) -> str:
    """A digest becomes a file's name in the cache."""
    if digest is None or not re.fullmatch("[0-9a-f]{40,64}", digest):
        raise ValueError(f"{digest!r} is not a hash")
    return digest


def _fetch_small_files(snapshot: CachedCommit, recheck: bool) -> dict[str, RemoteFile]:
    """Returns every file that the hub lists. The config comes last, so a cache that has it has the others."""
    listed = _list_files(snapshot.model, snapshot.commit)
    if CONFIG not in listed:
        raise SetupError(f"{snapshot.model} has no {CONFIG} on the hub")
    for names in (_SMALL_FILES, (CONFIG,)):
        if files := [
            listed[name] for name in names if name in listed and (recheck or not snapshot.has(name))
        ]:
            snapshot.check_space(files)
            snapshot.fetch(files)
    return listed


def _list_shards(snapshot: CachedCommit) -> list[RemoteFile]:
    listed = _fetch_small_files(snapshot, recheck=False)
    shards = _shards(snapshot)
    if absent := [name for name in shards if name not in listed]:
        raise SetupError(f"{snapshot.model} has no {absent[0]} on the hub; only safetensors weights are read")
    return [listed[name] for name in shards]


def _fetch_header(snapshot: CachedCommit, name: str) -> ShardHeader:
    def fetch_range(start: int, length: int) -> bytes:
        response = http_backoff(
            "GET",
            hub.hf_hub_url(snapshot.model, name, revision=snapshot.commit),
            headers=build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        )
        hub.hf_raise_for_status(response)
        return response.content

    # HfApi.parse_safetensors_file_metadata makes these requests, but gives up on the first 429.
    with hub_errors(snapshot.model, snapshot.commit, f"the header of {name}"):
        length = int.from_bytes(fetch_range(0, HEADER_LENGTH_BYTES), "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise ValueError("it is not a safetensors file")
        entries = json.loads(fetch_range(HEADER_LENGTH_BYTES, length))
        entries.pop("__metadata__", None)
        return {tensor: (entry["dtype"], tuple(entry["shape"])) for tensor, entry in entries.items()}


def _cached(model: str, revision: str) -> CachedCommit | None:
    ref = _ref(model, revision)
    snapshot = CachedCommit(model, ref.read_text().strip() if ref.is_file() else revision)
    return snapshot if snapshot.has(CONFIG) else None


def _ref(model: str, revision: str) -> Path:
    return cache_folder(model) / "refs" / revision


def _shards(snapshot: CachedCommit) -> list[str]:
    return indexed_shards(snapshot.folder) or ["model.safetensors"]
