"""The router's one stream to a replica."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, Protocol

import grpc

from crossfeed.cluster.router.metrics import ReplicaMeter
from crossfeed.core import wire
from crossfeed.core.errors import ErrorCode
from crossfeed.core.network import INTERNAL_GRPC_OPTIONS
from crossfeed.core.request import Event, Failed, Request
from crossfeed.core.roles import Role
from crossfeed.proto import replica_pb2 as pb
from crossfeed.proto.replica_pb2_grpc import ReplicaServiceStub

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 1.0


class Replica(NamedTuple):
    group: str
    role: Role
    address: str


class Listener(Protocol):
    def on_event(self, link: "Link", event: Event) -> None: ...


class Link:
    """Carries all of this router's requests on the replica. If it breaks, each is told so, as a failure."""

    def __init__(self, name: str, replica: Replica, on_change: Callable[[], None]) -> None:
        self.name, self.replica = name, replica
        self.connected = False
        self.prompt_tokens = 0  # of the requests that this router has there
        self.meter = ReplicaMeter(name, replica.role)
        self._on_change = on_change
        self._requests: dict[int, tuple[Listener, int]] = {}
        self._unsent: asyncio.Queue[pb.Command] = asyncio.Queue()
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
            self._unsent.put_nowait(command)

    async def _keep_connected(self) -> None:
        while True:
            self._disconnect(await self._run_stream())
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _run_stream(self) -> str:
        """Returns why it ended."""
        self._unsent = asyncio.Queue()  # of its own: gRPC may leave the last stream's writer waiting
        async with grpc.aio.insecure_channel(self.replica.address, INTERNAL_GRPC_OPTIONS) as channel:
            try:
                async for update in ReplicaServiceStub(channel).Serve(_in_batches(self._unsent)):
                    self._receive(update)
            except grpc.aio.AioRpcError as error:
                return str(error.details())
            except Exception as error:  # its requests must fail rather than wait forever
                log.exception("could not read an update from %s", self.name)
                return repr(error)
        return "it ended the stream"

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
        message = f"lost replica {self.name}: {cause}"
        log.warning(message)
        for request_id, (listener, _) in list(self._requests.items()):
            listener.on_event(self, Failed(request_id, ErrorCode.UNAVAILABLE, message))
        self._on_change()


async def _in_batches(unsent: asyncio.Queue[pb.Command]) -> AsyncIterator[pb.Commands]:
    while True:
        first = await unsent.get()
        yield pb.Commands(commands=[first, *(unsent.get_nowait() for _ in range(unsent.qsize()))])
