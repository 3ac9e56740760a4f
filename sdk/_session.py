"""The logic that the blocking and asyncio clients share, without I/O.

An operation is a generator. It yields an `RpcCall` to make or the seconds to sleep, and is sent the call's
response or failure. Each client has one small loop that carries these out.
"""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import grpc

from crossfeed import _errors as errors
from crossfeed._requests import Metadata, PreparedRequest, apply_request, argument_errors, header_value
from crossfeed._results import read
from crossfeed._retries import AddressRotation, Deadline, RetryState
from crossfeed._trace import merge_traces
from crossfeed._types import LogPage, Model, Plan, Status
from crossfeed.proto import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc

_ADMIN_METHODS = frozenset(admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods_by_name)
_POLL_SECONDS = 0.1
_POLL_TIMEOUT_SECONDS = 10


class RpcCall(NamedTuple):
    address: str
    method: str
    request: object
    timeout: float | None
    metadata: Metadata

    def start(self, rpcs: dict[str, Any]) -> Any:
        return rpcs[self.method](self.request, timeout=self.timeout, metadata=self.metadata)


def rpcs_of(channel: Any) -> dict[str, Any]:
    """The RPCs of a blocking or asyncio channel, by method name."""
    stubs = inference_pb2_grpc.InferenceServiceStub(channel), admin_pb2_grpc.AdminServiceStub(channel)
    return {name: method for stub in stubs for name, method in vars(stub).items()}


Result = TypeVar("Result")
Operation = Generator[RpcCall | float, Any, Result]


class ClientSession:
    def __init__(
        self, addresses: Sequence[str], api_key: str | None, admin_key: str | None, retries: int, model: str
    ) -> None:
        if retries < 0:
            raise errors.InvalidRequestError(f"retries must be 0 or more, not {retries}")
        self._name = ", ".join(addresses)
        self._rotation = AddressRotation(addresses)
        self._retries, self._model = retries, model
        api, admin = _bearer(api_key, "CROSSFEED_API_KEY"), _bearer(admin_key, "CROSSFEED_ADMIN_KEY")
        # With only the other kind of key, the router's refusal says which one is needed.
        self._api_key, self._admin_key = api or admin, admin or api
        self._closed = False
        self._wakers: set[Callable[[], None]] = set()

    def close(self) -> None:
        self._closed = True
        for wake in self._wakers.copy():
            wake()

    @contextmanager
    def pausing(self, wake: Callable[[], None]) -> Iterator[None]:
        """Wraps a pause, which `close` ends by calling `wake`. Raises if the client is closed."""
        self._wakers.add(wake)
        try:
            self.check_open()
            yield
        finally:
            self._wakers.discard(wake)
        self.check_open()

    def check_open(self) -> None:
        if self._closed:
            raise errors.CrossfeedError("the client was closed") from None

    def retry_state(self, timeout: float | None) -> RetryState:
        return RetryState(self._rotation, self._retries, timeout)

    def call(self, method: str, request: object, retry_state: RetryState, metadata: Metadata = ()) -> RpcCall:
        self.check_open()
        key = self._admin_key if method in _ADMIN_METHODS else self._api_key
        return RpcCall(retry_state.address, method, request, retry_state.timeout, key + metadata)

    def tokenize(self, request: PreparedRequest, timeout: float | None) -> Operation[list[int]]:
        response = yield from self._unary("Tokenize", request.for_tokenize(), self.retry_state(timeout))
        return list(response.token_ids)

    def models(self, timeout: float | None) -> Operation[list[Model]]:
        response = yield from self._unary(
            "ListModels", inference_pb2.ListModelsRequest(), self.retry_state(timeout)
        )
        return [read(Model, model) for model in response.models]

    def status(self, timeout: float | None) -> Operation[Status]:
        return self._status(self.retry_state(timeout))

    def profile(self, timeout: float | None) -> Operation[str]:
        response = yield from self._unary(
            "GetProfile", admin_pb2.GetProfileRequest(model=self._model), self.retry_state(timeout)
        )
        return str(response.profile)

    def deployment(self, timeout: float | None) -> Operation[str]:
        request = admin_pb2.GetDeploymentRequest(model=self._model)
        return str((yield from self._unary("GetDeployment", request, self.retry_state(timeout))).deployment)

    def logs(
        self,
        group: str,
        rank: int | None,
        cursor: Mapping[str, int] | None,
        wait: bool,
        timeout: float | None,
    ) -> Operation[LogPage]:
        with argument_errors("the rank or the cursor"):
            request = admin_pb2.GetLogsRequest(
                group=group, rank=rank, cursor=cursor, wait=wait, model=self._model
            )
        return read(LogPage, (yield from self._unary("GetLogs", request, self.retry_state(timeout))))

    def trace(
        self, group: str, steps: int, rank: int | None, wait_seconds: float, timeout: float | None
    ) -> Operation[str]:
        with argument_errors("the steps or the rank"):
            request = admin_pb2.TraceRequest(
                group=group, rank=rank, steps=steps, wait_seconds=wait_seconds, model=self._model
            )
        return merge_traces((yield from self._unary("Trace", request, self.retry_state(timeout))).ranks)

    def scale(
        self, prefill: int | None, decode: int | None, dry_run: bool, timeout: float | None
    ) -> Operation[Plan]:
        with argument_errors("a number of groups"):
            request = admin_pb2.ScaleRequest(prefill_groups=prefill, decode_groups=decode, dry_run=dry_run)
        return self._change("Scale", request, timeout)

    def drain(self, group: str, shrink: bool, dry_run: bool, timeout: float | None) -> Operation[Plan]:
        return self._change(
            "Drain", admin_pb2.DrainRequest(group=group, shrink=shrink, dry_run=dry_run), timeout
        )

    def switch(self, group: str, role: str, dry_run: bool, timeout: float | None) -> Operation[Plan]:
        return self._change(
            "Switch", admin_pb2.SwitchRequest(group=group, role=role, dry_run=dry_run), timeout
        )

    def apply(
        self, deployment: str | os.PathLike[str], in_place: bool, dry_run: bool, timeout: float | None
    ) -> Operation[Plan]:
        request = apply_request(deployment, dry_run)
        request.in_place = in_place
        return self._change("Apply", request, timeout)

    def wait_until_ready(self, timeout: float | None) -> Operation[Status]:
        return self._poll(lambda status: status.ready, "is not ready", timeout)

    def wait_until_settled(self, plan: Plan, timeout: float | None) -> Operation[Status]:
        if plan.steps and not plan.change:
            raise errors.InvalidRequestError("the plan is of a dry run, so there is nothing to wait for")
        return self._poll(lambda status: has_settled(status, plan), "has not settled", timeout)

    def _change(self, method: str, request: Any, timeout: float | None) -> Operation[Plan]:
        """Sends an admin change. It names the desired state, so a retry is idempotent."""
        request.model = self._model
        response = yield from self._unary(method, request, self.retry_state(timeout))
        return read(Plan, response.plan)

    def _status(self, retry_state: RetryState) -> Operation[Status]:
        request = admin_pb2.GetStatusRequest(model=self._model)
        return read(Status, (yield from self._unary("GetStatus", request, retry_state)))

    def _unary(self, method: str, request: object, retry_state: RetryState) -> Operation[Any]:
        while isinstance(outcome := (yield self.call(method, request, retry_state)), grpc.RpcError):
            self.check_open()
            yield retry_state.failed(outcome)
        return outcome

    def _poll(
        self, done: Callable[[Status], bool], failure_text: str, timeout: float | None
    ) -> Operation[Status]:
        deadline, cause = Deadline(timeout), "nothing answers there"
        while (left := deadline.left()) > 0:
            try:
                status = yield from self._status(
                    RetryState(self._rotation, 0, min(left, _POLL_TIMEOUT_SECONDS))
                )
            except errors.UnavailableError as error:
                cause = f"nothing answers there ({error})"
            except errors.DeadlineExceededError:
                pass
            else:
                if done(status):
                    return status
                cause = unfinished(status)
            yield _POLL_SECONDS
        raise errors.DeadlineExceededError(f"{self._name} {failure_text} after {timeout} s: {cause}")


def has_settled(status: Status, plan: Plan) -> bool:
    """Whether the plan, or a later change that replaced it, is done. Raises if it was reverted or is blocked."""
    controller, rollback = status.controller, status.controller.rollback
    cause = controller.reverted if controller.change == plan.change else ""
    if rollback.first_change <= plan.change <= rollback.last_change:
        cause = rollback.cause
    if plan.steps and cause:
        raise errors.ChangeRevertedError(f"the change was reverted: {cause}")
    if controller.connected and controller.blocked and controller.change >= plan.change:
        raise errors.FailedPreconditionError(f"no group is being started: {controller.blocked}")
    return controller.connected and controller.settled and controller.change >= plan.change


def unfinished(status: Status) -> str:
    """What the cluster is still doing, in words."""
    busy = [group for group in status.groups if group.state != "ready"]
    causes = [f"{group.name} is {group.state}" + (group.detail and f" ({group.detail})") for group in busy]
    if not status.controller.connected and not causes:
        return "the router does not hear from the controller"
    return ", ".join(causes) or "the controller is still working"


def _bearer(key: str | None, variable: str) -> Metadata:
    key = header_value("a key", (os.environ.get(variable, "") if key is None else key).strip())
    return (("authorization", f"Bearer {key}"),) if key else ()
