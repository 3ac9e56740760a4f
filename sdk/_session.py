"""What both clients do, without their way of waiting.

An operation is a generator. It yields a `Call` to make or the seconds to sleep, and is sent the call's
response or failure. Each client has one small loop that carries these out.
"""

import os
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import grpc

from crossfeed import _errors as errors
from crossfeed._admin_types import Plan, Status
from crossfeed._attempts import Attempts, Deadline, Routers
from crossfeed._results import read
from crossfeed.proto import admin_pb2, admin_pb2_grpc, inference_pb2_grpc

_POLL_SECONDS = 0.1
_POLL_TIMEOUT_SECONDS = 10


class Call(NamedTuple):
    address: str
    method: str
    request: object
    timeout: float | None
    metadata: tuple[tuple[str, str], ...]


class Methods:
    """The RPCs of one channel, of either kind."""

    def __init__(self, channel: Any) -> None:
        stubs = inference_pb2_grpc.InferenceServiceStub(channel), admin_pb2_grpc.AdminServiceStub(channel)
        self._by_name = {name: method for stub in stubs for name, method in vars(stub).items()}

    def start(self, call: Call) -> Any:
        return self._by_name[call.method](call.request, timeout=call.timeout, metadata=call.metadata)


Result = TypeVar("Result")
Operation = Generator[Call | float, Any, Result]


class Session:
    def __init__(
        self, addresses: Sequence[str], api_key: str | None, admin_key: str | None, retries: int
    ) -> None:
        if retries < 0:
            raise errors.InvalidRequestError(f"retries must be 0 or more, not {retries}")
        self._name = ", ".join(addresses)
        self._routers = Routers(addresses)
        self._retries = retries
        api, admin = _bearer(api_key, "CROSSFEED_API_KEY"), _bearer(admin_key, "CROSSFEED_ADMIN_KEY")
        self._api_metadata, self._admin_metadata = api or admin, admin or api

    def attempts(self, timeout: float | None) -> Attempts:
        return Attempts(self._routers, self._retries, timeout)

    def call(self, method: str, request: object, attempts: Attempts) -> Call:
        is_admin = method in admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods_by_name
        metadata = self._admin_metadata if is_admin else self._api_metadata
        return Call(attempts.address, method, request, attempts.timeout, metadata)

    def status(self, timeout: float | None) -> Operation[Status]:
        return self._status(self.attempts(timeout))

    def change(self, method: str, request: object, timeout: float | None) -> Operation[Plan]:
        """Each change names the state that it wants, so it is safe to send twice."""
        response = yield from self._unary(method, request, self.attempts(timeout))
        return read(Plan, response.plan)

    def wait_until_ready(self, timeout: float | None) -> Operation[Status]:
        return self._poll(lambda status: status.ready, "is not ready", timeout)

    def wait_until_settled(self, plan: Plan, timeout: float | None) -> Operation[Status]:
        if plan.steps and not plan.change:
            raise errors.InvalidRequestError("the plan is of a dry run, so there is nothing to wait for")
        return self._poll(lambda status: has_settled(status, plan), "has not settled", timeout)

    def _status(self, attempts: Attempts) -> Operation[Status]:
        return read(Status, (yield from self._unary("GetStatus", admin_pb2.GetStatusRequest(), attempts)))

    def _unary(self, method: str, request: object, attempts: Attempts) -> Operation[Any]:
        while isinstance(outcome := (yield self.call(method, request, attempts)), grpc.RpcError):
            yield attempts.failed(outcome)
        return outcome

    def _poll(
        self, done: Callable[[Status], bool], complaint: str, timeout: float | None
    ) -> Operation[Status]:
        deadline, cause = Deadline(timeout), "nothing answers there"
        while (left := deadline.left()) > 0:
            try:
                status = yield from self._status(Attempts(self._routers, 0, min(left, _POLL_TIMEOUT_SECONDS)))
            except errors.UnavailableError as error:
                cause = f"nothing answers there ({error})"
            except errors.DeadlineExceededError:
                pass
            else:
                if done(status):
                    return status
                cause = unfinished(status)
            yield _POLL_SECONDS
        raise errors.DeadlineExceededError(f"{self._name} {complaint} after {timeout} s: {cause}")


def has_settled(status: Status, plan: Plan) -> bool:
    """Raises if the plan was undone. A later change takes its place, and is waited for instead."""
    controller = status.controller
    if plan.steps and controller.change == plan.change and controller.reverted:
        raise errors.ChangeRevertedError(f"the change was reverted: {controller.reverted}")
    return controller.connected and controller.settled and controller.change >= plan.change


def unfinished(status: Status) -> str:
    """What the cluster is still doing, in words."""
    busy = [group for group in status.groups if group.state != "ready"]
    causes = [f"{group.name} is {group.state}" + (group.detail and f" ({group.detail})") for group in busy]
    if not status.controller.connected and not causes:
        return "the router does not hear from the controller"
    return ", ".join(causes) or "the controller is still working"


def apply_request(deployment: str | os.PathLike[str], dry_run: bool) -> admin_pb2.ApplyRequest:
    if isinstance(deployment, str):
        return admin_pb2.ApplyRequest(deployment=deployment, file_name="the deployment", dry_run=dry_run)
    try:
        text = Path(deployment).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise errors.InvalidRequestError(f"cannot read {deployment}: {cause}") from None
    return admin_pb2.ApplyRequest(deployment=text, file_name=os.fspath(deployment), dry_run=dry_run)


def _bearer(key: str | None, variable: str) -> tuple[tuple[str, str], ...]:
    key = (os.environ.get(variable, "") if key is None else key).strip()
    if not (key.isascii() and key.isprintable()):
        raise errors.InvalidRequestError("a key must be one line of printable ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()
