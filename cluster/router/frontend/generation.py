"""The request path that gRPC and HTTP share: a prompt goes in, text comes out."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from crossfeed.cluster.router import metrics
from crossfeed.cluster.router.frontend.admission import ClientRequest, admission_work, admit, read_prompt
from crossfeed.cluster.router.frontend.backend import Backend, TokenStream
from crossfeed.cluster.router.frontend.input_processor import InputProcessors
from crossfeed.cluster.router.frontend.job import ParentRequest, Visit
from crossfeed.cluster.router.frontend.output_processor import OutputChunk, OutputProcessor, join_chunks
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.core.errors import ErrorCode, ModelReplaced, RequestError
from crossfeed.proto import inference_pb2 as pb

T = TypeVar("T")
Send = Callable[[OutputChunk], Awaitable[object]]

_CLIENTS_FAULTS = (ErrorCode.INVALID_ARGUMENT, ErrorCode.NOT_FOUND, ErrorCode.FAILED_PRECONDITION)
_BYTES_PER_TOKEN = 8  # as `offload` counts work


class Generator:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.text_sides = InputProcessors(backend)

    async def serve(
        self,
        requests: Sequence[ClientRequest],
        visit: Visit,
        answer: Callable[[list[ParentRequest]], Awaitable[T]],
        resume: pb.Resume | None = None,
    ) -> T:
        """`answer` is to `run` or `gather` the jobs. If their weights go before any token, it is given new ones."""
        lost: list[str] = []
        while True:
            jobs = [await self.admit(request, visit, resume) for request in requests]
            if (models := [job.order.model_id for job in jobs]) == lost:  # it names no others
                metrics.REQUESTS.labels("error").inc()
                raise ModelReplaced
            try:
                return await answer(jobs)
            except ModelReplaced:
                if visit.begun:
                    raise
                lost = models
                visit.summaries.clear()

    async def admit(
        self, request: ClientRequest, visit: Visit, resume: pb.Resume | None = None
    ) -> ParentRequest:
        """Raises RequestError. No work starts until `run`."""
        try:
            model = self._backend.choose_model(request.model, resume.origin.model_id if resume else "")
            side = await self.text_sides.of(model)
            job = await run_in_thread_if_large(
                admission_work(request, resume), lambda: admit(request, resume, model, side, visit)
            )
            visit.request_id, visit.resumed = job.origin.request_id, resume is not None
            if job.order.sampling.grammar:
                await side.grammars.check(job.order.sampling.grammar)
        except RequestError as error:
            metrics.REQUESTS.labels("invalid" if error.code in _CLIENTS_FAULTS else "error").inc()
            raise
        visit.admitted = time.monotonic()
        return job

    async def tokenize(self, request: ClientRequest) -> Sequence[int]:
        model = self._backend.choose_model(request.model)
        side = await self.text_sides.of(model)
        return await run_in_thread_if_large(
            request.ByteSize(), lambda: read_prompt(request, side.tokenizer, model, time.time())[0]
        )

    async def run(self, jobs: Sequence[ParentRequest], visit: Visit, send: Send) -> None:
        """Sends every choice's chunks, one at a time. If one choice fails, or this is cancelled, all work ends."""
        if (
            len(jobs) == len(jobs[0].choices) == 1 and not visit.resumed
        ):  # the usual case needs no task and no lock
            return await self._run_choice(jobs[0], 0, OutputProcessor(jobs[0], 0, 0), visit, send)
        turn, first_index = asyncio.Lock(), 0
        try:
            async with asyncio.TaskGroup() as group:
                for job in jobs:
                    begun = asyncio.Event()
                    if visit.resumed:
                        begun.set()
                    for choice, answer in (await _unfinished_answers(job, first_index)).items():
                        group.create_task(
                            self._run_choice(job, choice, answer, visit, _in_turn(send, turn, begun, job))
                        )
                    first_index += len(job.choices)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def gather(self, jobs: Sequence[ParentRequest], visit: Visit) -> list[OutputChunk]:
        """Each choice whole, in order."""
        parts: list[list[OutputChunk]] = [[] for job in jobs for _ in job.choices]

        async def keep(chunk: OutputChunk) -> None:
            parts[chunk.index].append(chunk)

        await self.run(jobs, visit, keep)
        return await run_in_thread_if_large(
            sum(map(len, parts)), lambda: [join_chunks(chunks) for chunks in parts]
        )

    async def _run_choice(
        self, job: ParentRequest, choice: int, answer: OutputProcessor, visit: Visit, send: Send
    ) -> None:
        order, first_token_seconds, outcome = job.order_for(choice), None, "cancelled"
        if visit.begun or visit.resumed:
            order = replace(order, bound=True)
        stream = None
        try:
            with self._backend.open(order) as stream:
                metrics.PROMPT_TOKENS.inc(len(order.prompt))
                async for burst in stream:
                    chunk = answer.extend(burst)
                    metrics.GENERATED_TOKENS.inc(len(chunk.token_ids))
                    if first_token_seconds is None:
                        visit.begun, first_token_seconds = True, time.monotonic() - visit.arrived
                        metrics.TIME_TO_FIRST_TOKEN.observe(first_token_seconds)
                        metrics.CACHED_TOKENS.inc(stream.cached_tokens)
                        if not (choice or visit.resumed):
                            job.origin.cached_tokens = min(stream.cached_tokens, len(order.prompt))
                            chunk.prompt_logprobs = stream.prompt_logprobs
                    if answer.finish:
                        break
                    await send(chunk)
                else:
                    raise RequestError("the answer ended without a reason", ErrorCode.INTERNAL)
            outcome = "length" if answer.finish == pb.FINISH_REASON_LENGTH else "stop"
        except ModelReplaced:
            outcome, stream = "", None  # it has not ended
            if visit.begun:  # another choice has tokens from these weights, so this one waits for them
                return await self._run_choice(job, choice, answer, visit, send)
            raise
        except ConnectionError:  # from `send`: the client left
            raise
        except Exception:
            outcome = "error"
            raise
        finally:
            if outcome:
                metrics.REQUESTS.labels(outcome).inc()
            if stream is not None:  # also of an unfinished choice, for the log
                summary = _summarise(job, answer, stream)
                summary.seed, summary.first_token_seconds = order.sampling.seed, first_token_seconds or 0
                summary.total_seconds = time.monotonic() - visit.arrived
                visit.summaries.append(summary)
        metrics.REQUEST_DURATION.observe(summary.total_seconds)
        chunk.summary = summary
        # Only now, so that work past a stop string is cancelled however slow the reader is.
        await send(chunk)


async def _unfinished_answers(job: ParentRequest, first_index: int) -> dict[int, OutputProcessor]:
    def replay() -> dict[int, OutputProcessor]:
        answers = {}
        for choice, progress in enumerate(job.choices):
            if not progress.finished:
                answers[choice] = OutputProcessor(job, choice, first_index + choice)
                answers[choice].replay(progress)
        return answers

    return await run_in_thread_if_large(
        _BYTES_PER_TOKEN * sum(len(progress.token_ids) for progress in job.choices), replay
    )


def _in_turn(send: Send, turn: asyncio.Lock, begun: asyncio.Event, job: ParentRequest) -> Send:
    """A job's first chunk says what its choices share, so their chunks wait for it."""

    async def send_in_turn(chunk: OutputChunk) -> None:
        if chunk.prompt_logprobs is None:
            await begun.wait()
            if chunk.summary:  # it may have ended before the first choice began
                chunk.summary.usage.cached_tokens = job.origin.cached_tokens
        async with turn:
            begun.set()
            await send(chunk)

    return send_in_turn


def _summarise(job: ParentRequest, answer: OutputProcessor, stream: TokenStream) -> pb.Summary:
    summary = pb.Summary(
        request_id=job.origin.request_id,
        finish_reason=answer.finish,
        usage=pb.Usage(
            prompt_tokens=len(job.order.prompt),
            completion_tokens=answer.token_count,
            cached_tokens=job.origin.cached_tokens,
            reasoning_tokens=answer.reasoning_tokens,
        ),
        route=stream.route,
    )
    summary.route.queue_seconds, summary.route.prefill_seconds, _ = stream.first_token
    summary.route.failovers = stream.failovers
    return summary
