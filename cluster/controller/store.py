"""The controller's memory, in Ray's own key-value store: it lasts exactly as long as the groups can."""

import asyncio
import secrets
from typing import NoReturn

from pydantic import BaseModel, ValidationError
from ray.experimental import internal_kv

from crossfeed.cluster.controller.groups.group import GroupRecord
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.controller.threads import in_thread
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role

_NAMESPACE = b"crossfeed"
_BEAT_SECONDS = 1.0
_TAKEOVER_SECONDS = 4.0


class PersistedState(BaseModel):
    version: int = 1
    intent: DesiredState
    started_with: str  # names the deployment that a controller was last given itself, not through `apply`
    groups: list[GroupRecord] = []
    older_releases: list[Release] = []
    next_number: dict[Role, int] = {}


class Superseded(SetupError):
    """Another controller has taken over. The groups are now its own."""


class Store:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._identity = secrets.token_bytes(8)
        self._saved = b""
        self._saving = asyncio.Lock()

    async def take_over(self) -> PersistedState | None:
        """Refuses while another controller is at work on this cluster."""
        if beat := await self._get("lease"):
            await asyncio.sleep(_TAKEOVER_SECONDS)
            if await self._get("lease") not in (beat, None):
                raise SetupError(
                    f"another controller is running the cluster {self._cluster!r} on this Ray; choose another --name"
                )
        await self._beat()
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
            await asyncio.sleep(_BEAT_SECONDS)
            if not (await self._get("lease") or self._identity).startswith(self._identity):
                raise Superseded(f"another controller has taken over the cluster {self._cluster!r}")
            await self._beat()

    async def save(self, memory: PersistedState) -> None:
        # A write goes on in its thread. If a cancel freed the lock, it could land after a later one.
        await asyncio.shield(self._write(memory.model_dump_json().encode()))

    async def give_up(self, forget: bool) -> None:
        for name in ("lease", "memory") if forget else ("lease",):
            await in_thread(lambda: internal_kv._internal_kv_del(self._key(name), namespace=_NAMESPACE))  # noqa: B023

    async def _write(self, content: bytes) -> None:
        async with self._saving:
            if content != self._saved:
                await self._put("memory", content)
                self._saved = content

    async def _beat(self) -> None:
        await self._put("lease", self._identity + secrets.token_bytes(8))

    async def _get(self, name: str) -> bytes | None:
        return await in_thread(lambda: internal_kv._internal_kv_get(self._key(name), namespace=_NAMESPACE))

    async def _put(self, name: str, content: bytes) -> None:
        await in_thread(lambda: internal_kv._internal_kv_put(self._key(name), content, namespace=_NAMESPACE))

    def _key(self, name: str) -> bytes:
        return f"{self._cluster}/{name}".encode()
