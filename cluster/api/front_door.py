"""Starts and stops a router's two public servers."""

from typing import Self

from crossfeed.cluster.api.grpc_api import start_grpc
from crossfeed.cluster.api.http_api import start_http
from crossfeed.cluster.api.settings import FrontDoorSettings
from crossfeed.cluster.router.backend import Backend, ServedModel
from crossfeed.cluster.router.generation import Generator
from crossfeed.proto.admin_pb2_grpc import AdminServiceServicer


class FrontDoor:
    port: int
    http_port: int

    @classmethod
    async def open(cls, settings: FrontDoorSettings, backend: Backend, admin: AdminServiceServicer) -> Self:
        """Raises SetupError, and then leaves nothing listening."""
        settings.check()
        door = cls()
        door._generator = generator = Generator(backend)
        door._grpc, door.port = await start_grpc(generator, backend, settings.host, settings.port, admin)
        try:
            door._http, door.http_port = await start_http(
                generator, backend, settings.host, settings.http_port
            )
        except BaseException:
            await door._grpc.stop(None)
            raise
        return door

    async def prepare(self, model: ServedModel) -> None:
        await self._generator.prepare(model)

    async def drain(self, seconds: float) -> None:
        await self._grpc.stop(seconds)
        await self._http.cleanup()
