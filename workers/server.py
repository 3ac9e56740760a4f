"""A replica's gRPC server: the only way in for routers, and for its peers' wake-up calls."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

import grpc
import uvloop

from crossfeed.core.protocol import wire
from crossfeed.core.protocol.channels import INTERNAL_GRPC_OPTIONS, TOKEN_VARIABLE, has_token, join_address
from crossfeed.core.protocol.heartbeat import TICK_SECONDS, HeartbeatTimer
from crossfeed.core.protocol.request import (
    Cancel,
    EngineOutputs,
    EngineRequest,
    KVTransferMessage,
    Loan,
    ResendCache,
)
from crossfeed.core.protocol.router_sessions import RouterSession, RouterSessions
from crossfeed.proto import replica_pb2 as pb
from crossfeed.proto import replica_pb2_grpc as rpc
from crossfeed.workers.engine import Engine
from crossfeed.workers.outbox import Outbox

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]

_BEATS_PER_FAILURE = 5
# In units of the router's patience with us. Dropping a router that only stalled would restart all its streams.
_PATIENCE = 3
_LAST_WORDS_SECONDS = 1.0


class _Stream:
    def __init__(self, listener: RouterSession) -> None:
        self.listener = listener
        self.due = asyncio.Event()  # news that arrives during a write goes out together in the next
        self.silence = HeartbeatTimer()
        self.failure_seconds = 5.0  # until the router's first message
        self.written_at = 0.0


class ReplicaServer(rpc.ReplicaServiceServicer):
    """Runs on a thread of its own, so that the engine's thread only enqueues, and no step delays a heartbeat."""

    def __init__(self, engine: Engine, host: str, port: int = 0) -> None:
        self._engine = engine
        self._audience = RouterSessions()
        self._streams: set[_Stream] = set()
        self._ending = False
        self._loop = uvloop.new_event_loop()
        self._outbox = Outbox(self._loop, self._distribute)
        threading.Thread(target=self._loop.run_forever, name="replica-server", daemon=True).start()
        self._server, port = self._call(self._listen(host, port))
        self.address = join_address(host, port)

    def serve(self) -> None:
        """Runs the engine on the calling thread. If it fails, the routers hear its last news, and their streams end."""
        try:
            self._engine.run(self._outbox.put)
        finally:
            self._call(self._end())

    async def Serve(self, commands: AsyncIterator[pb.Commands], context: Context) -> None:  # type: ignore[override]
        await _demand_token(context)
        stream = _Stream(self._audience.join())
        self._streams.add(stream)
        watch = asyncio.create_task(self._keep_time(stream))
        tasks = [
            watch,
            asyncio.create_task(self._read(commands, stream)),
            asyncio.create_task(self._write(context, stream)),
        ]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self._streams.remove(stream)
            for request_id in self._audience.leave(stream.listener):
                self._engine.cancel(request_id)
            self._tell_all()
        if watch in ended:
            context.set_code(grpc.StatusCode.DEADLINE_EXCEEDED)
            context.set_details("it heard nothing from this router, and freed its requests")

    async def Wake(self, request: pb.WakeRequest, context: Context) -> pb.WakeResponse:
        await _demand_token(context)
        self._engine.wake(request.round)
        return pb.WakeResponse()

    async def _read(self, batches: AsyncIterator[pb.Commands], stream: _Stream) -> None:
        audience, listener = self._audience, stream.listener
        async for batch in batches:
            stream.silence.end()
            stream.failure_seconds = batch.failure_seconds or stream.failure_seconds
            listener.share = wire.decode_share(batch.share)
            for command in map(wire.decode_command, batch.commands):
                match command:
                    case EngineRequest():
                        audience.own(command.id, listener)
                        self._engine.submit(command)
                    case KVTransferMessage(request_id, message):
                        self._engine.deliver(request_id, message)
                    case Loan(request_id, message):
                        audience.own(request_id, listener)
                        self._engine.deliver(request_id, message)
                    case Cancel(request_id):
                        if audience.disown(request_id):
                            self._engine.cancel(request_id)
                    case ResendCache():
                        audience.resend_cache(listener)
                        stream.due.set()
            if batch.commands:
                for other in self._streams - {stream}:
                    other.due.set()

    async def _write(self, context: Context, stream: _Stream) -> None:
        while True:
            stream.due.clear()
            is_last = self._ending
            update = wire.encode_bulletin(self._audience.take_update(stream.listener))
            update.sent_at = stream.written_at = self._loop.time()
            await context.write(update)
            if is_last:
                return
            await stream.due.wait()

    async def _keep_time(self, stream: _Stream) -> None:
        """Asks for heartbeats, and returns when the router has been silent for too long."""
        while True:
            before = self._loop.time()
            await asyncio.sleep(TICK_SECONDS)
            now = self._loop.time()
            if stream.silence.tick(now - before) > _PATIENCE * stream.failure_seconds:
                return
            if now - stream.written_at > stream.failure_seconds / _BEATS_PER_FAILURE:
                stream.due.set()

    def _distribute(self, news: EngineOutputs) -> None:
        self._audience.record(news)
        self._tell_all()

    def _tell_all(self) -> None:
        for stream in self._streams:
            stream.due.set()

    async def _listen(self, host: str, port: int) -> tuple[grpc.aio.Server, int]:
        server = grpc.aio.server(options=INTERNAL_GRPC_OPTIONS)
        rpc.add_ReplicaServiceServicer_to_server(self, server)
        port = server.add_insecure_port(join_address(host, port))
        await server.start()
        return server, port

    async def _end(self) -> None:
        """What the engine began last tells the routers which request may have ended it."""
        self._ending = True
        self._outbox.flush()
        self._tell_all()
        await self._server.stop(_LAST_WORDS_SECONDS)

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


async def _demand_token(context: Context) -> None:
    if not has_token(context.invocation_metadata()):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{TOKEN_VARIABLE} is not this cluster's")
