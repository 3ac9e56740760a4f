"""The asyncio client. Its methods mean what `Client`'s do."""

# The timeouts become gRPC deadlines, which the server sees too.
# ruff: noqa: ASYNC109

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Self, Unpack

import grpc

from crossfeed import _wire as wire
from crossfeed._errors import CrossfeedError, DeadlineExceededError, UnavailableError
from crossfeed._types import DEFAULT_ADDRESS, Answer, Chunk, Message, Prompt, Sampling, Status
from crossfeed.proto import admin_pb2, admin_pb2_grpc
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto import inference_pb2_grpc as rpc


class AsyncStream:
    """An answer's chunks. Closing it, or leaving its `async with` block, cancels the work."""

    def __init__(
        self, call: "grpc.aio.UnaryStreamCall[pb.GenerateRequest, pb.GenerateResponse]", address: str
    ) -> None:
        self._call = call
        self._address = address
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            response = await self._call.read()
        except grpc.RpcError as failure:
            raise wire.error_from(failure, self._address) from None
        except asyncio.CancelledError:
            # gRPC also raises this in a task that nobody cancelled, once the call has been.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if self._closed:
                raise StopAsyncIteration from None
            raise CrossfeedError("the client was closed") from None
        if not isinstance(response, pb.GenerateResponse):  # grpc.aio.EOF
            raise StopAsyncIteration
        return wire.chunk_from(response)

    async def aclose(self) -> None:
        self._closed = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        # gRPC's call sits in a reference cycle, so the work would go on until the next collection.
        self._call.cancel()


class AsyncClient:
    """A connection to a cluster. It belongs to the event loop of its first call."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, model: str = "") -> None:
        self._address = address
        self._model = model
        self._channel: grpc.aio.Channel | None = None

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **sampling: Unpack[Sampling]
    ) -> Answer:
        return await _whole(self.stream(prompt, timeout=timeout, **sampling))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **sampling: Unpack[Sampling]
    ) -> AsyncStream:
        return self._start(wire.text_request(self._model, prompt, sampling), timeout)

    async def chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **sampling: Unpack[Sampling]
    ) -> Answer:
        return await _whole(self.stream_chat(messages, timeout=timeout, **sampling))

    def stream_chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **sampling: Unpack[Sampling]
    ) -> AsyncStream:
        return self._start(wire.chat_request(self._model, messages, sampling), timeout)

    async def status(self, *, timeout: float | None = 10) -> Status:
        admin = admin_pb2_grpc.AdminServiceStub(self._connect())
        try:
            return wire.status_from(await admin.GetStatus(admin_pb2.GetStatusRequest(), timeout=timeout))
        except grpc.RpcError as failure:
            raise wire.error_from(failure, self._address) from None

    async def wait_until_ready(self, *, timeout: float | None = None) -> Status:
        status = None
        try:
            async with asyncio.timeout(timeout):
                while True:
                    with suppress(UnavailableError, DeadlineExceededError):
                        status = await self.status()
                        if status.ready:
                            return status
                    await asyncio.sleep(wire.POLL_SECONDS)
        except TimeoutError:
            raise wire.not_ready(self._address, timeout, status) from None

    async def aclose(self) -> None:
        if self._channel is not None:
            await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _connect(self) -> grpc.aio.Channel:
        # A channel binds to the loop that is current when it is made, and there may be none in __init__.
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(self._address, wire.channel_options(self._address))
        return self._channel

    def _start(self, request: pb.GenerateRequest, timeout: float | None) -> AsyncStream:
        inference = rpc.InferenceServiceStub(self._connect())
        return AsyncStream(inference.Generate(request, timeout=timeout), self._address)


async def _whole(stream: AsyncStream) -> Answer:
    async with stream:
        return wire.answer_from([chunk async for chunk in stream])
