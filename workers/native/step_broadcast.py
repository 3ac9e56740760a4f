"""The sockets between a replica's first rank and its followers.

They are not a collective, so that an idle follower sleeps for as long as it likes, and uses no CPU.
"""

import hmac
import itertools
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import NoReturn, cast

from crossfeed.core.protocol.channels import cluster_token
from crossfeed.proto import follower_pb2 as pb
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.native.kv.cpu_offload import HostCopy
from crossfeed.workers.native.runner.step import Step, decode_step, encode_step
from crossfeed.workers.transfer.reads import OnEnd, Read, ReadResult

_GREETING_SECONDS = 10


def accept_followers(listener: socket.socket, count: int) -> list[Connection]:
    """In the order of their ranks. Whoever else connects is turned away."""
    port = listener.getsockname()[1]
    awaited = {index: _greeting(port, index) for index in range(count)}
    connections = {}
    with listener:
        while awaited:
            peer, _ = listener.accept()
            with peer:
                peer.settimeout(_GREETING_SECONDS)
                try:
                    heard = peer.recv(len(_greeting(port, 0)), socket.MSG_WAITALL)
                except OSError:
                    continue
                for index in [index for index, due in awaited.items() if hmac.compare_digest(heard, due)]:
                    del awaited[index]
                    connections[index] = _frame(peer)
    return [connections[index] for index in range(count)]


def join_leader(host: str, port: int, index: int) -> Connection:
    with socket.create_connection((host, port)) as leader:
        leader.sendall(_greeting(port, index))
        return _frame(leader)


class FollowerChannels:
    """The first rank's end. `sources` are the followers' pools, for which it waits."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self._connections = connections
        self.sources = [Source.FromString(connection.recv_bytes()) for connection in connections]
        self._numbers = itertools.count()
        self._reads: dict[tuple[int, int], OnEnd] = {}  # by follower and number

    def listen(self, defer: Callable[[Callable[[], None]], None]) -> None:
        """`defer` runs a function on the engine's thread, which is how the loss of a follower is raised."""
        if self._connections:
            threading.Thread(target=self._listen, args=[defer], name="followers", daemon=True).start()

    def send_step(self, step: Step) -> None:
        if self._connections:
            self._send(pb.Order(step=encode_step(step)))

    def pull(self, read: Read) -> None:
        """`on_end` is called once for each follower, on the listening thread."""
        if not self._connections:
            return
        order = pb.ReadOrder(
            number=self._expect(read.on_end),
            origin=read.origin,
            source_pages=read.source_pages,
            target_pages=read.target_pages,
            rings=read.rings,
        )
        self._send(pb.Order(read=order))

    def copy(self, copy: HostCopy) -> None:
        """`on_end` is called as for `pull`."""
        if self._connections:
            pages, rings = itertools.chain(*copy.pages), itertools.chain(*copy.rings)
            order = pb.CopyOrder(
                number=self._expect(copy.on_end), to_host=copy.to_host, pages=pages, rings=rings
            )
            self._send(pb.Order(copy=order))

    def _expect(self, on_end: OnEnd) -> int:
        number = next(self._numbers)
        self._reads.update({(index, number): on_end for index in range(len(self._connections))})
        return number

    def _send(self, order: pb.Order) -> None:
        message = order.SerializeToString()
        for connection in self._connections:
            connection.send_bytes(message)

    def _listen(self, defer: Callable[[Callable[[], None]], None]) -> None:
        while True:
            for connection in cast(list[Connection], wait(self._connections)):
                index = self._connections.index(connection)
                try:
                    ended = pb.ReadEnded.FromString(connection.recv_bytes())
                except (EOFError, OSError):
                    return defer(partial(_raise_lost, f"rank {index + 1} of this replica"))
                on_end = self._reads.pop((index, ended.number))
                on_end(ReadResult(ended.byte_count, ended.seconds, ended.error or None))


class LeaderChannel:
    """A follower's end."""

    def __init__(self, connection: Connection, own: Source) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        connection.send_bytes(own.SerializeToString())

    def orders(self) -> Iterator[Step | Read | HostCopy]:
        """Ends only by raising."""
        while True:
            try:
                order = pb.Order.FromString(self._connection.recv_bytes())
            except (EOFError, OSError):
                _raise_lost("this replica's first rank")
            if order.HasField("step"):
                yield decode_step(order.step)
            elif order.HasField("copy"):
                copy = order.copy
                on_end = partial(self._report, copy.number)
                yield HostCopy(copy.to_host, _pairs(copy.pages), _pairs(copy.rings), on_end)
            else:
                read = order.read
                rings = (read.rings[0], read.rings[1]) if read.rings else None
                on_end = partial(self._report, read.number)
                yield Read(read.origin, read.source_pages, read.target_pages, rings, on_end)

    def _report(self, number: int, result: ReadResult) -> None:
        ended = pb.ReadEnded(
            number=number, byte_count=result.byte_count, seconds=result.seconds, error=result.error or ""
        )
        with self._sending, suppress(OSError):  # `orders` raises it
            self._connection.send_bytes(ended.SerializeToString())


def _pairs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _greeting(port: int, index: int) -> bytes:
    return hmac.digest(cluster_token().encode(), f"follower {index} at {port}".encode(), "sha256")


def _frame(peer: socket.socket) -> Connection:
    """For whole messages of bytes. Its `send` and `recv` would pickle, and are never used."""
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.detach())


def _raise_lost(who: str) -> NoReturn:
    raise ConnectionError(f"the connection to {who} was lost")
