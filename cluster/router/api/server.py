"""Starts and stops a router's two public servers."""

import asyncio
import time
from dataclasses import dataclass
from typing import Self

import grpc

from crossfeed.cluster.router.api.auth import Authenticator
from crossfeed.cluster.router.api.grpc_server import start_grpc
from crossfeed.cluster.router.api.http_server import HttpServer, start_http
from crossfeed.cluster.router.api.origins import OriginPolicy
from crossfeed.cluster.router.api.request_tracker import RequestTracker
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.api.sockets import load_tls
from crossfeed.cluster.router.frontend.async_llm import AsyncLLM
from crossfeed.cluster.router.frontend.deployments import Deployments
from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.proto.admin_pb2_grpc import AdminServiceServicer

_NOTICE_SECONDS = 1.0  # for which a draining router still answers gRPC health checks, and takes calls
_ABORT_GRACE_SECONDS = 1.0  # for a call that was aborted to send its error


@dataclass
class ApiServer:
    port: int
    http_port: int
    _state: ServerState
    _grpc: grpc.aio.Server
    _http: HttpServer
    _watching_keys: asyncio.Task[None]
    _grpc_stopping: asyncio.Task[None] | None = None
    _closing: asyncio.Task[None] | None = None

    @classmethod
    async def open(
        cls, settings: ApiServerSettings, deployments: Deployments, admin: AdminServiceServicer
    ) -> Self:
        """Starts both servers, or raises SetupError and leaves nothing listening."""
        settings.check()
        tls = load_tls(settings)
        state = ServerState(
            deployments,
            AsyncLLM(deployments),
            Authenticator(settings),
            OriginPolicy(settings),
            RequestTracker(),
        )
        grpc_server, port = await start_grpc(state, admin, settings, tls.grpc if tls else None)
        try:
            http_server = await start_http(state, settings, tls.http if tls else None)
        except BaseException:
            await grpc_server.stop(None)
            raise
        return cls(
            port, http_server.port, state, grpc_server, http_server, asyncio.create_task(state.auth.watch())
        )

    async def prepare(self, model: ServedModel) -> None:
        """Loads a model's tokenizer, which its first request would otherwise wait for. Raises SetupError."""
        await self._state.llm.input_processor(model)

    async def drain(self, seconds: float) -> None:
        """Stops being ready, gives open calls this long to end, and closes. A second call may shorten the wait.

        Calls that are still open then end with UNAVAILABLE, upon which the SDK resumes them elsewhere.
        """
        deadline, tracker = time.monotonic() + seconds, self._state.tracker
        self._state.draining = True
        await tracker.wait_until_idle(min(seconds, _NOTICE_SECONDS))
        # gRPC clients keep their connection until they are told to go.
        grace = seconds + 2 * _ABORT_GRACE_SECONDS
        self._grpc_stopping = self._grpc_stopping or asyncio.create_task(self._grpc.stop(grace))
        await tracker.wait_until_idle(deadline - time.monotonic())
        self._closing = self._closing or asyncio.create_task(self._close(self._grpc_stopping))
        await asyncio.shield(self._closing)

    async def _close(self, grpc_stopping: asyncio.Task[None]) -> None:
        self._state.tracker.abort_all()
        await asyncio.wait([grpc_stopping], timeout=_ABORT_GRACE_SECONDS)
        await self._grpc.stop(None)
        await grpc_stopping
        await self._http.close()
        self._watching_keys.cancel()
        await self._state.llm.close()
        await self._state.tracker.close()
