"""A response of server-sent events, with keep-alive comments."""

import asyncio
import time
from contextlib import suppress
from typing import Self

from aiohttp import web

from crossfeed.cluster.router.api.http_body import write_deadline
from crossfeed.cluster.router.frontend.budgets import SMALL_BYTES

KEEP_ALIVE_SECONDS = 10.0
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """Inside `with`, sends a comment whenever the stream has been silent, since proxies cut silent streams.

    The headers go with the first write, so an error before that can still have its own status.
    """

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._request = request
        self._written_at = time.monotonic()

    def __enter__(self) -> Self:
        self._keeping_alive = asyncio.create_task(self._keep_alive())
        return self

    def __exit__(self, *error: object) -> None:
        self._keeping_alive.cancel()

    async def write(self, events: bytes) -> None:
        self._written_at = time.monotonic()
        if not self.response.prepared:
            await self.response.prepare(self._request)
        if len(events) <= SMALL_BYTES:
            await self.response.write(events)
        else:
            async with write_deadline(self._request):
                await self.response.write(events)

    async def end(self, last_events: bytes = b"") -> None:
        async with write_deadline(self._request):
            await self.response.write_eof(last_events)

    async def _keep_alive(self) -> None:
        with suppress(ConnectionError):
            while transport := self._request.transport:
                if (left := self._written_at + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                elif transport.get_write_buffer_size():  # the client is not reading
                    self._written_at = time.monotonic()
                else:
                    await self.write(b": keep-alive\n\n")
