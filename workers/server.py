"""A replica's gRPC server: the only way in for routers, and for its DP peers' wake-up calls."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

import grpc
import uvloop

from crossfeed.core.protocol import wire
from crossfeed.core.protocol.channels import (
    INTERNAL_GRPC_OPTIONS,
    TOKEN_VARIABLE,
    has_cluster_token,
    join_address,
)
from crossfeed.core.protocol.events import EngineOutputs, KVTransferMessage, TokenOutput
from crossfeed.core.protocol.heartbeat import TICK_SECONDS, HeartbeatTimer
from crossfeed.core.protocol.request import Cancel, Command, EngineRequest, ResendCache
from crossfeed.core.protocol.router_sessions import RouterSession, RouterSessions
from crossfeed.proto import replica_pb2 as pb
from crossfeed.proto import replica_pb2_grpc as rpc
from crossfeed.workers.engine import Engine

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]

_HEARTBEATS_PER_TIMEOUT = 5
# Times the router's timeout for this replica. Dropping a router that only stalled would restart all its streams.
_ROUTER_TIMEOUT_FACTOR = 3
_SHUTDOWN_GRACE_SECONDS = 1.0
_BATCH_SECONDS = 0.003  # the longest that a token waits for the next steps' tokens
_LAUNCH_SECONDS = 0.002  # in which an engine launches a CUDA graph, or starts a read


class OutputBatcher:
    """Carries an engine's outputs from its thread to the server's.

    Sending takes the GIL from the engine's thread, so the tokens of very short steps go out together. Changes of
    load and KV events wait with them. Any other event goes at once, and so do the first tokens after a pause.
    Outputs that `can_wait` go once the engine has had the time to start its work.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        send: Callable[[EngineOutputs], None],
        batch_seconds: float = _BATCH_SECONDS,
        launch_seconds: float = _LAUNCH_SECONDS,
    ) -> None:
        self._loop, self._send = loop, send
        self._batch_seconds, self._launch_seconds = batch_seconds, launch_seconds
        self._waiting: deque[EngineOutputs] = deque()
        self._batching = False  # a timer will flush what waits

    def put(self, outputs: EngineOutputs) -> None:
        """Safe on any thread."""
        self._waiting.append(outputs)
        if outputs.can_wait:
            self._loop.call_soon_threadsafe(self._loop.call_later, self._launch_seconds, self.flush)
        elif not self._batching or not all(isinstance(event, TokenOutput) for event in outputs.events):
            self._loop.call_soon_threadsafe(self.flush)

    def flush(self) -> None:
        """On the loop's thread."""
        while self._waiting:
            outputs = self._waiting.popleft()
            if not self._batching and any(isinstance(event, TokenOutput) for event in outputs.events):
                self._batching = True
                self._loop.call_later(self._batch_seconds, self._end_batch)
            self._send(outputs)

    def _end_batch(self) -> None:
        self._batching = False  # first, so that outputs too late for this flush wake the loop
        self.flush()


class _RouterStream:
    def __init__(self, session: RouterSession) -> None:
        self.session = session
        self.due = asyncio.Event()  # outputs that arrive during a write go out together in the next
        self.heartbeat_timer = HeartbeatTimer()
        self.failure_seconds = 5.0  # until the router's first message
        self.written_at = 0.0


class ReplicaServer(rpc.ReplicaServiceServicer):
    """Serves on its own thread, so that the engine's thread only enqueues, and no step delays a heartbeat."""

    def __init__(
        self, engine: Engine, host: str, port: int = 0, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        """A process's servers should share one `loop`, since gRPC copes badly with two."""
        self._engine = engine
        self._sessions = RouterSessions()
        self._streams: set[_RouterStream] = set()
        self._shutting_down = False
        self._loop = loop or start_server_loop()
        self._batcher = OutputBatcher(self._loop, self._on_outputs)
        self._server, port = self._call(self._listen(host, port))
        self.address = join_address(host, port)

    def serve(self) -> None:
        """Runs the engine on this thread. If it fails, the routers get its last outputs before their streams end."""
        try:
            self._engine.run(self._batcher.put)
        finally:
            self._call(self._shut_down())

    def end_streams(self) -> None:
        """Ends the routers' streams, which cancels their requests, and takes no more. DP peers can still call."""
        self._call(self._end_streams())

    async def Serve(self, commands: AsyncIterator[pb.Commands], context: Context) -> None:  # type: ignore[override]
        await _require_token(context)
        if self._shutting_down:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "its engine is stopping")
        stream = _RouterStream(self._sessions.join())
        self._streams.add(stream)
        watch = asyncio.create_task(self._watch_heartbeats(stream))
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
            for request_id in self._sessions.leave(stream.session):
                self._engine.cancel(request_id)
            self._update_all()
        if watch in ended:
            context.set_code(grpc.StatusCode.DEADLINE_EXCEEDED)
            context.set_details("it heard nothing from this router, and freed its requests")

    async def Wake(self, request: pb.WakeRequest, context: Context) -> pb.WakeResponse:
        await _require_token(context)
        self._engine.wake(request.round)
        return pb.WakeResponse()

    async def _read(self, batches: AsyncIterator[pb.Commands], stream: _RouterStream) -> None:
        async for batch in batches:
            stream.heartbeat_timer.end()
            stream.failure_seconds = batch.failure_seconds or stream.failure_seconds
            stream.session.load = wire.decode_router_load(batch.router_load)
            for command in map(wire.decode_command, batch.commands):
                apply_command(command, stream.session, self._sessions, self._engine)
                if isinstance(command, ResendCache):
                    stream.due.set()
            if batch.commands:
                for other in self._streams - {stream}:
                    other.due.set()

    async def _write(self, context: Context, stream: _RouterStream) -> None:
        while True:
            stream.due.clear()
            is_last = self._shutting_down
            update = wire.encode_update(self._sessions.take_update(stream.session))
            update.sent_at = stream.written_at = self._loop.time()
            await context.write(update)
            if is_last:
                return
            await stream.due.wait()

    async def _watch_heartbeats(self, stream: _RouterStream) -> None:
        """Schedules heartbeats, and returns when the router has been silent for too long."""
        while True:
            before = self._loop.time()
            await asyncio.sleep(TICK_SECONDS)
            now = self._loop.time()
            if stream.heartbeat_timer.tick(now - before) > _ROUTER_TIMEOUT_FACTOR * stream.failure_seconds:
                return
            if now - stream.written_at > stream.failure_seconds / _HEARTBEATS_PER_TIMEOUT:
                stream.due.set()

    def _on_outputs(self, outputs: EngineOutputs) -> None:
        self._sessions.record(outputs)
        self._update_all()

    def _update_all(self) -> None:
        for stream in self._streams:
            stream.due.set()

    async def _listen(self, host: str, port: int) -> tuple[grpc.aio.Server, int]:
        server = grpc.aio.server(options=INTERNAL_GRPC_OPTIONS)
        rpc.add_ReplicaServiceServicer_to_server(self, server)
        port = server.add_insecure_port(join_address(host, port))
        await server.start()
        return server, port

    async def _end_streams(self) -> None:
        # Routers leave by themselves once the controller's view reaches them, and then report no loss.
        grace = self._loop.time() + _SHUTDOWN_GRACE_SECONDS
        while self._streams:
            if self._loop.time() > grace:
                self._shutting_down = True
                self._update_all()
            await asyncio.sleep(TICK_SECONDS / 10)
        self._shutting_down = True

    async def _shut_down(self) -> None:
        """Sends the engine's last outputs, which tell the routers which request may have crashed it."""
        self._shutting_down = True
        self._batcher.flush()
        self._update_all()
        await self._server.stop(_SHUTDOWN_GRACE_SECONDS)

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def start_server_loop() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="replica-server", daemon=True).start()
    return loop


def apply_command(command: Command, session: RouterSession, sessions: RouterSessions, engine: Engine) -> None:
    match command:
        case EngineRequest():
            sessions.own(command.id, session)
            engine.submit(command)
        case KVTransferMessage():
            if command.opens:
                sessions.own(command.request_id, session)
            engine.deliver(command)
        case Cancel(request_id):
            if sessions.disown(request_id):
                engine.cancel(request_id)
        case ResendCache():
            sessions.resend_cache(session)


async def _require_token(context: Context) -> None:
    if not has_cluster_token(context.invocation_metadata()):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{TOKEN_VARIABLE} is not this cluster's")
