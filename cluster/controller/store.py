"""The controller's lease and persisted state, in Ray's internal key-value store, which lasts as long as the groups."""

import asyncio
import secrets
from typing import Annotated, NoReturn

from pydantic import BaseModel, Field, ValidationError
from ray.experimental import internal_kv

from crossfeed.cluster.controller.folder_revisions import Manifest
from crossfeed.cluster.controller.groups.group import GroupRecord
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.ray_utils import in_thread
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role

_NAMESPACE = b"crossfeed"
_LEASE_RENEWAL_SECONDS = 1.0
_LEASE_SECONDS = 4.0


class PersistedState(BaseModel, populate_by_name=True):
    version: int = 1
    desired: Annotated[DesiredState, Field(alias="intent")]
    started_with: str  # digest of the last deployment from the command line or file, not from `apply`
    groups: list[GroupRecord] = []
    older_releases: list[Release] = []
    next_number: dict[Role, int] = {}
    model_files: dict[str, Manifest] = {}  # of the releases' folders


class LeaseLost(SetupError):
    """Another controller has taken the lease, and with it the groups."""


class StateStore:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._identity = secrets.token_bytes(8)
        self._saved = b""
        self._saving = asyncio.Lock()

    async def acquire_lease(self) -> PersistedState | None:
        """Takes the lease and returns the stored state. Raises SetupError while another controller renews the lease."""
        if lease := await self._get("lease"):
            await asyncio.sleep(_LEASE_SECONDS)
            if await self._get("lease") not in (lease, None):
                raise SetupError(
                    f"another controller is running the cluster {self._cluster!r} on this Ray; choose another --name"
                )
        await self._renew_lease()
        try:
            return (
                PersistedState.model_validate_json(stored) if (stored := await self._get("memory")) else None
            )
        except ValidationError as error:
            raise SetupError(
                f"the cluster {self._cluster!r} was started by a newer release of Crossfeed: {error}"
            ) from None

    async def hold_lease(self) -> NoReturn:
        while True:
            await asyncio.sleep(_LEASE_RENEWAL_SECONDS)
            if not (await self._get("lease") or self._identity).startswith(self._identity):
                raise LeaseLost(f"another controller has taken over the cluster {self._cluster!r}")
            await self._renew_lease()

    async def save(self, state: PersistedState) -> None:
        # A write goes on in its thread. If a cancel freed the lock, it could land after a later one.
        await asyncio.shield(self._write(state.model_dump_json(by_alias=True).encode()))

    async def release_lease(self, delete_state: bool) -> None:
        for name in ("lease", "memory") if delete_state else ("lease",):
            await in_thread(lambda: internal_kv._internal_kv_del(self._key(name), namespace=_NAMESPACE))  # noqa: B023

    async def _write(self, content: bytes) -> None:
        async with self._saving:
            if content != self._saved:
                await self._put("memory", content)
                self._saved = content

    async def _renew_lease(self) -> None:
        await self._put("lease", self._identity + secrets.token_bytes(8))

    async def _get(self, name: str) -> bytes | None:
        return await in_thread(lambda: internal_kv._internal_kv_get(self._key(name), namespace=_NAMESPACE))

    async def _put(self, name: str, content: bytes) -> None:
        await in_thread(lambda: internal_kv._internal_kv_put(self._key(name), content, namespace=_NAMESPACE))

    def _key(self, name: str) -> bytes:
        return f"{self._cluster}/{name}".encode()
