"""Keeps connections from using up a router's file descriptors."""

import asyncio
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

from aiohttp import web

from crossfeed.cluster.router import metrics
from crossfeed.core.errors import ErrorCode, RequestError

IDLE_SECONDS = 75.0  # more than the 60 s of most load balancers, so that they close first
HANDSHAKE_SECONDS = 10.0
_MAX_FILES = 32_768  # an idle connection also takes memory
_SPARE_FILES = 128  # for replicas, key files and subprocesses. As many again stay free for probes


def raise_file_limit() -> None:
    """Raises the soft limit on open files, which is often 1,024, to the hard limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def file_limit() -> int:
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _MAX_FILES)


class ConnectionLimiter:
    """Closes the longest-idle HTTP connections when descriptors run short, or else refuses requests."""

    def __init__(self) -> None:
        self._limit = file_limit() - _SPARE_FILES
        # Oldest first. A handler forgets its transport when it begins to close, which a TLS client can drag out.
        self._idle: dict[web.RequestHandler, asyncio.Transport] = {}

    def accept(self, server: web.Server) -> web.RequestHandler:
        """The HTTP server's protocol factory."""
        if _next_descriptor() >= self._limit:
            self._close_oldest()
        return _Connection(server, self._idle)

    @contextmanager
    def busy(self, request: web.Request) -> Iterator[None]:
        self._idle.pop(request.protocol, None)
        try:
            yield
        finally:
            if transport := request.protocol.transport:
                self._idle[request.protocol] = transport

    def check(self) -> None:
        """Raises RequestError if one more busy connection would leave probes no room."""
        if (
            len(self._idle) < _SPARE_FILES
            and _next_descriptor() + _SPARE_FILES - len(self._idle) > self._limit
        ):
            raise RequestError("this router has too many connections", ErrorCode.RESOURCE_EXHAUSTED)

    def _close_oldest(self) -> None:
        if oldest := next(iter(self._idle), None):
            self._idle.pop(oldest).abort()


class _Connection(web.RequestHandler):
    def __init__(self, server: web.Server, idle: dict[web.RequestHandler, asyncio.Transport]) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=IDLE_SECONDS,
            read_bufsize=2**15,
            auto_decompress=False,
        )
        self._idle = idle

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        assert self.transport
        self._idle[self] = self.transport

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status == HTTPStatus.BAD_REQUEST:  # malformed HTTP, which reaches no middleware
            metrics.DEFAULT.requests.labels("invalid").inc()
        return super().handle_error(request, status, exc, message)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._idle.pop(self, None)
        super().connection_lost(exc)


def _next_descriptor() -> int:
    """The lowest free descriptor. It nears the limit only when nearly all are taken, by either server."""
    try:
        os.close(descriptor := os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return _MAX_FILES
    return descriptor
