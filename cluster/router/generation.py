"""The request path that gRPC and HTTP share: a prompt goes in, text comes out."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from typing import NamedTuple

from crossfeed.cluster.router import metrics
from crossfeed.cluster.router.admission import Job, admit
from crossfeed.cluster.router.backend import Backend, Burst, ServedModel, TokenStream
from crossfeed.cluster.router.text import Detokenizer, StopStrings
from crossfeed.cluster.router.tokenizer import Tokenizer
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.request import FinishReason, Logprobs
from crossfeed.proto import inference_pb2 as pb

_FINISH_REASONS = {FinishReason.STOP: pb.FINISH_REASON_STOP, FinishReason.LENGTH: pb.FINISH_REASON_LENGTH}


class Chunk(NamedTuple):
    """A part of an answer. The last, and only the last, has `summary`."""

    text: str
    token_ids: list[int]
    logprobs: list[pb.TokenLogprobs]  # one per token, or none if the request did not ask
    text_offsets: list[int]  # where each token starts in the answer's text
    summary: pb.Summary | None = None


class Generator:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tokenizer: Tokenizer | None = None
        self._loading = asyncio.Lock()

    async def prepare(self, model: ServedModel | None = None) -> Tokenizer:
        """Loads the tokenizer, once the backend has a model. Otherwise the first request would."""
        if self._tokenizer is None:
            async with self._loading:
                self._tokenizer = self._tokenizer or await asyncio.to_thread(
                    Tokenizer, (model or self.model).folder
                )
        return self._tokenizer

    @property
    def model(self) -> ServedModel:
        if not self._backend.models:
            raise RequestError("the cluster is still starting", ErrorCode.UNAVAILABLE)
        return self._backend.models[0]

    async def admit(self, request: pb.GenerateRequest) -> Job:
        """Raises RequestError. No work starts until `run`."""
        arrived = time.monotonic()
        try:
            return await admit(request, self.model, await self.prepare(), arrived)
        except RequestError:
            metrics.REQUESTS.labels("error").inc()
            raise

    async def run(self, job: Job) -> AsyncGenerator[Chunk, None]:
        """Raises RequestError. Use it under `contextlib.aclosing`: closing it cancels the work."""
        answer = _Answer(job, await self.prepare())
        outcome = "cancelled"
        try:
            with self._backend.open(job.prompt, job.sampling) as stream:
                metrics.PROMPT_TOKENS.inc(len(job.prompt))
                async for burst in stream:
                    chunk = answer.extend(burst, stream)
                    if answer.finish is not None:
                        break
                    yield chunk
                else:
                    raise RequestError("the answer ended without a reason", ErrorCode.INTERNAL)
            outcome = answer.finish.value
        except Exception:
            outcome = "error"
            raise
        finally:
            metrics.REQUESTS.labels(outcome).inc()
        # Only now, so that work past a stop string is cancelled however slow the reader is.
        yield chunk


class _Answer:
    """What one request has produced so far."""

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self._job = job
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, job.prompt)
        self._stops = StopStrings(job.stop)
        self._token_count = 0
        self._first_token_seconds = 0.0
        self.finish: FinishReason | None = None

    def extend(self, burst: Burst, stream: TokenStream) -> Chunk:
        if not self._token_count:
            self._first_token_seconds = time.monotonic() - self._job.arrived
            metrics.TIME_TO_FIRST_TOKEN.observe(self._first_token_seconds)
            metrics.CACHED_TOKENS.inc(stream.cached_tokens)

        text, offsets = self._read(burst.token_ids)
        token_ids = burst.token_ids[: len(offsets)]
        logprobs = list(map(self._describe, token_ids, burst.logprobs))
        self._token_count += len(token_ids)
        metrics.GENERATED_TOKENS.inc(len(token_ids))

        if burst.finish and not self._stops.found:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        self.finish = FinishReason.STOP if self._stops.found else burst.finish
        summary = self._summarise(self.finish, stream) if self.finish else None
        return Chunk(text, token_ids, logprobs, offsets, summary)

    def _read(self, token_ids: list[int]) -> tuple[str, list[int]]:
        """The text to show, and an offset for each token up to the one that completes a stop string."""
        text = ""
        offsets = []
        for token_id in token_ids:
            offsets.append(self._detokenizer.length)
            if token_id not in self._job.sampling.stop_token_ids:
                text += self._stops.push(self._detokenizer.push(token_id))
                if self._stops.found:
                    break
        return text, offsets

    def _describe(self, token_id: int, logprobs: Logprobs) -> pb.TokenLogprobs:
        chosen, *top = (
            pb.Logprob(token_id=candidate, text=self._tokenizer.label(candidate), logprob=logprob)
            for candidate, logprob in ((token_id, logprobs.chosen), *logprobs.top)
        )
        return pb.TokenLogprobs(chosen=chosen, top=top)

    def _summarise(self, finish: FinishReason, stream: TokenStream) -> pb.Summary:
        seconds = time.monotonic() - self._job.arrived
        metrics.REQUEST_DURATION.observe(seconds)
        return pb.Summary(
            request_id=uuid.uuid4().hex,
            finish_reason=_FINISH_REASONS[finish],
            usage=pb.Usage(
                prompt_tokens=len(self._job.prompt),
                completion_tokens=self._token_count,
                cached_tokens=stream.cached_tokens,
            ),
            route=stream.route,
            seed=self._job.sampling.seed,
            first_token_seconds=self._first_token_seconds,
            total_seconds=seconds,
        )
