"""Starts and stops a router's two public servers."""

import asyncio
import time
from dataclasses import dataclass
from typing import Self

import grpc
from aiohttp import web

from crossfeed.cluster.router.api.auth import Access
from crossfeed.cluster.router.api.grpc_api import start_grpc
from crossfeed.cluster.router.api.http_api import start_http
from crossfeed.cluster.router.api.request_tracker import RequestTracker
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.api.tls import load_tls
from crossfeed.cluster.router.frontend.backend import Backend, ServedModel
from crossfeed.cluster.router.frontend.generation import Generator
from crossfeed.proto.admin_pb2_grpc import AdminServiceServicer

_NOTICE_SECONDS = 1.0  # for which a draining router still answers gRPC health checks, and takes calls
_LAST_WORDS_SECONDS = 1.0  # for a call that was cut off to send its error


@dataclass
class ApiServer:
    port: int
    http_port: int
    _hall: ServerState
    _grpc: grpc.aio.Server
    _http: web.AppRunner
    _turning_away: asyncio.Task[None] | None = None
    _closing: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, settings: ApiServerSettings, backend: Backend, admin: AdminServiceServicer) -> Self:
        """Raises SetupError, and then leaves nothing listening."""
        settings.check()
        tls = load_tls(settings)
        hall = ServerState(backend, Generator(backend), Access(settings), RequestTracker())
        grpc_server, port = await start_grpc(hall, admin, settings, tls.grpc if tls else None)
        try:
            runner, http_port = await start_http(hall, settings, tls.http if tls else None)
        except BaseException:
            await grpc_server.stop(None)
            raise
        return cls(port, http_port, hall, grpc_server, runner)

    async def prepare(self, model: ServedModel) -> None:
        """Loads its tokenizer, which its first request would otherwise wait for. Raises SetupError."""
        await self._hall.generator.text_sides.of(model)

    async def drain(self, seconds: float) -> None:
        """Stops being ready, gives open calls this long to end, and closes. A second call may shorten the wait.

        Calls that are still open then end with UNAVAILABLE, upon which the SDK resumes them elsewhere.
        """
        deadline, visits = time.monotonic() + seconds, self._hall.visits
        self._hall.draining = True
        await visits.wait_until_idle(min(seconds, _NOTICE_SECONDS))
        # gRPC clients keep their connection until they are told to go.
        grace = seconds + 2 * _LAST_WORDS_SECONDS
        self._turning_away = self._turning_away or asyncio.create_task(self._grpc.stop(grace))
        await visits.wait_until_idle(deadline - time.monotonic())
        self._closing = self._closing or asyncio.create_task(self._close(self._turning_away))
        await asyncio.shield(self._closing)

    async def _close(self, turning_away: asyncio.Task[None]) -> None:
        self._hall.visits.cut_off()
        await asyncio.wait([turning_away], timeout=_LAST_WORDS_SECONDS)
        await self._grpc.stop(None)
        await turning_away
        await self._http.cleanup()
        await self._hall.generator.text_sides.close()
        await self._hall.visits.close()
