"""The public AdminService."""

from crossfeed.cluster.router.backend import Backend
from crossfeed.proto import admin_pb2, admin_pb2_grpc


class Admin(admin_pb2_grpc.AdminServiceServicer):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def GetStatus(
        self, request: admin_pb2.GetStatusRequest, context: object
    ) -> admin_pb2.GetStatusResponse:
        return self._backend.status()
