"""The router's one stream to a replica."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from typing import Protocol

import grpc

from crossfeed.cluster.router.metrics import ReplicaMeter
from crossfeed.cluster.router.policy.recovery import Disconnect
from crossfeed.cluster.router.policy.replica_registry import ReplicaEntry
from crossfeed.core.protocol import wire
from crossfeed.core.protocol.channels import INTERNAL_GRPC_OPTIONS, token_metadata
from crossfeed.core.protocol.events import ReplicaUpdate, RouterLoad
from crossfeed.core.protocol.heartbeat import HeartbeatTimer
from crossfeed.core.protocol.request import Command
from crossfeed.proto import replica_pb2 as pb
from crossfeed.proto.replica_pb2_grpc import ReplicaServiceStub

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.5
_MAX_DRIFT = 0.001  # between two machines' clocks


class Owner(Protocol):
    failure_seconds: float

    def on_update(self, replica: ReplicaEntry, update: ReplicaUpdate, delay: float) -> None: ...

    def on_loss(self, replica: ReplicaEntry, cause: str, loss: Disconnect) -> None: ...


class _Outbox:
    """Each stream has its own, since gRPC may leave the last stream's writer waiting."""

    def __init__(self) -> None:
        self.commands: list[pb.Command] = []
        self.due = asyncio.Event()
        self.router_load = RouterLoad()  # as last sent
        self.quiet_seconds = 0.0


class ReplicaClient:
    """Carries all of this router's requests on the replica, and connects again whenever it breaks."""

    def __init__(self, replica: ReplicaEntry, owner: Owner) -> None:
        self._replica, self._owner = replica, owner
        self.trouble = ""  # why it is not connected
        self._meter = ReplicaMeter(replica)
        self._outbox = _Outbox()
        self._silence = HeartbeatTimer()
        self._min_transit = math.inf  # of any update, with the difference between the clocks
        self._stream: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._keep_connected())

    def send(self, command: Command) -> None:
        self._outbox.commands.append(wire.encode_command(command))
        self._outbox.due.set()

    def tick(self, elapsed: float) -> None:
        outbox, patience = self._outbox, self._owner.failure_seconds
        outbox.quiet_seconds += elapsed
        self._min_transit += _MAX_DRIFT * elapsed
        if outbox.quiet_seconds > patience / 2 or outbox.router_load != self._replica.own:
            outbox.due.set()
        # A tick early, so that the verdict is in by then.
        if self._silence.tick(elapsed) > 0.95 * patience and self._stream:
            self._stream.cancel()

    def close(self) -> None:
        self.task.cancel()
        if self._stream:
            self._stream.cancel()
        self._meter.remove()

    async def _keep_connected(self) -> None:
        while True:
            self._outbox = _Outbox()
            self._silence.end()
            self._stream = stream = asyncio.create_task(self._run_stream())
            await asyncio.wait([stream])
            self._stream = None
            if stream.cancelled():
                self._break(f"silent for {self._owner.failure_seconds:g} s", Disconnect.SILENCE)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _run_stream(self) -> None:
        async with grpc.aio.insecure_channel(self._replica.address, INTERNAL_GRPC_OPTIONS) as channel:
            call = ReplicaServiceStub(channel).Serve(self._batches(self._outbox), metadata=token_metadata())
            try:
                async for update in call:
                    self._receive(update)
                self._break("it ended the stream")
            except grpc.aio.AioRpcError as error:
                dropped_us = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                self._break(str(error.details()), Disconnect.PARTING if dropped_us else Disconnect.CRASH)
            except Exception as error:  # its requests must go elsewhere rather than wait forever
                log.exception("could not read an update from %s", self._replica.name)
                self._break(repr(error))

    def _receive(self, message: pb.ReplicaUpdate) -> None:
        self._silence.end()
        self.trouble = ""
        transit = time.monotonic() - message.sent_at
        self._min_transit = min(self._min_transit, transit)
        update = wire.decode_update(message)
        self._meter.record(update.load)
        self._owner.on_update(self._replica, update, transit - self._min_transit)

    async def _batches(self, outbox: _Outbox) -> AsyncIterator[pb.Commands]:
        while True:
            outbox.due.clear()
            commands, outbox.commands = outbox.commands, []
            outbox.router_load, outbox.quiet_seconds = self._replica.own, 0.0
            load = wire.encode_router_load(outbox.router_load)
            yield pb.Commands(
                commands=commands, router_load=load, failure_seconds=self._owner.failure_seconds
            )
            await outbox.due.wait()

    def _break(self, cause: str, loss: Disconnect = Disconnect.CRASH) -> None:
        if not self.trouble:
            verb = "lost" if self._replica.connected else "cannot reach"
            log.warning("%s replica %s: %s", verb, self._replica.name, cause)
        self.trouble = cause
        if self._replica.connected:
            self._owner.on_loss(self._replica, cause, loss)
