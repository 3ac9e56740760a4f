"""Serves a completion or a chat completion, as one JSON body or as server-sent events."""

import json
from contextlib import aclosing, suppress

from aiohttp import web

from crossfeed.cluster.router.api.event_stream import EventStream
from crossfeed.cluster.router.api.field_errors import renaming_fields
from crossfeed.cluster.router.api.http_body import encode_json
from crossfeed.cluster.router.api.http_errors import error_body
from crossfeed.cluster.router.api.http_middleware import parent_of
from crossfeed.cluster.router.api.openai.body import CommonBody
from crossfeed.cluster.router.api.openai.response_builder import Json, ResponseBuilder
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.core.errors import RequestError

_DONE = b"data: [DONE]\n\n"


async def create_completion(
    state: ServerState, body_type: type[CommonBody], request: web.Request
) -> web.StreamResponse:
    parent, events = parent_of(request), EventStream(request)
    with suppress(ConnectionError):  # the client left
        try:
            async with state.tracker.track(request.path, parent, request.headers):
                body, inputs = await body_type.read(request)
                parent.repeats_prompt = body.repeats_prompt
                if not body.stream:
                    with renaming_fields(body.renamed):
                        choices = await state.llm.collect(parent, inputs)
                    return await _json_response(body.response_builder(parent), choices)
                with events, renaming_fields(body.renamed):
                    async with aclosing(state.llm.generate(parent, inputs)) as chunks:
                        first = await anext(chunks)
                        encoder = _EventEncoder(
                            body.response_builder(parent), body.stream_options.continuous_usage_stats
                        )
                        await events.write(encoder.opening_events() + await encoder.event(first))
                        async for chunk in chunks:
                            await events.write(await encoder.event(chunk))
                if body.stream_options.include_usage:
                    await events.write(encoder.usage_event())
        except RequestError as failure:
            if not events.response.prepared:
                raise
            await events.write(_frame(error_body(failure)))
        await events.end(_DONE)
    return events.response


async def _json_response(builder: ResponseBuilder, chunks: list[OutputChunk]) -> web.Response:
    size = sum(map(builder.size, chunks))

    def write() -> bytes:
        return encode_json(builder.completion(chunks), size).encode()

    return web.Response(body=await run_in_thread_if_large(size, write), content_type="application/json")


class _EventEncoder:
    """Encodes server-sent events. The fields that they all share are encoded once."""

    def __init__(self, builder: ResponseBuilder, with_usage: bool) -> None:
        self._builder, self._with_usage = builder, with_usage
        self._opening = f'data: {encode_json(builder.header)[:-1]},"choices":['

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
        usage = encode_json(self._builder.usage()) if self._with_usage else "null"
        return f'{self._opening}{encode_json(choice, size)}],"usage":{usage}}}\n\n'.encode()


def _frame(event: Json) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()
