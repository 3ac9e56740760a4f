"""Tells routers what the cluster looks like."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from crossfeed.core.network import INTERNAL_GRPC_OPTIONS, LOOPBACK, join_address
from crossfeed.proto.control_pb2 import ClusterView, FetchFilesRequest, FilePiece, RouterReport
from crossfeed.proto.control_pb2_grpc import (
    ControllerServiceServicer,
    add_ControllerServiceServicer_to_server,
)


class Publisher(ControllerServiceServicer):
    def __init__(self) -> None:
        self._view = ClusterView()
        self._changed = threading.Condition()
        self._server = grpc.server(ThreadPoolExecutor(), options=INTERNAL_GRPC_OPTIONS)
        add_ControllerServiceServicer_to_server(self, self._server)
        self.address = join_address(LOOPBACK, self._server.add_insecure_port(join_address(LOOPBACK, 0)))
        self._server.start()

    def publish(self, view: ClusterView) -> None:
        with self._changed:
            self._view = view
            self._changed.notify_all()

    def stop(self) -> None:
        self._server.stop(grace=None).wait()

    def Watch(self, reports: Iterator[RouterReport], context: grpc.ServicerContext) -> Iterator[ClusterView]:
        context.add_callback(self._wake_watchers)
        sent = None
        while context.is_active():
            with self._changed:
                while self._view == sent and context.is_active():
                    self._changed.wait()
                sent = self._view
            yield sent

    def FetchFiles(self, request: FetchFilesRequest, context: grpc.ServicerContext) -> Iterator[FilePiece]:
        raise NotImplementedError

    def _wake_watchers(self) -> None:
        with self._changed:
            self._changed.notify_all()
