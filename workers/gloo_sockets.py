"""Aborts gloo's collectives, for which torch has no call, by shutting their sockets down.

A blocked collective then raises as if its peer had died. Each gloo process group listens on a port of its own.
"""

import os
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

Address = tuple[str, int]


def listening_addresses() -> set[Address]:
    found = set()
    for each in _tcp_sockets():
        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            found.add(each.getsockname()[:2])
    return found


def shut_down_connections(listeners: Collection[Address]) -> None:
    """Ends this process's connections that were made to any of these addresses, in either direction."""
    for each in _tcp_sockets():
        with suppress(OSError):  # it is not connected
            if each.getpeername()[:2] in listeners or each.getsockname()[:2] in listeners:
                each.shutdown(socket.SHUT_RDWR)


def _tcp_sockets() -> Iterator[socket.socket]:
    """Yields a duplicate of each, so that its owner may close it meanwhile."""
    for entry in list(Path("/proc/self/fd").iterdir()):
        try:
            if not str(entry.readlink()).startswith("socket:"):
                continue
            descriptor = os.dup(int(entry.name))
        except OSError:  # closed since
            continue
        try:
            duplicate = socket.socket(fileno=descriptor)
        except OSError:  # and its number taken by a file
            os.close(descriptor)
            continue
        with duplicate:
            if duplicate.family in (socket.AF_INET, socket.AF_INET6) and duplicate.type == socket.SOCK_STREAM:
                yield duplicate
