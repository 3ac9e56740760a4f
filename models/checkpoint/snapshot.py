"""One commit of a model in the Hugging Face cache, laid out so that other programs share its files.

    models--OWNER--NAME/
        blobs/DIGEST              a whole, verified file
        blobs/DIGEST.incomplete   its beginning
        snapshots/COMMIT/NAME     a link to the blob
        refs/REVISION             the commit that a branch or a tag named

huggingface_hub's own download starts a file afresh in each process, and does not check its hash.
"""

import logging
import os
import shutil
import time
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from crossfeed.core.errors import SetupError, format_bytes
from crossfeed.models.checkpoint.progress import ProgressCallback
from crossfeed.models.checkpoint.remote import HubUnavailable, RemoteFile, read_file

log = logging.getLogger(__name__)

_PARALLEL_FILES = 8
_RETRY_SECONDS = (1, 2, 4, 8)  # after each attempt in a row that brought no byte
_FETCHES_OF_A_DAMAGED_FILE = 2


def cache_folder(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{model.replace('/', '--')}"


class Snapshot:
    def __init__(self, model: str, commit: str) -> None:
        self.model = model
        self.commit = commit
        self._root = cache_folder(model)
        self.folder = self._root / "snapshots" / commit

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def check_space(self, files: Sequence[RemoteFile]) -> None:
        needed = sum(max(0, file.size - self._bytes_held(file)) for file in files)
        free = shutil.disk_usage(
            next(path for path in (self._root, *self._root.parents) if path.exists())
        ).free
        if needed > free:
            raise SetupError(
                f"too little disk space for {self.model}: {format_bytes(needed)} remain to be fetched, but "
                f"{self._root.parent} has {format_bytes(free)} free; make room, or set HF_HOME to another disk"
            )

    def fetch(self, files: Sequence[RemoteFile], report: ProgressCallback) -> None:
        """Afterwards each file is there, and has the hub's size and hash."""
        # Unlike an executor's, these threads do not delay the exit after Ctrl-C or an error.
        with ThreadPool(_PARALLEL_FILES) as pool:
            for _ in pool.imap_unordered(lambda file: self._ensure(file, report), files):
                pass

    def _ensure(self, file: RemoteFile, report: ProgressCallback) -> None:
        try:
            if not (self.has(file.name) and file.matches(self.folder / file.name)):
                self._replace(file, report)
        except OSError as error:
            raise SetupError(f"cannot store {file.name} in {self._root}: {error.strerror}") from None
        report(file.name, file.size)

    def _replace(self, file: RemoteFile, report: ProgressCallback) -> None:
        link, blob = self.folder / file.name, self._blob(file)
        # huggingface_hub takes the same lock. Ranks that share a disk then fetch each file once.
        lock = self._root.parent / ".locks" / self._root.name / f"{file.digest}.lock"
        for path in (link, blob, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if blob.exists() and not file.matches(blob):
                log.warning("%s is damaged in the cache, and is fetched again", file.name)
                blob.unlink()
            if not blob.exists():
                self._receive_intact(file, report).replace(blob)
            if link.resolve() != blob.resolve():
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(blob, link.parent))

    def _receive_intact(self, file: RemoteFile, report: ProgressCallback) -> Path:
        partial = self._partial(file)
        for _ in range(_FETCHES_OF_A_DAMAGED_FILE):
            self._receive(file, report)
            if file.matches(partial):
                return partial
            log.warning("%s arrived damaged", file.name)
            partial.unlink()
        raise SetupError(
            f"cannot fetch model {self.model}: {file.name} does not match the hub's size and hash"
        )

    def _receive(self, file: RemoteFile, report: ProgressCallback) -> None:
        """Appends what the partial file lacks, over as many connections as that takes."""
        pauses = iter(_RETRY_SECONDS)
        with self._partial(file).open("ab") as partial:
            while (start := partial.tell()) < file.size:
                try:
                    for chunk in read_file(self.model, self.commit, file.name, start):
                        partial.write(chunk)
                        report(file.name, partial.tell())
                    return
                except HubUnavailable as error:
                    if partial.tell() > start:
                        pauses = iter(_RETRY_SECONDS)
                    elif (pause := next(pauses, None)) is not None:
                        time.sleep(pause)
                    else:
                        raise HubUnavailable(
                            f"{error}; what has arrived is kept for the next attempt"
                        ) from None

    def _bytes_held(self, file: RemoteFile) -> int:
        for path in (self.folder / file.name, self._blob(file), self._partial(file)):
            if path.exists():
                return path.stat().st_size
        return 0

    def _blob(self, file: RemoteFile) -> Path:
        return self._root / "blobs" / file.digest

    def _partial(self, file: RemoteFile) -> Path:
        return self._blob(file).with_suffix(".incomplete")
