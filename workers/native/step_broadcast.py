"""Broadcasts steps, KV reads and CPU offload copies from a replica's driver rank to its followers.

They go over sockets rather than a collective, so that an idle follower can sleep indefinitely and use no CPU.
"""

import hmac
import itertools
import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import NoReturn, cast

from crossfeed.core.protocol.channels import cluster_token
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.proto import follower_pb2 as pb
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.native.kv.cpu_offload import HostCopy, HostMemory
from crossfeed.workers.native.runner.model_runner import ModelRunner
from crossfeed.workers.native.runner.step import Step, decode_step, encode_step
from crossfeed.workers.step_meter import StepMeter
from crossfeed.workers.transfer.puller import Puller
from crossfeed.workers.transfer.reads import OnEnd, Read, ReadResult

_HANDSHAKE_SECONDS = 10


def accept_followers(listener: socket.socket, count: int) -> list[Connection]:
    """Accepts the followers' connections, in rank order. A peer without the cluster's token is dropped."""
    port = listener.getsockname()[1]
    awaited = {index: _handshake(port, index) for index in range(count)}
    connections = {}
    with listener:
        while awaited:
            peer, _ = listener.accept()
            with peer:
                peer.settimeout(_HANDSHAKE_SECONDS)
                try:
                    received = peer.recv(len(_handshake(port, 0)), socket.MSG_WAITALL)
                except OSError:
                    continue
                for index in [
                    index for index, expected in awaited.items() if hmac.compare_digest(received, expected)
                ]:
                    del awaited[index]
                    connections[index] = _frame(peer)
    return [connections[index] for index in range(count)]


def connect_to_driver(host: str, port: int, index: int) -> Connection:
    with socket.create_connection((host, port)) as driver:
        driver.sendall(_handshake(port, index))
        return _frame(driver)


def hang_up(connections: Sequence[Connection], how: int) -> None:
    """Shuts the sockets down, which unlike closing them is safe while other threads wait on them."""
    for connection in connections:
        with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as same:
            same.shutdown(how)


class FollowerChannels:
    """The driver's end of the sockets. It first waits for `sources`, which describe the followers' KV pools."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self._connections = connections
        self.sources = [Source.FromString(connection.recv_bytes()) for connection in connections]
        self._numbers = itertools.count()
        self._callbacks: dict[tuple[int, int], OnEnd] = {}  # by follower and number

    def listen(self, defer: Callable[[Callable[[], None]], None]) -> None:
        """Starts receiving results. `defer` runs a function on the engine's thread, where a lost follower raises."""
        if self._connections:
            threading.Thread(target=self._listen, args=[defer], name="followers", daemon=True).start()

    def send_step(self, step: Step) -> None:
        if self._connections:
            self._send(pb.FollowerCommand(step=encode_step(step)))

    def pull(self, read: Read) -> None:
        """Broadcasts a KV read. `on_end` is called once for each follower, on the listening thread."""
        if not self._connections:
            return
        command = pb.ReadCommand(
            number=self._register(read.on_end),
            origin=read.origin,
            source_pages=read.source_pages,
            target_pages=read.target_pages,
            rings=read.rings,
        )
        self._send(pb.FollowerCommand(read=command))

    def copy(self, copy: HostCopy) -> None:
        """Broadcasts a CPU offload copy. `on_end` is called as for `pull`."""
        if self._connections:
            pages, rings = itertools.chain(*copy.pages), itertools.chain(*copy.rings)
            command = pb.CopyCommand(
                number=self._register(copy.on_end), to_host=copy.to_host, pages=pages, rings=rings
            )
            self._send(pb.FollowerCommand(copy=command))

    def _register(self, on_end: OnEnd) -> int:
        number = next(self._numbers)
        self._callbacks.update({(index, number): on_end for index in range(len(self._connections))})
        return number

    def _send(self, command: pb.FollowerCommand) -> None:
        message = command.SerializeToString()
        for connection in self._connections:
            connection.send_bytes(message)

    def _listen(self, defer: Callable[[Callable[[], None]], None]) -> None:
        while True:
            for connection in cast(list[Connection], wait(self._connections)):
                index = self._connections.index(connection)
                try:
                    ended = pb.CommandResult.FromString(connection.recv_bytes())
                except (EOFError, OSError):
                    return defer(partial(_raise_lost, f"rank {index + 1} of this replica"))
                on_end = self._callbacks.pop((index, ended.number))
                on_end(ReadResult(ended.byte_count, ended.seconds, ended.error or None))


class Follower:
    """The loop of a rank without a scheduler: it runs the steps, reads and copies that its driver broadcasts."""

    def __init__(
        self,
        runner: ModelRunner,
        experts: ExpertGroup,
        puller: Puller,
        host_memory: HostMemory,
        driver: Connection,
    ) -> None:
        self._runner = runner
        self._experts = experts
        self.puller = puller
        self._host_memory = host_memory
        self._driver = driver
        self._sending = threading.Lock()
        self.meter = StepMeter()
        driver.send_bytes(puller.source.SerializeToString())

    def run(self) -> NoReturn:
        while True:
            try:
                command = pb.FollowerCommand.FromString(self._driver.recv_bytes())
            except (EOFError, OSError):
                _raise_lost("this replica's driver rank")
            if command.HasField("step"):
                self.meter.begin()
                self._runner.follow(decode_step(command.step))
                self._experts.after_step()
                self.meter.record()
                self.meter.rest()
            elif command.HasField("copy"):
                copy = command.copy
                on_end = partial(self._report, copy.number)
                self._host_memory.copy(HostCopy(copy.to_host, _pairs(copy.pages), _pairs(copy.rings), on_end))
            else:
                read = command.read
                rings = (read.rings[0], read.rings[1]) if read.rings else None
                on_end = partial(self._report, read.number)
                self.puller.pull(Read(read.origin, read.source_pages, read.target_pages, rings, on_end))

    def heartbeat(self) -> Heartbeat:
        return self.meter.heartbeat()

    def _report(self, number: int, result: ReadResult) -> None:
        ended = pb.CommandResult(
            number=number, byte_count=result.byte_count, seconds=result.seconds, error=result.error or ""
        )
        with self._sending, suppress(OSError):  # `run` raises it
            self._driver.send_bytes(ended.SerializeToString())


def _pairs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _handshake(port: int, index: int) -> bytes:
    return hmac.digest(cluster_token().encode(), f"follower {index} at {port}".encode(), "sha256")


def _frame(peer: socket.socket) -> Connection:
    """Wraps a socket for whole messages of bytes. Its `send` and `recv` would pickle, and are never used."""
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.detach())


def _raise_lost(who: str) -> NoReturn:
    raise ConnectionError(f"the connection to {who} was lost")
