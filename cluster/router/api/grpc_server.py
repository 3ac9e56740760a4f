"""The public gRPC server."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from crossfeed.cluster.router.api import connections, event_stream
from crossfeed.cluster.router.api.grpc_interceptor import RequestInterceptor
from crossfeed.cluster.router.api.grpc_services import InferenceServicer
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.api.sockets import cannot_listen, check_port
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.protocol.channels import join_address
from crossfeed.proto import admin_pb2_grpc, inference_pb2_grpc

_OPTIONS = (
    # By default a second server shares a busy port silently, and takes half of its calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    # gRPC would decompress a request on the event loop, before any budget could refuse it.
    ("grpc.compression_enabled_algorithms_bitset", 1),
    # Or windows would grow until whole requests arrive unread. A request that is being read gets what it needs.
    ("grpc.http2.bdp_probe", 0),
    # By default gRPC starts cancelling calls when 1,000 arrive faster than the loop takes them.
    ("grpc.server.max_pending_requests", 65536),
    ("grpc.server.max_pending_requests_hard_limit", 65536),
    ("grpc.server_max_unrequested_time_in_server", 600),  # seconds
    # The SDK pings, to notice a frozen router.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Our pings keep a waiting stream open through proxies. A client that is slow to answer keeps its stream.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_timeout_ms", 600_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
)

_SERVICES = ("crossfeed.v1.InferenceService", "crossfeed.v1.AdminService")
_WATCH_SECONDS = 0.25

_Context = grpc.aio.ServicerContext[Any, Any]
_Health = health_pb2.HealthCheckResponse


class _HealthService:
    """gRPC health. The server and InferenceService serve when the router is ready, and AdminService until it drains."""

    def __init__(self, state: ServerState) -> None:
        self._state = state

    async def Check(self, request: health_pb2.HealthCheckRequest, context: _Context) -> _Health:
        health = self._health(request.service)
        if health.status == _Health.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return health

    async def List(self, request: object, context: _Context) -> object:
        statuses = {name: self._health(name) for name in ("", *_SERVICES)}
        return health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined]

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: _Context) -> None:
        reported = None
        while True:
            if reported != (reported := self._health(request.service)):
                await context.write(reported)
            await asyncio.sleep(_WATCH_SECONDS)

    def _health(self, service: str) -> _Health:
        if service not in ("", *_SERVICES):
            return _Health(status=_Health.SERVICE_UNKNOWN)
        serving = not self._state.draining if service == _SERVICES[1] else self._state.ready
        return _Health(status=_Health.SERVING if serving else _Health.NOT_SERVING)


async def start_grpc(
    state: ServerState,
    admin: admin_pb2_grpc.AdminServiceServicer,
    settings: ApiServerSettings,
    credentials: grpc.ServerCredentials | None,
) -> tuple[grpc.aio.Server, int]:
    """Returns the running server and its port."""
    check_port(settings.host, settings.port, "--port")
    options = (
        *_OPTIONS,
        ("grpc.max_allowed_incoming_connections", connections.file_limit() // 2),
        ("grpc.max_connection_idle_ms", int(1000 * connections.IDLE_SECONDS)),
        ("grpc.server_handshake_timeout_ms", int(1000 * connections.HANDSHAKE_SECONDS)),
        ("grpc.keepalive_time_ms", int(1000 * event_stream.KEEP_ALIVE_SECONDS)),
    )
    server = grpc.aio.server(options=options, interceptors=[RequestInterceptor(state)])
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceServicer(state), server)  # type: ignore[arg-type]
    admin_pb2_grpc.add_AdminServiceServicer_to_server(admin, server)
    health_pb2_grpc.add_HealthServicer_to_server(_HealthService(state), server)  # type: ignore[arg-type]
    reflection.enable_server_reflection(
        [*_SERVICES, "grpc.health.v1.Health", reflection.SERVICE_NAME], server
    )
    address = join_address(settings.host, settings.port)
    try:
        port = (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )
    except RuntimeError as error:
        raise cannot_listen(settings.host, settings.port, "--port", error) from None
    await server.start()
    return server, port
