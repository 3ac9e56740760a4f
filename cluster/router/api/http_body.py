"""Reads request bodies and writes JSON answers, within the router's budgets and without stalling the event loop."""

import asyncio
import json
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus

from aiohttp import web

from crossfeed.cluster.router.api.http_errors import HttpError
from crossfeed.cluster.router.frontend import budgets
from crossfeed.cluster.router.frontend.budgets import Reservation
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError

_ENCODER = json.JSONEncoder(check_circular=False, separators=(",", ":"))
_PIECE_BYTES = 2**18
_JOINED_PER_BYTE = 256  # as `run_in_thread_if_large` counts work
_SLICE = 128  # items of a list that are encoded at once
_SMALL_PIECE_BYTES = 2**14
_WRITE_BYTES = 2**16

# Admits one large piece of a body in each iteration of the loop, or a hundred uploads would delay every token.
LARGE_PIECE_LOCK = web.AppKey("large_piece_lock", asyncio.Lock)


async def read_body(request: web.Request, reservation: Reservation) -> bytes:
    """Reads a JSON body, and reserves its size as it arrives."""
    pieces, size, values = [], 0, 0
    _check_size(request.content_length or 0)
    try:
        async with asyncio.timeout(budgets.TRANSFER_SECONDS):
            async for piece in _decompressed(request):
                if len(piece) > _SMALL_PIECE_BYTES:
                    async with request.app[LARGE_PIECE_LOCK]:
                        await asyncio.sleep(0)
                size += len(piece)
                values = min(values + sum(map(piece.count, b",[{")), limits.JSON_VALUES)
                _check_size(size)
                reservation.resize(size + budgets.BYTES_PER_VALUE * values)
                pieces.append(piece)
    except (web.RequestPayloadError, zlib.error):
        raise RequestError("the body is not encoded as its headers say") from None
    except TimeoutError:
        message = f"the body did not arrive within {budgets.TRANSFER_SECONDS:g} s"
        raise HttpError(message, HTTPStatus.REQUEST_TIMEOUT) from None
    return await run_in_thread_if_large(size // _JOINED_PER_BYTE, lambda: b"".join(pieces))


async def _decompressed(request: web.Request) -> AsyncIterator[bytes]:
    """Not by aiohttp, which would also decompress all of a refused body, without a pause."""
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise RequestError("a body may be compressed only with gzip or deflate", param="Content-Encoding")
    inflater = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    async for received in request.content.iter_any():
        if inflater is None:
            yield received
            continue
        while piece := await run_in_thread_if_large(
            _PIECE_BYTES, partial(inflater.decompress, inflater.unconsumed_tail + received, _PIECE_BYTES)
        ):
            received = b""
            yield piece
        if inflater.unused_data:
            raise zlib.error
    if inflater and not inflater.eof:
        raise zlib.error


def _check_size(size: int) -> None:
    if size > limits.REQUEST_BYTES:
        message = f"the body is larger than the limit of {limits.REQUEST_BYTES // 2**20} MiB"
        raise HttpError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


@asynccontextmanager
async def write_deadline(request: web.Request) -> AsyncIterator[None]:
    """Drops the connection of a client that does not read a large write in time. Raises ConnectionError."""
    try:
        async with asyncio.timeout(budgets.TRANSFER_SECONDS):
            yield
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError from None


async def finish_response(request: web.Request, response: web.StreamResponse) -> None:
    """Sends what is left of a response, and waits until the kernel has it. Raises ConnectionError."""
    async with write_deadline(request):
        if not response.prepared:
            if isinstance(response, web.Response):
                _send_in_pieces(response)
            await response.prepare(request)
            await response.write_eof()
        # A write waits only above the high-water mark, and a transport with unsent bytes never closes.
        transport = request.transport
        if transport and not transport.is_closing() and transport.get_write_buffer_size():
            transport.set_write_buffer_limits(0)
            await request.writer.drain()
            if not transport.is_closing():
                transport.set_write_buffer_limits()


def _send_in_pieces(response: web.Response) -> None:
    """A TLS transport takes one write of any size without back-pressure."""

    async def pieces(body: bytes) -> AsyncIterator[bytes]:
        for start in range(0, len(body), _WRITE_BYTES):
            yield body[start : start + _WRITE_BYTES]

    if isinstance(body := response.body, bytes) and len(body) > _WRITE_BYTES:
        response.headers["Content-Length"] = str(len(body))
        response.body = pieces(body)


def encode_json(value: object, size: int = 0) -> str:
    """Encodes JSON of about `size` bytes. A large value goes in slices, since the encoder holds the GIL."""
    return _ENCODER.encode(value) if size < budgets.SMALL_BYTES // 4 else "".join(_slices(value))


def _slices(value: object) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_ENCODER.encode(str(key))}:"
            yield from _slices(item)
        yield "}"
    elif isinstance(value, list) and len(value) > _SLICE:
        for start in range(0, len(value), _SLICE):
            yield ("," if start else "[") + _ENCODER.encode(value[start : start + _SLICE])[1:-1]
        yield "]"
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from _slices(item)
        yield "]"
    else:
        yield _ENCODER.encode(value)
