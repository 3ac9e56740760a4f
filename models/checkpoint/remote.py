"""What the hub says about a model, and the bytes of its files."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from crossfeed.core.errors import SetupError

_SHA256_DIGITS = 64


class HubUnavailable(SetupError):
    """The hub did not answer, or not to the end. Asking again may help."""


class RemoteFile(NamedTuple):
    name: str
    size: int
    digest: str  # a large file's SHA-256, or a small file's Git object id

    def matches(self, path: Path) -> bool:
        if path.stat().st_size != self.size:
            return False
        large = len(self.digest) == _SHA256_DIGITS
        hasher = hashlib.sha256() if large else hashlib.sha1(b"blob %d\0" % self.size)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hasher).hexdigest() == self.digest


def resolve(model: str, revision: str) -> str:
    """The commit that a branch or a tag names now."""
    with _explained(model, revision):
        info = hub.HfApi().model_info(model, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return _hexadecimal(info.sha)


def list_files(model: str, commit: str) -> dict[str, RemoteFile]:
    from huggingface_hub.hf_api import RepoFile  # slow to import, and a rank seldom asks the hub

    with _explained(model, commit):
        return {
            entry.path: RemoteFile(
                entry.path, entry.size, _hexadecimal(entry.lfs.sha256 if entry.lfs else entry.blob_id)
            )
            for entry in hub.HfApi().list_repo_tree(model, revision=commit, recursive=True)
            if isinstance(entry, RepoFile) and not {"", ".."} & set(entry.path.split("/"))
        }


def read_file(model: str, commit: str, name: str, start: int) -> Iterator[bytes]:
    """The file's bytes from `start` on."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    url, timeout = hub.hf_hub_url(model, name, revision=commit), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        _explained(model, commit),
        hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response,
    ):
        if response.status_code == HTTPStatus.NOT_FOUND:
            raise SetupError(f"cannot fetch model {model}: the hub lists {name}, but does not have it")
        hub.hf_raise_for_status(response)
        # A mirror may ignore the range, and send the whole file.
        unwanted = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
        for chunk in response.iter_bytes():
            yield chunk[unwanted:]
            unwanted = max(0, unwanted - len(chunk))


def _hexadecimal(digest: str | None) -> str:
    """It will be a file's name in the cache."""
    if digest is None or not re.fullmatch("[0-9a-f]{40,64}", digest):
        raise ValueError(f"{digest!r} is not a hash")
    return digest


@contextmanager
def _explained(model: str, revision: str) -> Iterator[None]:
    failure = f"cannot fetch model {model}"
    try:
        yield
    except SetupError:
        raise
    except errors.GatedRepoError:
        raise SetupError(f"{failure}: it is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"{failure}: it has no revision {revision!r}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(
            f"unknown model: {model} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from None
    except errors.OfflineModeIsEnabled:
        raise HubUnavailable(f"{failure}: HF_HUB_OFFLINE is set") from None
    except (
        Exception
    ) as error:  # the HTTP library, and so its errors, differ between releases of the hub's client
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise HubUnavailable(f"{failure}: the hub did not supply it ({cause})") from None
