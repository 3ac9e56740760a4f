"""The blocking client."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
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


class Stream:
    """An iterator of output chunks. Closing it, from any thread, or leaving its `with` block aborts the request."""

    def __init__(self, state: ClientStreamState, send: Callable[[RpcCall], Any]) -> None:
        self._state = state
        self._send = send
        self._closed = threading.Event()
        self._call = send(state.next_call())

    @property
    def request_id(self) -> str | None:
        """The request's id, known from the first chunk on."""
        return self._state.request_id

    def answer(self) -> Answer:
        """Reads the remaining chunks, and returns the whole output."""
        with self:
            for _ in self:
                pass
        return self._state.answer()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        while not self._closed.is_set():
            failure = None
            try:
                return self._state.received(next(self._call))
            except StopIteration:
                pass
            except grpc.RpcError as error:
                failure = error
            if self._closed.is_set() or (pause := self._state.ended(failure)) is None:
                break
            with self._state.pausing(self._closed.set):
                self._closed.wait(pause)
            if not self._closed.is_set():
                self._call = self._send(self._state.next_call())
        self.close()  # also a call that was sent just as another thread closed
        raise StopIteration

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """A connection to a cluster, which threads may share. Timeouts are seconds for a whole call, with its retries."""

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
        """`address` is one router's HOST:PORT, or several of one cluster.

        The address and the keys default to CROSSFEED_ADDRESS, CROSSFEED_API_KEY and CROSSFEED_ADMIN_KEY.
        `model` picks among a router's deployments. A router that does not serve it refuses the requests.
        """
        channel_factory = ChannelFactory(address, tls)
        self._model = model
        self._session = ClientSession(channel_factory.addresses, api_key, admin_key, retries, model)
        self._channels = {address: channel_factory.open(address) for address in channel_factory.addresses}
        self._rpcs = {address: rpcs_of(channel) for address, channel in self._channels.items()}

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Answer:
        """Continues text or token ids."""
        return self.stream(prompt, timeout=timeout, **options).answer()

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Stream:
        return self._stream(text_request(self._model, prompt, options), timeout)

    def chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> Answer:
        """Generates the assistant's next message, with the checkpoint's chat template."""
        return self.stream_chat(messages, timeout=timeout, **options).answer()

    def stream_chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> Stream:
        return self._stream(chat_request(self._model, messages, options), timeout)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 32,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> list[Answer]:
        """Returns results in the prompts' order. `timeout` is per request. If some fail, `BatchError` has the rest."""
        batch = BatchRun(prompts, lambda prompt: text_request(self._model, prompt, options), concurrency)
        return self._run_batch(batch, timeout)

    def chat_batch(
        self,
        conversations: Iterable[Sequence[Message]],
        *,
        concurrency: int = 32,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Answer]:
        batch = BatchRun(conversations, lambda each: chat_request(self._model, each, options), concurrency)
        return self._run_batch(batch, timeout)

    def tokenize(self, prompt: str, *, timeout: float | None = None) -> list[int]:
        return self._run(self._session.tokenize(text_request(self._model, prompt, {}), timeout))

    def tokenize_chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> list[int]:
        """The prompt that `chat` would make of the same arguments."""
        return self._run(self._session.tokenize(chat_request(self._model, messages, options), timeout))

    def models(self, *, timeout: float | None = 10) -> list[Model]:
        return self._run(self._session.models(timeout))

    def status(self, *, timeout: float | None = 10) -> Status:
        return self._run(self._session.status(timeout))

    def profile(self, *, timeout: float | None = 10) -> str:
        """The cluster's measured step costs, as the JSON that `crossfeed simulate` reads."""
        return self._run(self._session.profile(timeout))

    def deployment(self, *, timeout: float | None = 10) -> str:
        """The deployment in force, as the text of a file with every key."""
        return self._run(self._session.deployment(timeout))

    def logs(
        self,
        group: str,
        *,
        rank: int | None = None,
        cursor: Mapping[str, int] | None = None,
        wait: bool = False,
        timeout: float | None = 60,
    ) -> LogPage:
        """The lines that a group's ranks wrote after an earlier page's `cursor`. `wait` waits up to 10 s for one."""
        return self._run(self._session.logs(group, rank, cursor, wait, timeout))

    def trace(
        self,
        group: str,
        *,
        steps: int = 5,
        rank: int | None = None,
        wait_seconds: float = 60,
        timeout: float | None = None,
    ) -> str:
        """The profiler's trace of a group's next steps, which must run within `wait_seconds`, as JSON for Perfetto."""
        return self._run(self._session.trace(group, steps, rank, wait_seconds, timeout))

    def wait_until_ready(self, timeout: float | None = None) -> Status:
        """Waits until the cluster can serve, even if nothing listens at the address yet."""
        return self._run(self._session.wait_until_ready(timeout))

    def scale(
        self,
        *,
        prefill: int | None = None,
        decode: int | None = None,
        dry_run: bool = False,
        timeout: float | None = 60,
    ) -> Plan:
        """Sets the number of groups in each role that is given."""
        return self._run(self._session.scale(prefill, decode, dry_run, timeout))

    def drain(
        self, group: str, *, shrink: bool = False, dry_run: bool = False, timeout: float | None = 60
    ) -> Plan:
        """Moves a group's work elsewhere and stops it. Unless `shrink`, a new group takes its place."""
        return self._run(self._session.drain(group, shrink, dry_run, timeout))

    def switch(self, group: str, role: str, *, dry_run: bool = False, timeout: float | None = 60) -> Plan:
        """Gives a group the role "prefill" or "decode", without reloading its weights."""
        return self._run(self._session.switch(group, role, dry_run, timeout))

    def apply(
        self,
        deployment: str | os.PathLike[str],
        *,
        in_place: bool = False,
        dry_run: bool = False,
        timeout: float | None = 300,
    ) -> Plan:
        """Rolls the cluster over to a deployment file: its text as a `str`, or its `Path`.

        With `in_place`, the running groups load its weights, and nothing else may differ.
        """
        return self._run(self._session.apply(deployment, in_place, dry_run, timeout))

    def wait_until_settled(self, plan: Plan, timeout: float | None = None) -> Status:
        """Waits until the groups are as the plan asks. Raises `ChangeRevertedError` if it was undone."""
        return self._run(self._session.wait_until_settled(plan, timeout))

    def close(self) -> None:
        """Cancels the calls in progress."""
        self._session.close()
        for channel in self._channels.values():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, call: RpcCall) -> Any:
        return call.start(self._rpcs[call.address])

    def _stream(self, request: PreparedRequest, timeout: float | None) -> Stream:
        return Stream(ClientStreamState(self._session, request, timeout), self._send)

    def _run(self, operation: Operation[Result]) -> Result:
        outcome = None
        while True:
            try:
                step = operation.send(outcome)
            except StopIteration as end:
                result: Result = end.value
                return result
            if not isinstance(step, RpcCall):
                closed = threading.Event()
                with self._session.pausing(closed.set):
                    closed.wait(step)
                continue
            try:
                outcome = self._send(step)
            except grpc.RpcError as failure:
                outcome = failure

    def _run_batch(self, batch: BatchRun, timeout: float | None) -> list[Answer]:
        streams: dict[int, Stream] = {}
        abandoned = threading.Event()

        def work(worker: int) -> None:
            for index, request in batch.take():
                try:
                    with self._stream(request, timeout) as streams[worker]:
                        if abandoned.is_set():
                            return
                        batch.record(index, streams[worker].answer())
                except CrossfeedError as error:
                    batch.record(index, error)
                if abandoned.is_set():
                    return

        with ThreadPoolExecutor(max(batch.workers, 1)) as threads:
            try:
                list(threads.map(work, range(batch.workers)))
            finally:  # after Ctrl-C, the threads would go on with the whole batch
                abandoned.set()
                for stream in list(streams.values()):
                    stream.close()
        return batch.answers()
