"""The public AdminService. A router knows the status itself, and passes changes on to the controller."""

from typing import Any, Protocol

import grpc

from crossfeed.cluster.router.frontend.backend import Backend
from crossfeed.core.protocol.channels import token_metadata
from crossfeed.proto import admin_pb2 as pb
from crossfeed.proto.admin_pb2_grpc import AdminServiceServicer

_Context = grpc.aio.ServicerContext[Any, Any]


class ControllerLink(Protocol):
    admin: Any  # the controller's AdminService, or None while it is away


class AdminServicer(AdminServiceServicer):
    def __init__(self, backend: Backend, controller: ControllerLink | None = None) -> None:
        self._backend, self._controller = backend, controller

    async def GetStatus(self, request: pb.GetStatusRequest, context: _Context) -> pb.GetStatusResponse:
        return self._backend.status()

    async def GetProfile(self, request: pb.GetProfileRequest, context: _Context) -> Any:
        return await self._forward("GetProfile", request, context)

    async def Scale(self, request: pb.ScaleRequest, context: _Context) -> Any:
        return await self._forward("Scale", request, context)

    async def Drain(self, request: pb.DrainRequest, context: _Context) -> Any:
        return await self._forward("Drain", request, context)

    async def Switch(self, request: pb.SwitchRequest, context: _Context) -> Any:
        return await self._forward("Switch", request, context)

    async def Apply(self, request: pb.ApplyRequest, context: _Context) -> Any:
        return await self._forward("Apply", request, context)

    async def _forward(self, method: str, request: object, context: _Context) -> Any:
        if not (self._controller and self._controller.admin):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this router cannot reach the controller")
        try:
            return await getattr(self._controller.admin, method)(request, metadata=token_metadata())
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details() or "")
