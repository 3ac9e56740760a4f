"""Serves a completion or a chat completion, as one JSON body or as server-sent events."""

import json
from contextlib import aclosing, suppress
from http import HTTPStatus

from aiohttp import web

from crossfeed.cluster.router.api.http_middleware import HttpError, error_body, parent_of
from crossfeed.cluster.router.api.openai.body import CommonBody
from crossfeed.cluster.router.api.openai.response_builder import Json, ResponseBuilder
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError

_ENCODER = json.JSONEncoder(check_circular=False, separators=(",", ":"))
_LONG_BYTES = 2**20
_SSE_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_DONE = b"data: [DONE]\n\n"


async def create_completion(
    state: ServerState, body_type: type[CommonBody], request: web.Request
) -> web.StreamResponse:
    parent = parent_of(request)
    events = web.StreamResponse(headers={**_SSE_HEADERS, "x-request-id": parent.request_id})
    with suppress(ConnectionError):  # the client left
        try:
            async with state.tracker.track(request.path, parent, request.headers):
                raw = await _read(request)
                body, inputs = await run_in_thread_if_large(len(raw), lambda: body_type.parse(raw))
                if not body.stream:
                    choices = await state.llm.collect(parent, inputs)
                    return await _json_response(body.response_builder(parent), choices)
                async with aclosing(state.llm.generate(parent, inputs)) as chunks:
                    first = await anext(
                        chunks
                    )  # before the headers, so that an early error has its own status
                    encoder = _EventEncoder(
                        body.response_builder(parent), body.stream_options.continuous_usage_stats
                    )
                    opening = encoder.opening_events() + await encoder.event(first)
                    await events.prepare(request)
                    await events.write(opening)
                    async for chunk in chunks:
                        await events.write(await encoder.event(chunk))
                if body.stream_options.include_usage:
                    await events.write(encoder.usage_event())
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


async def _json_response(builder: ResponseBuilder, chunks: list[OutputChunk]) -> web.Response:
    size = sum(map(builder.size, chunks))

    def write() -> bytes:
        choices = [builder.choice(chunk) for chunk in chunks]
        return _encode({**builder.header, "choices": choices, "usage": builder.usage()}, size).encode()

    return web.Response(body=await run_in_thread_if_large(size, write), content_type="application/json")


class _EventEncoder:
    """Encodes server-sent events. The fields that they all share are encoded once."""

    def __init__(self, builder: ResponseBuilder, with_usage: bool) -> None:
        self._builder, self._with_usage = builder, with_usage
        self._opening = f'data: {_ENCODER.encode(builder.header)[:-1]},"choices":['

    def opening_events(self) -> bytes:
        return b"".join(self._event(choice, 0) for choice in self._builder.openings())

    async def event(self, chunk: OutputChunk) -> bytes:
        builder = self._builder
        if not (chunk.logprobs or builder.is_first(chunk)):
            return self._event(builder.choice(chunk), 0)
        size = builder.size(chunk)
        return await run_in_thread_if_large(size, lambda: self._event(builder.choice(chunk), size))

    def usage_event(self) -> bytes:
        return _frame({**self._builder.header, "choices": [], "usage": self._builder.usage()})

    def _event(self, choice: Json, size: int) -> bytes:
        usage = _ENCODER.encode(self._builder.usage()) if self._with_usage else "null"
        return f'{self._opening}{_encode(choice, size)}],"usage":{usage}}}\n\n'.encode()


def _encode(value: Json, size: int) -> str:
    """Encodes JSON. The encoder in C is faster, but holds the GIL until it is done."""
    return _ENCODER.encode(value) if size < _LONG_BYTES else "".join(_ENCODER.iterencode(value))


def _frame(event: Json) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()
