"""A controller's life on a Ray that has been started or joined: it takes over, listens, and lets go."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import grpc

from crossfeed.cluster.controller.admin import Admin
from crossfeed.cluster.controller.controller import Controller
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.store import PersistedState, Store, Superseded
from crossfeed.cluster.controller.threads import in_thread
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engine_spec import EngineSpec, digest, resolve_spec
from crossfeed.cluster.planning.model_resolver import ModelResolver
from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.protocol.channels import INTERNAL_GRPC_OPTIONS, TOKEN_VARIABLE, has_token, join_address
from crossfeed.proto.admin_pb2_grpc import add_AdminServiceServicer_to_server
from crossfeed.proto.control_pb2_grpc import add_ControllerServiceServicer_to_server

log = logging.getLogger(__name__)

_WATCH_SECONDS = 2.0
_PARTING_SECONDS = 10.0


class Service(NamedTuple):
    controller: Controller
    admin: Admin
    address: str

    async def run(self) -> NoReturn:
        try:
            await self.controller.run()
        except* SetupError as errors:
            raise errors.exceptions[0] from None
        raise AssertionError

    async def offer(self, deployment: Deployment) -> None:
        """The controller's own deployment wins over `scale` and `apply` only when it has changed."""
        controller = self.controller
        if (name := _name_of(deployment)) != controller.started_with:
            try:
                await self.admin.apply(deployment)
                controller.started_with = name
            except SetupError as error:
                self._refuse(error)
                return
        controller.warnings.pop("file", None)

    async def watch(self, file: Path, load: Callable[[], Deployment]) -> NoReturn:
        """Applies the file whenever it changes, as a mounted ConfigMap does."""
        seen = None
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with suppress(OSError):  # it is being replaced
                if (content := await asyncio.to_thread(file.read_bytes)) != seen:
                    seen = content
                    try:
                        await self.offer(load())
                    except SetupError as error:
                        self._refuse(error)

    def _refuse(self, error: SetupError) -> None:
        self.controller.warnings["file"] = warning = (
            f"the controller's deployment file was refused, and the one before it stays: {error}"
        )
        log.error("%s", warning)


@asynccontextmanager
async def controlling(
    cluster: str,
    deployment: Deployment,
    library: ModelResolver,
    host: str,
    port: int,
    *,
    stop_groups: bool,
    fetched: EngineSpec | None = None,
) -> AsyncIterator[Service]:
    """Adopts the cluster of that name if there is one. Without `stop_groups`, they go on serving afterwards."""
    server = grpc.aio.server(options=INTERNAL_GRPC_OPTIONS, interceptors=[_Gate()])
    try:
        address = join_address(host, server.add_insecure_port(join_address(host, port)))
    except RuntimeError:
        raise SetupError(f"the controller cannot listen on {join_address(host, port)}") from None
    store = Store(cluster)
    if not (memory := await store.take_over()):
        intent = DesiredState.first(await library.resolve(deployment, fetched))
        memory = PersistedState(intent=intent, started_with=_name_of(deployment))
    await in_thread(lambda: _fetch_missing_files(memory))
    controller = Controller(cluster, library, store, memory)
    service = Service(controller, Admin(controller, library), address)
    superseded = False
    try:
        await controller.roster.adopt(memory.groups)
        controller.step()  # so that the first view which a router hears has the adopted groups
        add_ControllerServiceServicer_to_server(controller.publisher, server)
        add_AdminServiceServicer_to_server(service.admin, server)
        await server.start()
        await service.offer(deployment)
        yield service
    except Superseded:
        superseded = True
        raise
    finally:
        await server.stop(None)
        with suppress(TimeoutError):  # Ray's head may be gone
            async with asyncio.timeout(_PARTING_SECONDS):
                await controller.roster.close(stop_groups and not superseded)
                if not superseded:
                    await controller.save()
                    await store.give_up(forget=stop_groups)


def _fetch_missing_files(memory: PersistedState) -> None:
    """Routers get the tokenizer from the controller, which may have been restarted with an empty disk."""
    intent = memory.intent
    for release in (*(each.release for each in (intent, intent.fallback) if each), *memory.older_releases):
        if release.facts.commit and not release.facts.folder.is_dir():
            resolve_spec(release.pinned)


def _name_of(deployment: Deployment) -> str:
    return digest(deployment.model_dump(mode="json", exclude_defaults=True))


class _Gate(grpc.aio.ServerInterceptor):
    """Demands the cluster's token, and turns a refusal into its status."""

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if not has_token(handler_call_details.invocation_metadata):
            return grpc.stream_stream_rpc_method_handler(_turn_away)
        handler = await continuation(handler_call_details)
        if handler is None or handler.unary_unary is None:
            return handler

        async def answer(request: object, context: grpc.aio.ServicerContext[Any, Any]) -> object:
            try:
                return await handler.unary_unary(request, context)
            except RequestError as error:
                await context.abort(grpc.StatusCode[error.code], str(error)[:2000])

        return handler._replace(unary_unary=answer)


async def _turn_away(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{TOKEN_VARIABLE} is not the controller's")
