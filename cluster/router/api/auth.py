"""Authentication by API key and admin key."""

import hashlib
import hmac
import logging
import time
from enum import Enum, auto
from pathlib import Path

from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.core.errors import ErrorCode, RequestError, SetupError
from crossfeed.core.files import read_keys

_REREAD_SECONDS = 1.0

_log = logging.getLogger(__name__)


class Permission(Enum):
    NONE = auto()  # needs no key
    OBSERVE = auto()
    INFER = auto()
    ADMINISTER = auto()


class Authenticator:
    def __init__(self, settings: ApiServerSettings) -> None:
        """Raises SetupError."""
        self._api = settings.api_key_file and _KeyFile(settings.api_key_file, "--api-key-file")
        self._admin = settings.admin_key_file and _KeyFile(settings.admin_key_file, "--admin-key-file")
        self._authenticates = settings.authenticates
        if self._api and self._admin and set(self._api.digests) & set(self._admin.digests):
            raise SetupError(
                "a key is in both --api-key-file and --admin-key-file; the two kinds must differ"
            )

    def check(self, permission: Permission, authorization: str) -> None:
        """Raises RequestError unless the Authorization header's value gives the permission."""
        if permission is Permission.NONE or (self._api is None and permission is not Permission.ADMINISTER):
            return
        if permission is Permission.ADMINISTER and self._admin is None and not self._authenticates:
            return
        scheme, _, key = authorization.partition(" ")
        digest = _digest(key.strip() if scheme.lower() == "bearer" else "")
        is_api, is_admin = (bool(keys and keys.has(digest)) for keys in (self._api, self._admin))
        if not (is_api or is_admin) and (self._api or self._admin):
            problem = (
                "the key is not valid" if authorization else "a key is needed, as 'Authorization: Bearer KEY'"
            )
            raise RequestError(problem, ErrorCode.UNAUTHENTICATED)
        if permission is Permission.INFER and not is_api:
            raise RequestError("this needs an API key, not the admin key", ErrorCode.PERMISSION_DENIED)
        if permission is Permission.ADMINISTER and (is_api or not is_admin):
            problem = (
                "this needs the admin key" if self._admin else "changes need a router with --admin-key-file"
            )
            raise RequestError(problem, ErrorCode.PERMISSION_DENIED)


class _KeyFile:
    """A file with one key on each line. It is read again as it is used, so keys can be changed without a restart."""

    def __init__(self, path: Path, flag: str) -> None:
        self._path, self._flag = path, flag
        self.digests = self._read()
        self._read_at = time.monotonic()

    def has(self, digest: bytes) -> bool:
        """Looks a key up. The time depends neither on which key matches, nor on how much of one does."""
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._refresh()
        return sum(hmac.compare_digest(digest, known) for known in self.digests) > 0

    def _refresh(self) -> None:
        self._read_at = time.monotonic()
        try:
            self.digests = self._read()
        except SetupError as error:
            if self.digests:
                _log.error("%s; until that changes, none of its keys is accepted", error)
            self.digests = []

    def _read(self) -> list[bytes]:
        try:
            return [_digest(key) for key in read_keys(self._path)]
        except SetupError as error:
            raise SetupError(f"{self._flag}: {error}") from None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
