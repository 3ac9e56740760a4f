"""The public InferenceService."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import grpc

from crossfeed.cluster.router.api.grpc_interceptor import VISIT
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.admission import ClientRequest
from crossfeed.cluster.router.frontend.job import ParentRequest
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.request import Logprobs
from crossfeed.proto import inference_pb2 as pb

_Context = grpc.aio.ServicerContext[Any, Any]

_BYTES_PER_LOGPROB = 16  # as `offload` counts work


class Inference:
    """Its streams write instead of yielding: gRPC abandons a generator without closing it, and work would go on."""

    def __init__(self, hall: ServerState) -> None:
        self._hall = hall
        self._generator = hall.generator

    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> pb.GenerateResponse:
        return pb.GenerateResponse(**await self._whole(request))

    async def Chat(self, request: pb.ChatRequest, context: _Context) -> pb.ChatResponse:
        return pb.ChatResponse(**await self._whole(request))

    async def GenerateStream(self, request: pb.GenerateStreamRequest, context: _Context) -> None:
        await self._stream(request, context, pb.GenerateStreamResponse)

    async def ChatStream(self, request: pb.ChatStreamRequest, context: _Context) -> None:
        await self._stream(request, context, pb.ChatStreamResponse)

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        if not (kind := request.WhichOneof("request")):
            raise RequestError("give either generate or chat")
        return pb.TokenizeResponse(token_ids=await self._generator.tokenize(getattr(request, kind)))

    async def ListModels(self, request: pb.ListModelsRequest, context: _Context) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=self._hall.models())

    async def _whole(self, request: ClientRequest) -> dict[str, Any]:
        visit = VISIT.get()

        async def gather(jobs: list[ParentRequest]) -> tuple[ParentRequest, list[OutputChunk]]:
            return jobs[0], await self._generator.gather(jobs, visit)

        job, chunks = await self._generator.serve([request], visit, gather)
        choices = [pb.Choice() for _ in chunks]
        for choice, chunk in zip(choices, chunks, strict=True):
            _fill(choice, chunk)
            choice.logprobs.extend(await _describe(job, chunk.token_ids, chunk.logprobs))
        prompt_logprobs = await _describe_prompt(job, chunks[0].prompt_logprobs or ())
        return {"origin": job.origin, "choices": choices, "prompt_logprobs": prompt_logprobs}

    async def _stream(
        self,
        asked: pb.GenerateStreamRequest | pb.ChatStreamRequest,
        context: _Context,
        new_response: Callable[[], pb.GenerateStreamResponse | pb.ChatStreamResponse],
    ) -> None:
        visit = VISIT.get()

        async def send(job: ParentRequest, chunk: OutputChunk) -> None:
            response = new_response()
            _fill(response.delta, chunk)
            if chunk.logprobs:
                response.delta.logprobs.extend(await _describe(job, chunk.token_ids, chunk.logprobs))
            if chunk.prompt_logprobs is not None:
                response.origin.CopyFrom(job.origin)
                response.prompt_logprobs.extend(await _describe_prompt(job, chunk.prompt_logprobs))
            try:
                await context.write(response)
            except grpc.aio.InternalError:
                raise ConnectionResetError from None

        await self._generator.serve(
            [asked.request],
            visit,
            lambda jobs: self._generator.run(jobs, visit, partial(send, jobs[0])),
            asked.resume if asked.HasField("resume") else None,
        )


def _fill(choice: pb.Choice, chunk: OutputChunk) -> None:
    """All but the logprobs."""
    choice.text = chunk.text
    choice.token_ids.extend(chunk.token_ids)
    choice.position = chunk.position
    if chunk.index:
        choice.index = chunk.index
    if chunk.reasoning or chunk.calls:
        choice.reasoning = chunk.reasoning
        choice.tool_calls.extend(chunk.calls)
    if chunk.summary is not None:
        choice.summary.CopyFrom(chunk.summary)


async def _describe_prompt(job: ParentRequest, logprobs: Sequence[Logprobs]) -> list[pb.TokenLogprobs]:
    return await _describe(job, job.order.prompt[1 : len(logprobs) + 1], logprobs)


async def _describe(
    job: ParentRequest, token_ids: Sequence[int], logprobs: Sequence[Logprobs]
) -> list[pb.TokenLogprobs]:
    def describe(token_id: int, entry: Logprobs) -> pb.TokenLogprobs:
        chosen, *top = (
            pb.Logprob(token_id=candidate, text=job.tokenizer.label(candidate), logprob=logprob)
            for candidate, logprob in ((token_id, entry.chosen), *entry.top)
        )
        return pb.TokenLogprobs(chosen=chosen, top=top)

    count = len(logprobs) * (1 + len(logprobs[0].top)) if logprobs else 0
    return await run_in_thread_if_large(
        _BYTES_PER_LOGPROB * count, lambda: list(map(describe, token_ids, logprobs))
    )
