"""Authentication by API key, admin key and client certificate."""

import asyncio
import hashlib
import hmac
import logging
import time
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NoReturn

from crossfeed.cluster.key_file import TenantConfig, read_keys
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.frontend.parent_request import Caller
from crossfeed.core.errors import ErrorCode, RequestError, SetupError
from crossfeed.core.protocol.channels import cluster_token, is_loopback
from crossfeed.core.protocol.tenant import Tenant

_REREAD_SECONDS = 0.5
_SETTLE_SECONDS = 1.0  # a file that changed more recently may be half written
_GRACE_SECONDS = 5.0  # for the last good keys, so that deleting the file still revokes them
_NAME_DIGITS = 12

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
        self._anyone_administers = is_loopback(settings.host) and not (settings.authenticates or self._admin)
        self._shares_cache = settings.share_prefix_cache
        if self._api and self._admin and self._api.seen_at.keys() & self._admin.seen_at.keys():
            raise SetupError(
                "a key is in both --api-key-file and --admin-key-file; the two kinds must differ"
            )
        if self._admin and any(self._admin.tenants.values()):
            raise SetupError("--admin-key-file gives a key a tenant, but only API keys have tenants")

    async def watch(self) -> NoReturn:
        """Rereads the key files for ever, so that keys change without a restart."""
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            for keys in (self._api, self._admin):
                if isinstance(keys, _KeyFile):
                    await asyncio.to_thread(keys.refresh)

    def authenticate(self, permission: Permission, authorization: str, certificate: bytes = b"") -> Caller:
        """Identifies the caller, or raises RequestError unless the Authorization header gives the permission."""
        scheme, _, key = authorization.partition(" ")
        digest = _digest(key.strip() if scheme.lower() == "bearer" else "")
        if self._needs_key(permission):
            self._check_key(permission, digest, bool(authorization))
        if self._api and (config := self._api.tenants.get(digest)):
            # No key has a space, so this is no key's digest.
            return Caller(_digest(f"tenant {config.tenant.name}"), self._shares_cache, *config)
        if self._api:
            # Keyed, or the name in the open metrics would let anyone test guesses at a key offline.
            name = hmac.digest(cluster_token().encode(), digest, "sha256").hex()
            return Caller(digest, self._shares_cache, Tenant(f"key-{name[:_NAME_DIGITS]}"))
        if certificate:
            digest = hashlib.sha256(certificate).digest()
            return Caller(digest, self._shares_cache, Tenant(f"cert-{digest.hex()[:_NAME_DIGITS]}"))
        return Caller(shares_cache=self._shares_cache)

    def _needs_key(self, permission: Permission) -> bool:
        if permission is Permission.ADMINISTER:
            return not self._anyone_administers
        return permission is not Permission.NONE and self._api is not None

    def _check_key(self, permission: Permission, digest: bytes, is_given: bool) -> None:
        is_api, is_admin = (bool(keys and keys.has(digest)) for keys in (self._api, self._admin))
        if not (is_api or is_admin) and (self._api or self._admin):
            problem = (
                "the key is not valid" if is_given else "a key is needed, as 'Authorization: Bearer KEY'"
            )
            raise RequestError(problem, ErrorCode.UNAUTHENTICATED)
        if permission is Permission.INFER and not is_api:
            raise RequestError("this needs an API key, not the admin key", ErrorCode.PERMISSION_DENIED)
        if permission is Permission.ADMINISTER and (is_api or not is_admin):
            problem = (
                "this needs the admin key"
                if self._admin
                else "admin calls need a router with --admin-key-file"
            )
            raise RequestError(problem, ErrorCode.PERMISSION_DENIED)


class _KeyFile:
    """A key file's current keys. A key outlasts a bad or half-written file by a grace period."""

    def __init__(self, path: Path, flag: str) -> None:
        self._path, self._flag = path, flag
        began = time.monotonic()
        self.tenants = self._read()  # by digest
        self.seen_at = dict.fromkeys(self.tenants, began)
        self._listed = set(self.seen_at)  # by the last read

    def has(self, digest: bytes) -> bool:
        """Looks a key up. The time depends neither on which key matches, nor on how much of one does."""
        since, listed = time.monotonic() - _GRACE_SECONDS, self._listed
        valid = (known for known, seen_at in self.seen_at.items() if known in listed or seen_at > since)
        return sum(hmac.compare_digest(digest, known) for known in valid) > 0

    def refresh(self) -> None:
        began = time.monotonic()
        try:
            tenants = self._read()
        except SetupError as error:
            if self._listed:
                _log.error("%s; if that lasts %g s, none of its keys is accepted", error, _GRACE_SECONDS)
            self._listed = set()
            return
        is_settled = False
        with suppress(OSError):
            is_settled = abs(time.time() - self._path.stat().st_mtime) >= _SETTLE_SECONDS
        found = dict.fromkeys(tenants, began)
        self.tenants = tenants if is_settled else tenants | self.tenants
        self.seen_at, self._listed = found if is_settled else self.seen_at | found, set(found)

    def _read(self) -> dict[bytes, TenantConfig | None]:
        try:
            return {_digest(key): tenant for key, tenant in read_keys(self._path).items()}
        except SetupError as error:
            raise SetupError(f"{self._flag}: {error}") from None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
