"""The public gRPC services: InferenceService and AdminService."""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

import grpc
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from crossfeed.cluster.router.api.grpc_interceptor import PARENT
from crossfeed.cluster.router.api.grpc_messages import write_large
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.deployments import Deployments
from crossfeed.cluster.router.frontend.input_processor import PromptInput
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.channels import token_metadata
from crossfeed.core.protocol.events import Logprobs
from crossfeed.proto import admin_pb2
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto.admin_pb2_grpc import AdminServiceServicer

_Context = grpc.aio.ServicerContext[Any, Any]
_Unary = TypeVar("_Unary", pb.GenerateResponse, pb.ChatResponse)
_Response = pb.GenerateResponse | pb.ChatResponse | pb.GenerateStreamResponse | pb.ChatStreamResponse

_BYTES_PER_LOGPROB = 16  # as `run_in_thread_if_large` counts work


class InferenceServicer:
    """Its streams write instead of yielding: gRPC abandons a generator without closing it, and work would go on."""

    def __init__(self, state: ServerState) -> None:
        self._state = state

    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> pb.GenerateResponse:
        return await self._unary(request, pb.GenerateResponse())

    async def Chat(self, request: pb.ChatRequest, context: _Context) -> pb.ChatResponse:
        return await self._unary(request, pb.ChatResponse())

    async def GenerateStream(self, request: pb.GenerateStreamRequest, context: _Context) -> None:
        await self._stream(request, context, pb.GenerateStreamResponse)

    async def ChatStream(self, request: pb.ChatStreamRequest, context: _Context) -> None:
        await self._stream(request, context, pb.ChatStreamResponse)

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        if not (kind := request.WhichOneof("request")):
            raise RequestError("give either generate or chat")
        token_ids = await self._state.llm.tokenize(PARENT.get(), getattr(request, kind))
        return pb.TokenizeResponse(token_ids=token_ids)

    async def ListModels(self, request: pb.ListModelsRequest, context: _Context) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=self._state.models())

    async def _unary(self, prompt: PromptInput, response: _Unary) -> _Unary:
        parent = PARENT.get()
        chunks = await self._state.llm.collect(parent, [prompt])
        for chunk in chunks:
            _fill(choice := response.choices.add(), chunk)
            await _add_logprobs(choice.logprobs, parent, chunk.token_ids, chunk.logprobs)
        await _add_prompt_fields(response, parent, chunks[0].prompt_logprobs or ())
        return response

    async def _stream(
        self,
        request: pb.GenerateStreamRequest | pb.ChatStreamRequest,
        context: _Context,
        new_response: Callable[..., pb.GenerateStreamResponse | pb.ChatStreamResponse],
    ) -> None:
        parent = PARENT.get()
        parent.resume = request.resume if request.HasField("resume") else None
        async with aclosing(self._state.llm.generate(parent, [request.request])) as chunks:
            async for chunk in chunks:
                response = new_response()
                if chunk.prompt_logprobs is not None:
                    await _add_prompt_fields(response, parent, chunk.prompt_logprobs)
                _fill(response.delta, chunk)
                if chunk.logprobs:
                    await _add_logprobs(response.delta.logprobs, parent, chunk.token_ids, chunk.logprobs)
                try:
                    await (
                        write_large(context, response) if chunk.prompt_logprobs else context.write(response)
                    )
                except grpc.aio.InternalError:
                    raise ConnectionResetError from None


class AdminServicer(AdminServiceServicer):
    """Serves the status itself, and forwards the rest to the controller of the model that is named."""

    def __init__(self, deployments: Deployments) -> None:
        self._deployments = deployments

    async def GetStatus(self, request: admin_pb2.GetStatusRequest, context: _Context) -> Any:
        return self._deployments.status(request.model)

    async def GetProfile(self, request: admin_pb2.GetProfileRequest, context: _Context) -> Any:
        return await self._forward("GetProfile", request, context)

    async def Scale(self, request: admin_pb2.ScaleRequest, context: _Context) -> Any:
        return await self._forward("Scale", request, context)

    async def Drain(self, request: admin_pb2.DrainRequest, context: _Context) -> Any:
        return await self._forward("Drain", request, context)

    async def Switch(self, request: admin_pb2.SwitchRequest, context: _Context) -> Any:
        return await self._forward("Switch", request, context)

    async def Apply(self, request: admin_pb2.ApplyRequest, context: _Context) -> Any:
        return await self._forward("Apply", request, context)

    async def GetDeployment(self, request: admin_pb2.GetDeploymentRequest, context: _Context) -> Any:
        return await self._forward("GetDeployment", request, context)

    async def GetLogs(self, request: admin_pb2.GetLogsRequest, context: _Context) -> Any:
        return await self._forward("GetLogs", request, context)

    async def Trace(self, request: admin_pb2.TraceRequest, context: _Context) -> Any:
        return await self._forward("Trace", request, context)

    async def _forward(self, method: str, request: Any, context: _Context) -> Any:
        _, deployment = self._deployments.administered(request.model)
        if (stub := deployment.admin()) is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this router cannot reach the controller")
        try:
            return await getattr(stub, method)(request, metadata=token_metadata())
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details() or "")


def _fill(choice: pb.Choice, chunk: OutputChunk) -> None:
    """Copies all but the logprobs."""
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


async def _add_prompt_fields(
    response: _Response, parent: ParentRequest, logprobs: Sequence[Logprobs]
) -> None:
    """Adds the fields that a response has once for all its choices."""
    response.origin.cached_tokens = parent.cached_tokens(0)
    response.origin.MergeFrom(parent.origin)
    token_ids = parent.children[0].prompt[1 : len(logprobs) + 1]
    await _add_logprobs(response.prompt_logprobs, parent, token_ids, logprobs)


async def _add_logprobs(
    field: "RepeatedCompositeFieldContainer[pb.TokenLogprobs]",
    parent: ParentRequest,
    token_ids: Sequence[int],
    logprobs: Sequence[Logprobs],
) -> None:
    """Fills the field in place, since copying a finished list would hold the GIL throughout."""

    def add() -> None:
        label = parent.tokenizer.label
        for token_id, entry in zip(token_ids, logprobs, strict=False):
            added = field.add(
                chosen=pb.Logprob(token_id=token_id, text=label(token_id), logprob=entry.chosen)
            )
            for candidate, logprob in entry.top:
                added.top.add(token_id=candidate, text=label(candidate), logprob=logprob)

    count = len(logprobs) * (1 + len(logprobs[0].top)) if logprobs else 0
    await run_in_thread_if_large(_BYTES_PER_LOGPROB * count, add)
