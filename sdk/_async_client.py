"""The asyncio client. Its methods mean what `Client`'s do."""

# The timeouts become gRPC deadlines, which the server sees too.
# ruff: noqa: ASYNC109

import asyncio
import os
from collections.abc import Sequence
from typing import Self, Unpack

import grpc

from crossfeed import _wire as wire
from crossfeed._admin_types import Plan, Status
from crossfeed._attempts import Attempts, error_from
from crossfeed._channels import Dialler, Tls
from crossfeed._errors import CrossfeedError
from crossfeed._session import Call, Methods, Operation, Result, Session, apply_request
from crossfeed._types import Answer, Chunk, Message, Prompt, Sampling
from crossfeed.proto import admin_pb2 as admin
from crossfeed.proto import inference_pb2 as pb


class AsyncStream:
    """An answer's chunks. Closing it, or leaving its `async with` block, cancels the work."""

    def __init__(
        self, call: "grpc.aio.UnaryStreamCall[pb.GenerateRequest, pb.GenerateResponse]", attempts: Attempts
    ) -> None:
        self._call = call
        self._attempts = attempts
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            response = await self._call.read()
        except grpc.RpcError as failure:
            raise error_from(failure) from None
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

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        model: str = "",
        api_key: str | None = None,
        admin_key: str | None = None,
        tls: Tls | bool = False,
        retries: int = 5,
    ) -> None:
        self._dialler = Dialler(address, tls)
        self._model = model
        self._session = Session(self._dialler.addresses, api_key, admin_key, retries)
        self._channels: list[grpc.aio.Channel] = []
        self._methods: dict[str, Methods] = {}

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
        return await self._run(self._session.status(timeout))

    async def wait_until_ready(self, *, timeout: float | None = None) -> Status:
        return await self._run(self._session.wait_until_ready(timeout))

    async def scale(
        self,
        *,
        prefill: int | None = None,
        decode: int | None = None,
        dry_run: bool = False,
        timeout: float | None = 60,
    ) -> Plan:
        request = admin.ScaleRequest(prefill_groups=prefill, decode_groups=decode, dry_run=dry_run)
        return await self._run(self._session.change("Scale", request, timeout))

    async def drain(
        self, group: str, *, shrink: bool = False, dry_run: bool = False, timeout: float | None = 60
    ) -> Plan:
        request = admin.DrainRequest(group=group, shrink=shrink, dry_run=dry_run)
        return await self._run(self._session.change("Drain", request, timeout))

    async def switch(
        self, group: str, role: str, *, dry_run: bool = False, timeout: float | None = 60
    ) -> Plan:
        request = admin.SwitchRequest(group=group, role=role, dry_run=dry_run)
        return await self._run(self._session.change("Switch", request, timeout))

    async def apply(
        self, deployment: str | os.PathLike[str], *, dry_run: bool = False, timeout: float | None = 60
    ) -> Plan:
        return await self._run(self._session.change("Apply", apply_request(deployment, dry_run), timeout))

    async def wait_until_settled(self, plan: Plan, timeout: float | None = None) -> Status:
        return await self._run(self._session.wait_until_settled(plan, timeout))

    async def aclose(self) -> None:
        for channel in self._channels:
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _send(self, call: Call):
        # A channel binds to the loop that is current when it is made, and there may be none in __init__.
        if call.address not in self._methods:
            self._channels.append(self._dialler.open_async(call.address))
            self._methods[call.address] = Methods(self._channels[-1])
        return self._methods[call.address].start(call)

    def _start(self, request: pb.GenerateRequest, timeout: float | None) -> AsyncStream:
        attempts = self._session.attempts(timeout)
        return AsyncStream(self._send(self._session.call("Generate", request, attempts)), attempts)

    async def _run(self, operation: Operation[Result]) -> Result:
        outcome = None
        while True:
            try:
                step = operation.send(outcome)
            except StopIteration as end:
                return end.value
            try:
                outcome = await (self._send(step) if isinstance(step, Call) else asyncio.sleep(step))
            except grpc.RpcError as failure:
                outcome = failure


async def _whole(stream: AsyncStream) -> Answer:
    async with stream:
        return wire.answer_from([chunk async for chunk in stream])
