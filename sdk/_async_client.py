"""The asyncio client. Its methods mean what `Client`'s do."""

# The timeouts become gRPC deadlines, which the server sees too.
# ruff: noqa: ASYNC109

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, Unpack

import grpc

from crossfeed._batch import BatchRun
from crossfeed._channels import ChannelFactory, Tls
from crossfeed._errors import CrossfeedError
from crossfeed._requests import PreparedRequest, chat_request, text_request
from crossfeed._session import ClientSession, Operation, Result, RpcCall, rpcs_of
from crossfeed._stream_state import ClientStreamState
from crossfeed._types import (
    Answer,
    ChatOptions,
    Chunk,
    LogPage,
    Message,
    Model,
    Options,
    Plan,
    Prompt,
    Status,
)


class AsyncStream:
    """An iterator of output chunks. Closing it, leaving its block or cancelling its reader aborts the request."""

    _call: Any = None

    def __init__(self, state: ClientStreamState, send: Callable[[RpcCall], Any]) -> None:
        self._state = state
        self._send = send
        self._closed = asyncio.Event()
        self._call = send(state.next_call())

    @property
    def request_id(self) -> str | None:
        return self._state.request_id

    async def answer(self) -> Answer:
        async with self:
            async for _ in self:
                pass
        return self._state.answer()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while not self._closed.is_set():
            failure = None
            try:
                if (response := await self._call.read()) is not grpc.aio.EOF:
                    return self._state.received(response)
            except grpc.RpcError as error:
                failure = error
            except asyncio.CancelledError:
                if _is_cancelling():
                    await self.aclose()
                    raise
            if self._closed.is_set() or (pause := self._state.ended(failure)) is None:
                break
            with self._state.pausing(self._closed.set):
                await _wait(self._closed, pause)
            if not self._closed.is_set():
                self._call = self._send(self._state.next_call())
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._closed.set()
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        # gRPC's call sits in a reference cycle, so the work would go on until the next collection.
        if self._call is not None:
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
        self._channel_factory = ChannelFactory(address, tls)
        self._model = model
        self._session = ClientSession(self._channel_factory.addresses, api_key, admin_key, retries, model)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._channels: list[grpc.aio.Channel] = []
        self._rpcs: dict[str, dict[str, Any]] = {}
        self._starting = 0

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Answer:
        await self._yield_to_earlier_calls()
        return await self.stream(prompt, timeout=timeout, **options).answer()

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncStream:
        return self._stream(text_request(self._model, prompt, options), timeout)

    async def chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> Answer:
        await self._yield_to_earlier_calls()
        return await self.stream_chat(messages, timeout=timeout, **options).answer()

    def stream_chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncStream:
        return self._stream(chat_request(self._model, messages, options), timeout)

    async def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 32,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> list[Answer]:
        batch = BatchRun(prompts, lambda prompt: text_request(self._model, prompt, options), concurrency)
        return await self._run_batch(batch, timeout)

    async def chat_batch(
        self,
        conversations: Iterable[Sequence[Message]],
        *,
        concurrency: int = 32,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Answer]:
        batch = BatchRun(conversations, lambda each: chat_request(self._model, each, options), concurrency)
        return await self._run_batch(batch, timeout)

    async def tokenize(self, prompt: str, *, timeout: float | None = None) -> list[int]:
        return await self._run(self._session.tokenize(text_request(self._model, prompt, {}), timeout))

    async def tokenize_chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> list[int]:
        return await self._run(self._session.tokenize(chat_request(self._model, messages, options), timeout))

    async def models(self, *, timeout: float | None = 10) -> list[Model]:
        return await self._run(self._session.models(timeout))

    async def status(self, *, timeout: float | None = 10) -> Status:
        return await self._run(self._session.status(timeout))

    async def profile(self, *, timeout: float | None = 10) -> str:
        return await self._run(self._session.profile(timeout))

    async def deployment(self, *, timeout: float | None = 10) -> str:
        return await self._run(self._session.deployment(timeout))

    async def logs(
        self,
        group: str,
        *,
        rank: int | None = None,
        cursor: Mapping[str, int] | None = None,
        wait: bool = False,
        timeout: float | None = 60,
    ) -> LogPage:
        return await self._run(self._session.logs(group, rank, cursor, wait, timeout))

    async def trace(
        self,
        group: str,
        *,
        steps: int = 5,
        rank: int | None = None,
        wait_seconds: float = 60,
        timeout: float | None = None,
    ) -> str:
        return await self._run(self._session.trace(group, steps, rank, wait_seconds, timeout))

    async def wait_until_ready(self, timeout: float | None = None) -> Status:
        return await self._run(self._session.wait_until_ready(timeout))

    async def scale(
        self,
        *,
        prefill: int | None = None,
        decode: int | None = None,
        dry_run: bool = False,
        timeout: float | None = 60,
    ) -> Plan:
        return await self._run(self._session.scale(prefill, decode, dry_run, timeout))

    async def drain(
        self, group: str, *, shrink: bool = False, dry_run: bool = False, timeout: float | None = 60
    ) -> Plan:
        return await self._run(self._session.drain(group, shrink, dry_run, timeout))

    async def switch(
        self, group: str, role: str, *, dry_run: bool = False, timeout: float | None = 60
    ) -> Plan:
        return await self._run(self._session.switch(group, role, dry_run, timeout))

    async def apply(
        self,
        deployment: str | os.PathLike[str],
        *,
        in_place: bool = False,
        dry_run: bool = False,
        timeout: float | None = 300,
    ) -> Plan:
        return await self._run(self._session.apply(deployment, in_place, dry_run, timeout))

    async def wait_until_settled(self, plan: Plan, timeout: float | None = None) -> Status:
        return await self._run(self._session.wait_until_settled(plan, timeout))

    async def aclose(self) -> None:
        self._session.close()
        for channel in self._channels:
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _yield_to_earlier_calls(self) -> None:
        """gRPC sends a call at the loop's next turn, so of many that start together none would leave until all
        were built. They go in waves that double instead, which costs the last of a thousand ten turns."""
        self._starting += 1
        try:
            for _ in range(self._starting.bit_length()):
                await asyncio.sleep(0)
        finally:
            self._starting -= 1

    def _send(self, call: RpcCall) -> Any:
        # A channel binds to the loop that is current when it is made, and there may be none in __init__.
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError(
                "an AsyncClient belongs to the event loop of its first call: make one for each"
            )
        if call.address not in self._rpcs:
            self._channels.append(self._channel_factory.open_async(call.address))
            self._rpcs[call.address] = rpcs_of(self._channels[-1])
        return call.start(self._rpcs[call.address])

    def _stream(self, request: PreparedRequest, timeout: float | None) -> AsyncStream:
        return AsyncStream(ClientStreamState(self._session, request, timeout), self._send)

    async def _run(self, operation: Operation[Result]) -> Result:
        outcome = None
        while True:
            try:
                step = operation.send(outcome)
            except StopIteration as end:
                result: Result = end.value
                return result
            if not isinstance(step, RpcCall):
                closed = asyncio.Event()
                with self._session.pausing(closed.set):
                    await _wait(closed, step)
                continue
            try:
                outcome = await self._send(step)
            except grpc.RpcError as failure:
                outcome = failure
            except asyncio.CancelledError:
                if not _is_cancelling():
                    self._session.check_open()
                raise

    async def _run_batch(self, batch: BatchRun, timeout: float | None) -> list[Answer]:
        async def work() -> None:
            await self._yield_to_earlier_calls()
            for index, request in batch.take():
                try:
                    batch.record(index, await self._stream(request, timeout).answer())
                except CrossfeedError as error:
                    batch.record(index, error)

        async with asyncio.TaskGroup() as workers:
            for _ in range(batch.workers):
                workers.create_task(work())
        return batch.answers()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _is_cancelling() -> bool:
    """gRPC also raises CancelledError in a task that nobody cancelled, once its call has been."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
