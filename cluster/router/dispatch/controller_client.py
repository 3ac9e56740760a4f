"""The router's connection to one controller. While that is away, the router goes on with what it knows."""

import asyncio
import copy
import logging
import secrets
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import grpc

from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.cluster.router.dispatch.view import read_model
from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.cluster.signals import run_until_first_completes
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.channels import INTERNAL_GRPC_OPTIONS, token_metadata
from crossfeed.proto import control_pb2 as pb
from crossfeed.proto.admin_pb2_grpc import AdminServiceStub
from crossfeed.proto.control_pb2_grpc import ControllerServiceStub

log = logging.getLogger(__name__)

_REPORT_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_MAX_FETCH_BACKOFF_SECONDS = 10.0
_OPTIONS = (
    *INTERNAL_GRPC_OPTIONS,
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A controller whose machine has vanished closes no connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class ControllerClient:
    def __init__(self, dispatcher: Dispatcher, is_only: bool = True) -> None:
        """If the router's only controller refuses it, the router exits. Otherwise it goes on with the others."""
        self._is_only = is_only
        self.has_tried = False  # whether it has had a view, or failed to get one
        self.admin: Any = None  # the controller's AdminService, while it is connected
        self.view = pb.ClusterView()
        self._dispatcher = dispatcher
        self._files = tempfile.TemporaryDirectory(prefix="crossfeed-router-")
        self._folders: dict[str, Path] = {}  # of the models that are prepared
        self._unusable: dict[str, str] = {}  # the warning for each model that could not be prepared

    async def follow(self, address: str, prepare: Callable[[ServedModel], Awaitable[None]]) -> NoReturn:
        """Applies the controller's views for ever, reconnecting as needed. `prepare` is called for each new model."""
        self._prepare = prepare
        with self._files:
            async with grpc.aio.insecure_channel(address, _OPTIONS) as channel:
                last_error = ""
                while True:
                    try:
                        await self._watch(channel)
                    except grpc.aio.AioRpcError as error:
                        if error.code() is grpc.StatusCode.UNAUTHENTICATED and self._is_only:
                            raise SetupError(
                                f"the controller at {address} refuses this router: {error.details()}"
                            ) from None
                        if self.admin or not last_error:
                            log.warning(
                                "No controller at %s: %s", address, last_error := str(error.details())
                            )
                    self.admin, self.has_tried = None, True
                    self.view.status.controller.connected = False
                    self._dispatcher.update(self.view)
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _watch(self, channel: grpc.aio.Channel) -> None:
        controller = ControllerServiceStub(channel)
        call = controller.Watch(metadata=token_metadata())
        updated, latest = asyncio.Event(), pb.ClusterView()

        async def listen() -> None:
            async for view in call:
                for model in view.models:
                    if model.id not in self._folders and model.id not in self._unusable:
                        await self._fetch(model, controller)
                latest.CopyFrom(view)
                self._apply(view)
                self.admin, self.has_tried = AdminServiceStub(channel), True
                updated.set()

        async def fetch_again() -> None:
            seconds = _RETRY_SECONDS
            while True:
                await asyncio.sleep(seconds)
                failed = [copy.copy(model) for model in latest.models if model.id in self._unusable]
                seconds = min(2 * seconds, _MAX_FETCH_BACKOFF_SECONDS) if failed else _RETRY_SECONDS
                for model in failed:
                    await self._fetch(model, controller)
                    self._apply(copy.copy(latest))

        try:
            await run_until_first_completes(listen(), fetch_again(), self._report(call, updated))
        finally:
            call.cancel()

    def _apply(self, view: pb.ClusterView) -> None:
        """Applies a view, without any model whose files this router cannot use, so that the others are served."""
        for model in list(view.models):
            if model.id in self._unusable:
                view.status.warnings.append(self._unusable[model.id])
                view.models.remove(model)
            else:
                model.folder = str(self._folders[model.id])
        self.view = view
        self._dispatcher.update(view)

    async def _fetch(self, model: pb.ServedModel, controller: Any) -> None:
        """Fetches and loads a model's tokenizer, or marks the model as unusable for now."""
        folder = Path(self._files.name, secrets.token_hex(8))
        try:
            await asyncio.to_thread(folder.mkdir, parents=True)
            async for piece in controller.FetchFiles(
                pb.FetchFilesRequest(model=model.id), metadata=token_metadata()
            ):
                await asyncio.to_thread(_append, folder, piece)
            await self._prepare(replace(read_model(model), folder=folder))
        except (SetupError, OSError, grpc.aio.AioRpcError) as error:
            cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            self._unusable[model.id] = f"this router cannot serve {model.names[0]}: {cause}"
            log.error("%s; it will try again", self._unusable[model.id])
            shutil.rmtree(folder, ignore_errors=True)
        else:
            self._folders[model.id] = folder
            self._unusable.pop(model.id, None)

    async def _report(self, call: Any, updated: asyncio.Event) -> None:
        loop, dispatcher = asyncio.get_running_loop(), self._dispatcher
        await updated.wait()
        due = loop.time()
        while not call.done():
            updated.clear()
            report = pb.RouterReport(version=self.view.version, requests=dispatcher.requests_by_model())
            if loop.time() >= due:
                report.traffic.CopyFrom(pb.Traffic(**dispatcher.take_traffic()._asdict()))
                due = loop.time() + _REPORT_SECONDS
            with suppress(asyncio.InvalidStateError, grpc.aio.InternalError):  # the listener hears why
                await call.write(report)
            with suppress(TimeoutError):
                async with asyncio.timeout(due - loop.time()):
                    await updated.wait()
        await asyncio.Future()


def _append(folder: Path, piece: pb.FilePiece) -> None:
    path = folder.joinpath(*(part for part in piece.name.split("/") if part != ".."))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(piece.content)
