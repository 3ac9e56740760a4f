"""Serves the Responses and Messages APIs, as one JSON body or as named server-sent events."""

from abc import abstractmethod
from contextlib import aclosing, suppress

from aiohttp import web

from crossfeed.cluster.router.api.content_blocks import BlockBuilder
from crossfeed.cluster.router.api.event_stream import EventStream
from crossfeed.cluster.router.api.field_errors import renaming_fields
from crossfeed.cluster.router.api.http_body import encode_json
from crossfeed.cluster.router.api.http_middleware import parent_of
from crossfeed.cluster.router.api.request_body import JsonObject, SamplingBody
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.core.errors import RequestError


class BlockBody(SamplingBody):
    """A request for one answer, which comes as content blocks."""

    chat_template_kwargs: JsonObject | None = None

    @abstractmethod
    def builder(self, parent: ParentRequest) -> BlockBuilder: ...


async def create_blocks(
    state: ServerState, body_type: type[BlockBody], request: web.Request
) -> web.StreamResponse:
    parent, events = parent_of(request), EventStream(request)
    with suppress(ConnectionError):  # the client left
        try:
            async with state.tracker.track(request.path, parent, request.headers):
                body, inputs = await body_type.read(request)
                builder = body.builder(parent)
                if not body.stream:
                    with renaming_fields(body.renamed):
                        (whole,) = await state.llm.collect(parent, inputs)
                    answer = await run_in_thread_if_large(whole.position, lambda: _answer(builder, whole))
                    return web.Response(body=answer, content_type="application/json")
                with events, renaming_fields(body.renamed):
                    async with aclosing(state.llm.generate(parent, inputs)) as chunks:
                        async for chunk in chunks:
                            if new_events := builder.add(chunk):
                                await events.write(_frames(new_events))
        except RequestError as failure:
            if not events.response.prepared:
                raise
            await events.write(_frames(builder.fail(failure)))
        await events.end()
    return events.response


def _answer(builder: BlockBuilder, whole: OutputChunk) -> bytes:
    assert whole.summary
    builder.add(whole)
    return encode_json(builder.answer(whole.summary)).encode()


def _frames(events: list[JsonObject]) -> bytes:
    return "".join(f"event: {event['type']}\ndata: {encode_json(event)}\n\n" for event in events).encode()
