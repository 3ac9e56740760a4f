"""The router's one stream to a replica."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Protocol

import grpc

from crossfeed.cluster.router.metrics import ReplicaMeter
from crossfeed.core import wire
from crossfeed.core.errors import ErrorCode
from crossfeed.core.network import INTERNAL_GRPC_OPTIONS
from crossfeed.core.request import Event, Failed, Request
from crossfeed.core.roles import Role
from crossfeed.proto import internal_pb2 as pb
from crossfeed.proto.internal_pb2_grpc import ReplicaServiceStub

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 1.0


class Listener(Protocol):
    def on_event(self, link: "Link", event: Event) -> None: ...


class Link:
    """Carries all of this router's requests on the replica. If it breaks, each is told so, as a failure."""

    def __init__(self, name: str, role: Role, address: str, on_change: Callable[[], None]) -> None:
        self.name, self.role, self.address = name, role, address
        self.connected = False
        self.prompt_tokens = 0  # of the requests that this router has there
        self.meter = ReplicaMeter(name, role)
        self._on_change = on_change
        self._requests: dict[int, tuple[Listener, int]] = {}
        self._unsent: list[pb.Command] = []
        self._has_unsent = asyncio.Event()
        self._task = asyncio.create_task(self._keep_connected())

    @property
    def requests(self) -> int:
        return len(self._requests)

    def submit(self, request: Request, listener: Listener) -> None:
        self._requests[request.id] = (listener, len(request.tokens))
        self.prompt_tokens += len(request.tokens)
        self._send(wire.encode_submit(request))

    def relay(self, request_id: int, handoff: bytes) -> None:
        self._send(pb.Command(request_id=request_id, handoff=handoff))

    def withdraw(self, request_id: int) -> None:
        """Frees whatever the request still holds there. No more of its events are heard."""
        if entry := self._requests.pop(request_id, None):
            self.prompt_tokens -= entry[1]
            self._send(pb.Command(request_id=request_id, cancel=True))

    def close(self) -> None:
        self._task.cancel()
        self._disconnect("it left the cluster")
        self.meter.remove()

    def _send(self, command: pb.Command) -> None:
        if self.connected:
            self._unsent.append(command)
            self._has_unsent.set()

    async def _commands(self) -> AsyncIterator[pb.Commands]:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            commands, self._unsent = self._unsent, []
            yield pb.Commands(commands=commands)

    async def _keep_connected(self) -> None:
        while True:
            cause = "it ended the stream"
            async with grpc.aio.insecure_channel(self.address, INTERNAL_GRPC_OPTIONS) as channel:
                try:
                    async for update in ReplicaServiceStub(channel).Serve(self._commands()):
                        self._receive(update)
                except grpc.aio.AioRpcError as error:
                    cause = str(error.details())
                self._disconnect(cause)
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _receive(self, update: pb.Update) -> None:
        self.meter.record(wire.decode_load(update))
        if not self.connected:
            self.connected = True
            self._on_change()
        for event in wire.decode_events(update):
            if entry := self._requests.get(event.request_id):
                entry[0].on_event(self, event)

    def _disconnect(self, cause: str) -> None:
        if not self.connected:
            return
        self.connected = False
        self._unsent.clear()
        message = f"lost replica {self.name}: {cause}"
        log.warning(message)
        for request_id, (listener, _) in list(self._requests.items()):
            listener.on_event(self, Failed(request_id, ErrorCode.UNAVAILABLE, message))
        self._on_change()
