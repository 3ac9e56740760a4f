"""A replica's gRPC server: the only way in for routers, and for its peers' wake-up calls."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

import grpc
import uvloop

from crossfeed.core import wire
from crossfeed.core.network import INTERNAL_GRPC_OPTIONS, join_address
from crossfeed.core.request import Event, Failed, Finished, Load, News
from crossfeed.proto import replica_pb2 as pb
from crossfeed.proto import replica_pb2_grpc as rpc
from crossfeed.workers.engine import Engine

T = TypeVar("T")


class _Outbox:
    """One router's unsent events. Those that arrive during a write go out together in the next."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.changed = asyncio.Event()


class ReplicaServer(rpc.ReplicaServiceServicer):
    """Runs on a thread of its own, so that the engine's thread only ever enqueues."""

    def __init__(self, engine: Engine, host: str) -> None:
        self._engine = engine
        self._load = Load()
        self._outboxes: set[_Outbox] = set()
        self._owners: dict[int, _Outbox] = {}
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="replica-server", daemon=True).start()
        self._server, port = self._call(self._listen(host))
        self.address = join_address(host, port)

    def serve(self) -> None:
        """Runs the engine on the calling thread. If it fails, the routers see their streams end."""
        try:
            self._engine.run(self._report)
        finally:
            self._call(self._server.stop(grace=None))

    async def Serve(self, commands: AsyncIterator[pb.Commands], context: object) -> AsyncIterator[pb.Update]:
        outbox = _Outbox()
        self._outboxes.add(outbox)
        reader = asyncio.create_task(self._read(commands, outbox))
        reader.add_done_callback(lambda _: outbox.changed.set())
        try:
            while not reader.done():
                outbox.changed.clear()
                events, outbox.events = outbox.events, []
                yield wire.encode_update(events, self._load)
                await outbox.changed.wait()
            reader.result()
        finally:
            reader.cancel()
            self._outboxes.remove(outbox)
            for request_id in [request_id for request_id, owner in self._owners.items() if owner is outbox]:
                self._cancel(request_id)

    async def Wake(self, request: pb.WakeRequest, context: object) -> pb.WakeResponse:
        self._engine.wake(request.round)
        return pb.WakeResponse()

    async def _read(self, batches: AsyncIterator[pb.Commands], outbox: _Outbox) -> None:
        async for batch in batches:
            for command in batch.commands:
                match command.WhichOneof("kind"):
                    case "submit":
                        self._owners[command.request_id] = outbox
                        self._engine.submit(wire.decode_submit(command))
                    case "cancel":
                        self._cancel(command.request_id)
                    case "handoff":
                        self._engine.deliver(command.request_id, command.handoff)

    def _cancel(self, request_id: int) -> None:
        if self._owners.pop(request_id, None):
            self._engine.cancel(request_id)

    def _report(self, news: News) -> None:
        self._loop.call_soon_threadsafe(self._distribute, news)

    def _distribute(self, news: News) -> None:
        self._load = news.load or self._load
        for event in news.events:
            if outbox := self._owners.get(event.request_id):
                outbox.events.append(event)
                if isinstance(event, (Finished, Failed)):
                    del self._owners[event.request_id]
        for outbox in self._outboxes:
            outbox.changed.set()

    async def _listen(self, host: str) -> tuple[grpc.aio.Server, int]:
        server = grpc.aio.server(options=INTERNAL_GRPC_OPTIONS)
        rpc.add_ReplicaServiceServicer_to_server(self, server)
        port = server.add_insecure_port(join_address(host, 0))
        await server.start()
        return server, port

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
