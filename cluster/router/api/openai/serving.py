"""Serves one request on either route, whole or as server-sent events."""

import json
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from aiohttp import web

from crossfeed.cluster.router.api.http_errors import HttpError, error_body
from crossfeed.cluster.router.api.http_middleware import visit_of
from crossfeed.cluster.router.api.openai.body import CommonBody
from crossfeed.cluster.router.api.openai.response_builder import Json, ResponseBuilder
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.job import ParentRequest
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError

_ENCODER = json.JSONEncoder(check_circular=False, separators=(",", ":"))
_LONG_BYTES = 2**20
_SSE_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_DONE = b"data: [DONE]\n\n"


async def exchange(hall: ServerState, kind: type[CommonBody], request: web.Request) -> web.StreamResponse:
    visit = visit_of(request)
    events = web.StreamResponse(headers={**_SSE_HEADERS, "x-request-id": visit.request_id})

    async def gather(body: CommonBody, jobs: list[ParentRequest]) -> web.Response:
        return await _whole(body.shape(jobs), await hall.generator.gather(jobs, visit))

    async def stream(body: CommonBody, jobs: list[ParentRequest]) -> None:
        shape, options = body.shape(jobs), body.stream_options
        writer = _EventStream(request, events, shape, options.continuous_usage_stats)
        await hall.generator.run(jobs, visit, writer.send)
        if options.include_usage:
            await events.write(_frame({**shape.header, "choices": [], "usage": shape.usage()}))

    with suppress(ConnectionError):  # the client left
        try:
            async with hall.visits.follow(request.path, visit, request.headers):
                raw = await _read(request)
                body, asked = await run_in_thread_if_large(len(raw), lambda: kind.parse(raw))
                if not body.stream:
                    return await hall.generator.serve(asked, visit, partial(gather, body))
                await hall.generator.serve(asked, visit, partial(stream, body))
        except RequestError as failure:
            if not events.prepared:
                raise
            await events.write(_frame(error_body(failure)))
        await events.write_eof(_DONE)
    return events


async def _read(request: web.Request) -> bytes:
    with suppress(web.HTTPRequestEntityTooLarge):
        if (request.content_length or 0) <= limits.REQUEST_BYTES:
            try:
                return await request.read()
            except web.RequestPayloadError:
                raise RequestError("the body is not encoded as its headers say") from None
    message = f"the body is larger than the limit of {limits.REQUEST_BYTES // 2**20} MiB"
    raise HttpError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


async def _whole(shape: ResponseBuilder, chunks: list[OutputChunk]) -> web.Response:
    size = sum(map(shape.size, chunks))

    def write() -> bytes:
        choices = [shape.choice(chunk) for chunk in chunks]
        return _encode({**shape.header, "choices": choices, "usage": shape.usage()}, size).encode()

    return web.Response(body=await run_in_thread_if_large(size, write), content_type="application/json")


class _EventStream:
    def __init__(
        self, request: web.Request, response: web.StreamResponse, shape: ResponseBuilder, with_usage: bool
    ) -> None:
        self._request, self._response, self._shape, self._with_usage = request, response, shape, with_usage
        self._opening = f'data: {_ENCODER.encode(shape.header)[:-1]},"choices":['

    async def send(self, chunk: OutputChunk) -> None:
        if self._response.prepared and not (chunk.logprobs or self._shape.is_first(chunk)):
            await self._response.write(self._event(self._shape.choice(chunk), 0))
            return
        size = self._shape.size(chunk)
        openings = (
            [self._event(choice, 0) for choice in self._shape.openings()]
            if not self._response.prepared
            else []
        )
        event = await run_in_thread_if_large(size, lambda: self._event(self._shape.choice(chunk), size))
        # The headers have waited until now, so that an early failure gets its own HTTP status.
        await self._response.prepare(self._request)
        await self._response.write(b"".join([*openings, event]))

    def _event(self, choice: Json, size: int) -> bytes:
        usage = _ENCODER.encode(self._shape.usage()) if self._with_usage else "null"
        return f'{self._opening}{_encode(choice, size)}],"usage":{usage}}}\n\n'.encode()


def _encode(value: Json, size: int) -> str:
    """The encoder in C is faster, but holds the GIL until it is done."""
    return _ENCODER.encode(value) if size < _LONG_BYTES else "".join(_ENCODER.iterencode(value))


def _frame(event: Json) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()
