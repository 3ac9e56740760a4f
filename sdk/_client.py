"""The blocking client."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self, Unpack

import grpc

from crossfeed import _wire as wire
from crossfeed._errors import DeadlineExceededError, UnavailableError
from crossfeed._types import DEFAULT_ADDRESS, Answer, Chunk, Message, Prompt, Sampling, Status
from crossfeed.proto import admin_pb2, admin_pb2_grpc
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto import inference_pb2_grpc as rpc


class Stream:
    """An answer's chunks. Closing it, or leaving its `with` block, cancels the work."""

    def __init__(self, call: "grpc._CallIterator[pb.GenerateResponse]", address: str) -> None:
        self._call = call
        self._address = address
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            return wire.chunk_from(next(self._call))
        except grpc.RpcError as failure:
            if self._closed:
                raise StopIteration from None
            raise wire.error_from(failure, self._address) from None

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """A connection to a cluster, which threads may share. Timeouts are seconds for a whole call."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, model: str = "") -> None:
        """If `model` is given, a cluster that serves another refuses the requests."""
        self._address = address
        self._model = model
        self._channel = grpc.insecure_channel(address, wire.channel_options(address))
        self._inference = rpc.InferenceServiceStub(self._channel)
        self._admin = admin_pb2_grpc.AdminServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **sampling: Unpack[Sampling]
    ) -> Answer:
        """Continues text or token ids."""
        with self.stream(prompt, timeout=timeout, **sampling) as chunks:
            return wire.answer_from(list(chunks))

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **sampling: Unpack[Sampling]) -> Stream:
        return self._start(wire.text_request(self._model, prompt, sampling), timeout)

    def chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **sampling: Unpack[Sampling]
    ) -> Answer:
        """Answers a conversation, through the checkpoint's chat template."""
        with self.stream_chat(messages, timeout=timeout, **sampling) as chunks:
            return wire.answer_from(list(chunks))

    def stream_chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **sampling: Unpack[Sampling]
    ) -> Stream:
        return self._start(wire.chat_request(self._model, messages, sampling), timeout)

    def status(self, *, timeout: float | None = 10) -> Status:
        try:
            return wire.status_from(self._admin.GetStatus(admin_pb2.GetStatusRequest(), timeout=timeout))
        except grpc.RpcError as failure:
            raise wire.error_from(failure, self._address) from None

    def wait_until_ready(self, *, timeout: float | None = None) -> Status:
        """Waits until the cluster can serve, even if nothing listens at the address yet."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        status = None
        while (left := deadline - time.monotonic()) > 0:
            with suppress(UnavailableError, DeadlineExceededError):
                status = self.status(timeout=min(left, 10))
                if status.ready:
                    return status
            time.sleep(wire.POLL_SECONDS)
        raise wire.not_ready(self._address, timeout, status)

    def close(self) -> None:
        """Cancels the calls in progress."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, request: pb.GenerateRequest, timeout: float | None) -> Stream:
        return Stream(self._inference.Generate(request, timeout=timeout), self._address)
