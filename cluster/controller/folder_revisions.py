"""The revision of a model folder, which stays while its files' bytes do."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from crossfeed.cluster.planning.engine_spec import digest
from crossfeed.core.tiktoken_vocabulary import TIKTOKEN_FILE

ROUTER_FILES = ("*.json", "*.jinja", "*_templates/*.jinja", "encoding/encoding_*.py", TIKTOKEN_FILE)
_PATTERNS = ("*.safetensors", *ROUTER_FILES)


class FileVersion(NamedTuple):
    size: int
    mtime_ns: int
    sha256: str = ""  # empty until it has been hashed


Manifest = dict[str, FileVersion]  # by path within the folder


class FolderRevisions:
    """A revision is named by its files' sizes and times, since hashing them first would delay a start by minutes.

    They are hashed afterwards. A file whose time has changed is then hashed again, and compared. The methods block.
    """

    def __init__(self) -> None:
        self.manifests: dict[str, Manifest] = {}  # by `manifest_key`
        self._hashed: dict[Path, FileVersion] = {}  # the last version of each file

    def revision(self, folder: Path, current: str | None = None) -> str:
        """Returns `current` if the folder still has that revision's bytes, and otherwise a new revision."""
        files = _stat_files(folder)
        if current and self._has_same_bytes(folder, files, self.manifests.get(manifest_key(folder, current))):
            return current
        revision = digest([(name, file.size, file.mtime_ns) for name, file in files.items()])
        self.manifests.setdefault(manifest_key(folder, revision), files)
        return revision

    def hash_next(self, folder: Path, revision: str) -> bool:
        """Hashes one of the revision's files that is unchanged and has no hash yet. Returns False if there is none."""
        manifest = self.manifests.get(manifest_key(folder, revision), {})
        for name, file in manifest.items():
            if not file.sha256 and (sha256 := self._hash(folder / name, file)):
                manifest[name] = file._replace(sha256=sha256)
                return True
        return False

    def retain(self, revisions: Collection[tuple[Path, str]]) -> None:
        """Forgets all other folders and revisions. Does not block."""
        for key in self.manifests.keys() - {manifest_key(*each) for each in revisions}:
            del self.manifests[key]
        folders = {folder for folder, _ in revisions}
        self._hashed = {
            path: file for path, file in self._hashed.copy().items() if not folders.isdisjoint(path.parents)
        }

    def _has_same_bytes(self, folder: Path, files: Manifest, known: Manifest | None) -> bool:
        if known is None or known.keys() != files.keys():
            return False
        touched = [name for name, file in files.items() if file[:2] != known[name][:2]]
        if any(files[name].size != known[name].size or not known[name].sha256 for name in touched):
            return False
        for name in touched:
            if self._hash(folder / name, files[name]) != known[name].sha256:
                return False
            known[name] = known[name]._replace(mtime_ns=files[name].mtime_ns)
        return True

    def _hash(self, path: Path, version: FileVersion) -> str:
        """The file's SHA-256. Empty unless it is that version, both before and after it is read."""
        if (known := self._hashed.get(path)) and known[:2] == version[:2]:
            return known.sha256
        if _stat(path)[:2] == version[:2]:
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            if _stat(path)[:2] == version[:2]:
                self._hashed[path] = version._replace(sha256=sha256)
                return sha256
        return ""


def manifest_key(folder: Path, revision: str) -> str:
    return f"{folder}@{revision}"


def _stat_files(folder: Path) -> Manifest:
    paths = sorted(path for each in _PATTERNS for path in folder.glob(each))
    return {str(path.relative_to(folder)): _stat(path) for path in paths}


def _stat(path: Path) -> FileVersion:
    status = path.stat()
    return FileVersion(status.st_size, status.st_mtime_ns)
