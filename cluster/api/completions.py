"""POST /v1/completions, in OpenAI's shape, with vLLM's names for token ids."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from aiohttp import web

from crossfeed.cluster.api.choices import interleave, repeat
from crossfeed.cluster.api.completion_request import CompletionRequest, parse_completion_request
from crossfeed.cluster.api.http_errors import describe
from crossfeed.cluster.router.admission import Job
from crossfeed.cluster.router.generation import Chunk, Generator
from crossfeed.proto import inference_pb2 as pb

_Json = dict[str, object]
_Chunks = AsyncIterator[tuple[int, Chunk]]

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
_SSE_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


async def complete(generator: Generator, request: web.Request) -> web.StreamResponse:
    asked = parse_completion_request(await request.read())
    admitted = [await generator.admit(one) for one in asked.generate_requests()]
    jobs = [copy for job in admitted for copy in repeat(job, asked.n)]
    completion = _Completion(asked, jobs)
    async with aclosing(interleave(generator, jobs)) as chunks:
        if asked.stream:
            return await _send_events(request, completion.events(chunks))
        return web.json_response(await completion.whole(chunks))


async def _send_events(request: web.Request, events: AsyncIterator[_Json]) -> web.StreamResponse:
    # The headers wait for the first event, so that an early failure gets its own HTTP status.
    first = await anext(events)
    response = web.StreamResponse(headers=_SSE_HEADERS)
    with suppress(ConnectionError):  # the client left
        await response.prepare(request)
        await response.write(_frame(first))
        try:
            async for event in events:
                await response.write(_frame(event))
        except ConnectionError:
            raise
        except Exception as error:
            await response.write(_frame(describe(error)[1]))
        await response.write_eof(b"data: [DONE]\n\n")
    return response


def _frame(event: _Json) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()


class _Completion:
    """Shapes the chunks of one request's choices."""

    def __init__(self, asked: CompletionRequest, jobs: list[Job]) -> None:
        self._asked = asked
        self._unsent_prompts = {index: job.prompt for index, job in enumerate(jobs)}
        self._usages: dict[int, pb.Usage] = {}
        self._header: _Json = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": jobs[0].model_name,
        }

    async def events(self, chunks: _Chunks) -> AsyncIterator[_Json]:
        async for index, chunk in chunks:
            yield {**self._header, "choices": [self._choice(index, chunk)], "usage": None}
        if self._asked.stream_options.include_usage:
            yield {**self._header, "choices": [], "usage": self._usage()}

    async def whole(self, chunks: _Chunks) -> _Json:
        parts: dict[int, list[Chunk]] = {}
        async for index, chunk in chunks:
            parts.setdefault(index, []).append(chunk)
        choices = [self._choice(index, _join(parts[index])) for index in sorted(parts)]
        return {**self._header, "choices": choices, "usage": self._usage()}

    def _choice(self, index: int, chunk: Chunk) -> _Json:
        choice: _Json = {"index": index, "text": chunk.text, "logprobs": None, "finish_reason": None}
        if self._asked.logprobs is not None:
            choice["logprobs"] = _logprobs(chunk)
        if self._asked.return_token_ids:
            choice["prompt_token_ids"] = self._unsent_prompts.pop(index, None)
            choice["token_ids"] = chunk.token_ids
        if chunk.summary is not None:
            choice["finish_reason"] = _FINISH_REASONS[chunk.summary.finish_reason]
            self._usages[index] = chunk.summary.usage
        return choice

    def _usage(self) -> _Json:
        # A prompt counts once, however many choices it has.
        per_prompt = [usage for index, usage in self._usages.items() if index % self._asked.n == 0]
        prompt_tokens = sum(usage.prompt_tokens for usage in per_prompt)
        completion_tokens = sum(usage.completion_tokens for usage in self._usages.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in per_prompt)},
        }


def _join(chunks: list[Chunk]) -> Chunk:
    return Chunk(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        text_offsets=[offset for chunk in chunks for offset in chunk.text_offsets],
        summary=chunks[-1].summary,
    )


def _logprobs(chunk: Chunk) -> _Json:
    return {
        "tokens": [_token_key(entry.chosen) for entry in chunk.logprobs],
        "token_logprobs": [_finite(entry.chosen) for entry in chunk.logprobs],
        "top_logprobs": [
            {_token_key(candidate): _finite(candidate) for candidate in (*entry.top, entry.chosen)}
            for entry in chunk.logprobs
        ],
        "text_offset": chunk.text_offsets,
    }


def _token_key(token: pb.Logprob) -> str:
    """Tokens without a text of their own would overwrite each other in `top_logprobs`."""
    return token.text if token.text and "\ufffd" not in token.text else f"token_id:{token.token_id}"


def _finite(token: pb.Logprob) -> float:
    return max(_LOWEST_LOGPROB, token.logprob)
