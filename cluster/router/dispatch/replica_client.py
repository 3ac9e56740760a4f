"""The router's gRPC stream to one replica, which carries all its requests there."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager

import grpc

from crossfeed.cluster.router.metrics import DeploymentMetrics, ReplicaMeter
from crossfeed.cluster.router.policy.failover import Disconnect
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


class ReplicaLostError(Exception):
    def __init__(self, cause: str, kind: Disconnect) -> None:
        super().__init__(cause)
        self.kind = kind


class _Outbox:
    """A stream's unsent commands. Each stream has its own, since gRPC may leave the last stream's writer waiting."""

    def __init__(self) -> None:
        self.commands: list[pb.Command] = []
        self.due = asyncio.Event()
        self.sent_load = RouterLoad()
        self.quiet_seconds = 0.0


class ReplicaClient:
    def __init__(self, replica: ReplicaEntry, failure_seconds: float, metrics: DeploymentMetrics) -> None:
        self._replica, self._failure_seconds = replica, failure_seconds
        self.error = ""  # why it is not connected
        self._meter = ReplicaMeter(replica, metrics)
        self._outbox = _Outbox()
        self._heartbeat = HeartbeatTimer()
        self._min_transit = math.inf  # of any update, with the difference between the clocks
        self._timeout: asyncio.Timeout | None = None  # of the open stream

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[AsyncIterator[tuple[ReplicaUpdate, float]]]:
        """Opens a stream, and gives each update with the seconds that it waited. Ends with ReplicaLostError."""
        if self.error:
            await asyncio.sleep(_RECONNECT_SECONDS)
        self._outbox = _Outbox()
        self._heartbeat.end()
        cause, kind = "it ended the stream", Disconnect.CRASH
        async with grpc.aio.insecure_channel(self._replica.address, INTERNAL_GRPC_OPTIONS) as channel:
            call = ReplicaServiceStub(channel).Serve(self._batches(self._outbox), metadata=token_metadata())
            try:
                async with asyncio.timeout(None) as self._timeout:
                    yield self._updates(call)
            except TimeoutError:
                cause, kind = f"silent for {self._failure_seconds:g} s", Disconnect.TIMEOUT
            except grpc.aio.AioRpcError as error:
                cause = str(error.details())
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:  # the replica found this router silent
                    kind = Disconnect.GRACEFUL
            except Exception as error:  # its requests must go elsewhere rather than wait forever
                log.exception("could not read an update from %s", self._replica.name)
                cause = repr(error)
            finally:
                self._timeout = None
                self._outbox.due.set()  # gRPC's writer ends only when it has a message to write
        if not self.error:
            verb = "lost" if self._replica.connected else "cannot reach"
            log.warning("%s replica %s: %s", verb, self._replica.name, cause)
        self.error = cause or "the stream broke"
        raise ReplicaLostError(cause, kind)

    def send(self, command: Command) -> None:
        self._outbox.commands.append(wire.encode_command(command))
        self._outbox.due.set()

    def tick(self, elapsed: float, failure_seconds: float) -> None:
        """Sends a heartbeat when one is due, and ends the stream if the replica has been silent for too long."""
        outbox, self._failure_seconds = self._outbox, failure_seconds
        outbox.quiet_seconds += elapsed
        self._min_transit += _MAX_DRIFT * elapsed
        if outbox.quiet_seconds > failure_seconds / 2 or outbox.sent_load != self._replica.own:
            outbox.due.set()
        # A tick early, so that the failover has begun by the time that is set.
        if self._heartbeat.tick(elapsed) > 0.95 * failure_seconds and self._timeout:
            self._timeout.reschedule(0)
            self._timeout = None

    def close(self) -> None:
        self._meter.remove()

    async def _updates(
        self, call: AsyncIterable[pb.ReplicaUpdate]
    ) -> AsyncIterator[tuple[ReplicaUpdate, float]]:
        async for message in call:
            self._heartbeat.end()
            self.error = ""
            transit = time.monotonic() - message.sent_at
            self._min_transit = min(self._min_transit, transit)
            update = wire.decode_update(message)
            self._meter.record(update.load)
            yield update, transit - self._min_transit

    async def _batches(self, outbox: _Outbox) -> AsyncIterator[pb.Commands]:
        while True:
            outbox.due.clear()
            commands, outbox.commands = outbox.commands, []
            outbox.sent_load, outbox.quiet_seconds = self._replica.own, 0.0
            load = wire.encode_router_load(outbox.sent_load)
            yield pb.Commands(commands=commands, router_load=load, failure_seconds=self._failure_seconds)
            await outbox.due.wait()
