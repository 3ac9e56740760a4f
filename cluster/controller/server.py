"""The controller's gRPC server, and its lifetime on a running Ray: take the lease, serve, release the lease."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import grpc

from crossfeed.cluster.controller.admin import ControllerAdmin
from crossfeed.cluster.controller.control_loop import Controller
from crossfeed.cluster.controller.model_resolver import ModelResolver
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.store import LeaseLost, PersistedState, StateStore
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engine_spec import EngineSpec, digest
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.cluster.ray_utils import in_thread
from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.protocol.channels import (
    INTERNAL_GRPC_OPTIONS,
    TOKEN_VARIABLE,
    has_cluster_token,
    join_address,
)
from crossfeed.proto.admin_pb2_grpc import add_AdminServiceServicer_to_server
from crossfeed.proto.control_pb2_grpc import add_ControllerServiceServicer_to_server

log = logging.getLogger(__name__)

_WATCH_SECONDS = 2.0
_SHUTDOWN_SECONDS = 10.0


class ControllerServer(NamedTuple):
    controller: Controller
    admin: ControllerAdmin
    address: str

    async def apply_if_changed(self, deployment: Deployment) -> None:
        """Applies the deployment from the command line or file if it has changed. Otherwise admin changes stay."""
        controller = self.controller
        if (name := _digest_of(deployment)) != controller.started_with:
            try:
                await self.admin.apply(deployment)
                controller.started_with = name
            except SetupError as error:
                self._refuse(error)
                return
        controller.warnings.pop("file", None)

    async def watch_file(self, file: Path, load: Callable[[], Deployment]) -> NoReturn:
        """Applies the file whenever it changes, as a mounted ConfigMap does."""
        seen = None
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with suppress(OSError):  # it is being replaced
                if (content := await asyncio.to_thread(file.read_bytes)) != seen:
                    seen = content
                    try:
                        await self.apply_if_changed(load())
                    except SetupError as error:
                        self._refuse(error)

    def _refuse(self, error: SetupError) -> None:
        self.controller.warnings["file"] = warning = (
            f"the controller's deployment file was refused, and the one before it stays: {error}"
        )
        log.error("%s", warning)


@asynccontextmanager
async def start_controller_server(
    cluster: str,
    deployment: Deployment,
    resolver: ModelResolver,
    host: str,
    port: int,
    *,
    stop_groups: bool,
    fetched_spec: EngineSpec | None = None,
) -> AsyncIterator[ControllerServer]:
    """Starts a controller, and adopts the named cluster if it exists. Without `stop_groups`, the groups outlive it."""
    server = grpc.aio.server(options=INTERNAL_GRPC_OPTIONS, interceptors=[_ControllerInterceptor()])
    try:
        address = join_address(host, server.add_insecure_port(join_address(host, port)))
    except RuntimeError:
        raise SetupError(f"the controller cannot listen on {join_address(host, port)}") from None
    store = StateStore(cluster)
    if not (state := await store.acquire_lease()):
        desired = DesiredState.first(await resolver.resolve(deployment, fetched_spec))
        state = PersistedState(desired=desired, started_with=_digest_of(deployment))
    await in_thread(lambda: _fetch_missing_files(state))
    resolver.revisions.manifests.update(state.model_files)
    controller = Controller(cluster, resolver, store, state)
    controller_server = ControllerServer(controller, ControllerAdmin(controller, resolver), address)
    lease_lost = False
    try:
        await controller.manager.adopt(state.groups)
        controller.step()  # so that a router's first view has the adopted groups
        add_ControllerServiceServicer_to_server(controller.publisher, server)
        add_AdminServiceServicer_to_server(controller_server.admin, server)
        await server.start()
        await controller_server.apply_if_changed(deployment)
        yield controller_server
    except LeaseLost:
        lease_lost = True
        raise
    finally:
        await server.stop(None)
        with suppress(TimeoutError):  # Ray's head may be gone
            async with asyncio.timeout(_SHUTDOWN_SECONDS):
                await controller.manager.close(stop_groups and not lease_lost)
                if not lease_lost:
                    await controller.save()
                    await store.release_lease(delete_state=stop_groups)


def _fetch_missing_files(state: PersistedState) -> None:
    """Fetches the tokenizers that routers will ask for. A restarted controller may have an empty disk."""
    desired = state.desired
    for release in (*(each.release for each in (desired, desired.fallback) if each), *state.older_releases):
        if release.facts.commit and not release.facts.folder.is_dir():
            resolve_spec(release.pinned)  # fetches all but the weights


def _digest_of(deployment: Deployment) -> str:
    return digest(deployment.model_dump(mode="json", exclude_defaults=True))


class _ControllerInterceptor(grpc.aio.ServerInterceptor):
    """Requires the cluster token, and turns a RequestError into its gRPC status."""

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if not has_cluster_token(handler_call_details.invocation_metadata):
            return grpc.stream_stream_rpc_method_handler(_unauthenticated)
        handler = await continuation(handler_call_details)
        if handler is None or handler.unary_unary is None:
            return handler

        async def handle(request: object, context: grpc.aio.ServicerContext[Any, Any]) -> object:
            try:
                return await handler.unary_unary(request, context)
            except RequestError as error:
                await context.abort(grpc.StatusCode[error.code], str(error)[:2000])

        return handler._replace(unary_unary=handle)


async def _unauthenticated(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{TOKEN_VARIABLE} is not the controller's")
