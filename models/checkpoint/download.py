"""Downloads a commit's files into the Hugging Face cache, where other programs share them.

    models--OWNER--NAME/
        staging/DIGEST/         where huggingface_hub downloads a file
        blobs/DIGEST            the file, once its size and hash are verified
        snapshots/COMMIT/NAME   a link to the blob
        refs/REVISION           the commit that a branch or a tag named

huggingface_hub does the transfer, with Xet, and waits out rate limits. It checks no hash, and ranks load whatever is
in a snapshot, so it does not write there itself.
"""

import hashlib
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import WeakFileLock, tqdm  # type: ignore[attr-defined]
from rich import progress as bars
from rich.console import Console

from crossfeed.core.errors import SetupError, format_bytes

log = logging.getLogger(__name__)

_PARALLEL_FILES = 8
_SERVER_ERROR_RETRY_SECONDS = (1, 2, 4, 8)  # huggingface_hub does not retry a file's GET after a 5xx
_MAX_DAMAGED_DOWNLOADS = 2
_SHA256_DIGITS = 64

ProgressCallback = Callable[[int], None]  # takes the bytes of one file that have arrived so far


class _HubLogHandler(logging.Handler):
    """Gives huggingface_hub's warnings, such as a wait for a rate limit, the format of our own log."""

    def emit(self, record: logging.LogRecord) -> None:
        log.handle(record)


hub.logging.get_logger().handlers = [_HubLogHandler()]
hub.logging.disable_propagation()


class HubUnavailableError(SetupError):
    """The hub gave no answer, as opposed to a refusal."""

    is_transient = True


class RemoteFile(NamedTuple):
    name: str
    size: int
    digest: str  # a large file's SHA-256, or a small file's Git object id

    def matches(self, path: Path) -> bool:
        if not path.exists() or path.stat().st_size != self.size:
            return False
        large = len(self.digest) == _SHA256_DIGITS
        hasher = hashlib.sha256() if large else hashlib.sha1(b"blob %d\0" % self.size)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hasher).hexdigest() == self.digest


def cache_folder(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{model.replace('/', '--')}"


class CachedCommit:
    """One commit of a model in the cache."""

    def __init__(self, model: str, commit: str) -> None:
        self.model = model
        self.commit = commit
        self._root = cache_folder(model)
        self.folder = self._root / "snapshots" / commit

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def check_space(self, files: Sequence[RemoteFile]) -> None:
        needed = sum(max(0, file.size - self._bytes_on_disk(file)) for file in files)
        existing = next(path for path in (self._root, *self._root.parents) if path.exists())
        if needed > (free := shutil.disk_usage(existing).free):
            raise SetupError(
                f"too little disk space for {self.model}: {format_bytes(needed)} remain to be fetched, but "
                f"{self._root.parent} has {format_bytes(free)} free; make room, or set HF_HOME to another disk"
            )

    def fetch(
        self, files: Sequence[RemoteFile], report: Callable[[str, int], None] = lambda name, byte_count: None
    ) -> None:
        """Verifies each file against the hub's size and hash, and downloads those that are missing or damaged."""

        def fetch_file(file: RemoteFile) -> None:
            with hub_errors(self.model, self.commit, file.name):
                if not file.matches(self.folder / file.name):
                    self._store(file, partial(report, file.name))
            report(file.name, file.size)

        # Unlike an executor's, these threads do not delay the exit after Ctrl-C or an error.
        with ThreadPool(_PARALLEL_FILES) as pool:
            for _ in pool.imap_unordered(fetch_file, files):
                pass

    def _store(self, file: RemoteFile, report: ProgressCallback) -> None:
        link, blob = self.folder / file.name, self._blob(file)
        # huggingface_hub takes the same lock for its cache. Ranks that share a volume download each file once.
        lock = self._root.parent / ".locks" / self._root.name / f"{file.digest}.lock"
        for path in (link, blob, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if not file.matches(blob):
                if link.exists() or blob.exists():
                    log.warning("%s is damaged in the cache, and is fetched again", file.name)
                for path in (link, blob):
                    path.unlink(missing_ok=True)
                try:
                    self._download_verified(file, report).replace(blob)
                finally:
                    self._remove_partial(file)
            if link.resolve() != blob.resolve():
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(blob, link.parent))

    def _download_verified(self, file: RemoteFile, report: ProgressCallback) -> Path:
        for _ in range(_MAX_DAMAGED_DOWNLOADS):
            self._remove_partial(file)  # huggingface_hub cannot resume what a killed process left
            if file.matches(staged := self._download(file, report)):
                return staged
            log.warning("%s arrived damaged", file.name)
        raise SetupError(
            f"cannot fetch model {self.model}: {file.name} does not match the hub's size and hash"
        )

    def _download(self, file: RemoteFile, report: ProgressCallback) -> Path:
        pauses = iter(_SERVER_ERROR_RETRY_SECONDS)
        while True:
            try:
                staged = hub.hf_hub_download(
                    self.model,
                    file.name,
                    revision=self.commit,
                    local_dir=self._staging(file),
                    tqdm_class=_tqdm_class(report),
                )
                return Path(staged)
            except errors.HfHubHTTPError as error:
                pause = next(pauses, None)
                if pause is None or error.response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR:
                    raise
                time.sleep(pause)

    def _bytes_on_disk(self, file: RemoteFile) -> int:
        """Counts partial downloads too: another rank is completing them, or they are about to be removed."""
        for path in (self.folder / file.name, self._blob(file)):
            if path.exists():
                return path.stat().st_size
        with suppress(FileNotFoundError):  # another rank has just finished it
            paths = [*self._partial_blobs(file), *self._staging(file).rglob("*.incomplete")]
            return sum(path.stat().st_size for path in paths)
        return file.size

    def _remove_partial(self, file: RemoteFile) -> None:
        """Needs the file's lock."""
        shutil.rmtree(self._staging(file), ignore_errors=True)
        for path in self._partial_blobs(file):
            path.unlink()

    def _blob(self, file: RemoteFile) -> Path:
        return self._root / "blobs" / file.digest

    def _partial_blobs(self, file: RemoteFile) -> list[Path]:
        """What other programs that write this cache leave of an unfinished download."""
        return list(self._root.glob(f"blobs/{file.digest}*.incomplete"))

    def _staging(self, file: RemoteFile) -> Path:
        return self._root / "staging" / file.digest


@contextmanager
def hub_errors(model: str, revision: str, name: str = "its files") -> Iterator[None]:
    """Turns a failure of the hub or of the cache's disk into a SetupError that names the cause."""
    failure = f"cannot fetch model {model}"
    try:
        yield
    except SetupError:
        raise
    except errors.GatedRepoError:
        raise SetupError(f"{failure}: it is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"{failure}: it has no revision {revision!r}") from None
    except errors.RemoteEntryNotFoundError:
        raise SetupError(f"{failure}: the hub lists {name}, but does not have it") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(
            f"unknown model: {model} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from None
    except errors.OfflineModeIsEnabled:
        raise HubUnavailableError(f"{failure}: HF_HUB_OFFLINE is set") from None
    except Exception as error:  # the HTTP library and Xet raise their own, which differ between releases
        if isinstance(error, OSError) and error.errno:
            raise SetupError(f"cannot store {name} in {cache_folder(model)}: {error}") from None
        # For a failed HEAD request, huggingface_hub's own message only says to check the connection.
        cause = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        reason = str(cause or error).strip().partition("\n")[0] or type(error).__name__
        raise HubUnavailableError(f"{failure}: the hub did not supply {name} ({reason})") from None


@contextmanager
def show_progress(total_bytes: int) -> Iterator[Callable[[str, int], None]]:
    """Shows a bar on a terminal, and otherwise logs each tenth. Any thread may report a file's bytes so far."""
    columns = (
        bars.BarColumn(),
        bars.DownloadColumn(True),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    bar = bars.Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty())
    task = bar.add_task("", total=total_bytes)
    lock = threading.Lock()
    bytes_by_file: dict[str, int] = {}
    logged_tenths = 0

    def report(name: str, byte_count: int) -> None:
        nonlocal logged_tenths
        with lock:
            bytes_by_file[name] = byte_count
            done = sum(bytes_by_file.values())
            bar.update(task, completed=done)
            if bar.disable and (tenths := done * 10 // max(total_bytes, 1)) > logged_tenths:
                logged_tenths = tenths
                log.info("%d%% of %s", tenths * 10, format_bytes(total_bytes))

    with bar:
        yield report


def _tqdm_class(report: ProgressCallback) -> type[tqdm]:
    """huggingface_hub's progress hook: a bar that draws nothing, and reports the bytes written to the file."""

    class _ProgressHook(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float = 1) -> None:
            self.n += n
            report(int(self.n))

        def _ignore(self, *arguments: object, **options: object) -> None:
            pass

        # Without these, Xet opens a second bar for its network bytes, which would be reported too.
        update_transfer = set_transfer_postfix_str = _ignore

    return _ProgressHook
