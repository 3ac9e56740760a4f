"""The blocking client."""

import os
import time
from collections.abc import Sequence
from typing import Self, Unpack

import grpc

from crossfeed import _wire as wire
from crossfeed._admin_types import Plan, Status
from crossfeed._attempts import Attempts, error_from
from crossfeed._channels import Dialler, Tls
from crossfeed._session import Call, Methods, Operation, Result, Session, apply_request
from crossfeed._types import Answer, Chunk, Message, Prompt, Sampling
from crossfeed.proto import admin_pb2 as admin
from crossfeed.proto import inference_pb2 as pb


class Stream:
    """An answer's chunks. Closing it, or leaving its `with` block, cancels the work."""

    def __init__(self, call: "grpc._CallIterator[pb.GenerateResponse]", attempts: Attempts) -> None:
        self._call = call
        self._attempts = attempts
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            return wire.chunk_from(next(self._call))
        except grpc.RpcError as failure:
            if self._closed:
                raise StopIteration from None
            raise error_from(failure) from None

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """A connection to a cluster, which threads may share. Timeouts are seconds for a whole call."""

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
        dialler = Dialler(address, tls)
        self._model = model
        self._session = Session(dialler.addresses, api_key, admin_key, retries)
        self._channels = {address: dialler.open(address) for address in dialler.addresses}
        self._methods = {address: Methods(channel) for address, channel in self._channels.items()}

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
        return self._run(self._session.status(timeout))

    def wait_until_ready(self, *, timeout: float | None = None) -> Status:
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
        request = admin.ScaleRequest(prefill_groups=prefill, decode_groups=decode, dry_run=dry_run)
        return self._run(self._session.change("Scale", request, timeout))

    def drain(
        self, group: str, *, shrink: bool = False, dry_run: bool = False, timeout: float | None = 60
    ) -> Plan:
        """Moves a group's work elsewhere and stops it. Unless `shrink`, a new group takes its place."""
        request = admin.DrainRequest(group=group, shrink=shrink, dry_run=dry_run)
        return self._run(self._session.change("Drain", request, timeout))

    def switch(self, group: str, role: str, *, dry_run: bool = False, timeout: float | None = 60) -> Plan:
        """Gives a group the role "prefill" or "decode", without reloading its weights."""
        request = admin.SwitchRequest(group=group, role=role, dry_run=dry_run)
        return self._run(self._session.change("Switch", request, timeout))

    def apply(
        self, deployment: str | os.PathLike[str], *, dry_run: bool = False, timeout: float | None = 60
    ) -> Plan:
        """Rolls the cluster over to a deployment file: its text as a `str`, or its `Path`."""
        return self._run(self._session.change("Apply", apply_request(deployment, dry_run), timeout))

    def wait_until_settled(self, plan: Plan, timeout: float | None = None) -> Status:
        """Waits until the groups are as the plan asks. Raises `ChangeRevertedError` if it was undone."""
        return self._run(self._session.wait_until_settled(plan, timeout))

    def close(self) -> None:
        """Cancels the calls in progress."""
        for channel in self._channels.values():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, request: pb.GenerateRequest, timeout: float | None) -> Stream:
        attempts = self._session.attempts(timeout)
        call = self._session.call("Generate", request, attempts)
        return Stream(self._methods[call.address].start(call), attempts)

    def _run(self, operation: Operation[Result]) -> Result:
        outcome = None
        while True:
            try:
                step = operation.send(outcome)
            except StopIteration as end:
                return end.value
            try:
                outcome = (
                    self._methods[step.address].start(step) if isinstance(step, Call) else time.sleep(step)
                )
            except grpc.RpcError as failure:
                outcome = failure
