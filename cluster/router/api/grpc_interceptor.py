"""What every gRPC call passes through: its key is checked, it is tracked, and its error becomes a status."""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from crossfeed.cluster.router.api.auth import Permission
from crossfeed.cluster.router.api.request_tracker import retry_milliseconds
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.core.errors import ErrorCode, RequestError

PARENT: ContextVar[ParentRequest] = ContextVar("parent")

_Context = grpc.aio.ServicerContext[Any, Any]
_Headers = dict[str, str]

# By method, or else by service. Whatever is not here needs the admin key.
_PERMISSIONS = {
    "grpc.health.v1.Health": Permission.NONE,
    "grpc.reflection.v1alpha.ServerReflection": Permission.OBSERVE,
    "crossfeed.v1.AdminService/GetStatus": Permission.OBSERVE,
    "crossfeed.v1.AdminService/GetProfile": Permission.OBSERVE,
    "crossfeed.v1.InferenceService": Permission.INFER,
}
_UNLOGGED = ("crossfeed.v1.InferenceService/ListModels",)  # polled, like all that only observes

# An error may quote the request, and clients drop a status whose escaped text exceeds 8 KiB.
_MAX_ERROR_CHARACTERS = 512


class RequestInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, state: ServerState) -> None:
        self._state = state

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if (handler := await continuation(details)) is None:
            return None
        name = details.method.removeprefix("/")
        permission = _PERMISSIONS.get(name) or _PERMISSIONS.get(name.partition("/")[0], Permission.ADMINISTER)
        headers = {key: value for key, value in details.invocation_metadata or () if isinstance(value, str)}
        try:
            self._state.auth.check(permission, headers.get("authorization", ""))
        except RequestError as refusal:
            # As a handler of streams, it responds without reading the request.
            return grpc.stream_stream_rpc_method_handler(partial(self._refuse, name, headers, refusal))
        if not name.startswith("crossfeed."):
            return handler
        kind = "unary_stream" if handler.response_streaming else "unary_unary"
        logged = permission is not Permission.OBSERVE and name not in _UNLOGGED
        serve = partial(self._serve, name, headers, handler, getattr(handler, kind), logged)
        return handler._replace(**{kind: serve}, request_deserializer=None)

    async def _refuse(
        self, name: str, headers: _Headers, refusal: RequestError, requests: object, context: _Context
    ) -> None:
        parent = ParentRequest.from_headers(headers)
        self._state.tracker.record(name, parent, headers, refusal.code.lower())
        await _abort(context, refusal, parent)

    async def _serve(
        self,
        name: str,
        headers: _Headers,
        handler: Any,
        method: Any,
        logged: bool,
        body: bytes,
        context: _Context,
    ) -> object:
        PARENT.set(parent := ParentRequest.from_headers(headers))
        if (seconds := context.time_remaining()) is not None:
            parent.deadline = time.monotonic() + seconds
        try:
            if not logged:
                return await method(_parse(handler, body), context)
            async with self._state.tracker.track(name, parent, headers):
                try:
                    return await method(_parse(handler, body), context)
                except grpc.aio.AbortError as abort:
                    raise _AbortedError(context, abort) from None
        except _AbortedError as aborted:
            raise aborted.abort from None  # gRPC insists on the very same object
        except ConnectionError:
            return None
        except RequestError as failure:
            await _abort(context, failure, parent)


class _AbortedError(RequestError):
    """The servicer has sent its own status. This carries it to the log."""

    def __init__(self, context: _Context, abort: grpc.aio.AbortError) -> None:
        self.abort = abort
        name = getattr(context.code(), "name", "")
        super().__init__(name, ErrorCode.__members__.get(name, ErrorCode.INTERNAL))


def _parse(handler: Any, body: bytes) -> object:
    """Deserializes a request here, since gRPC itself would fail a bad one with UNKNOWN."""
    try:
        return handler.request_deserializer(body)
    except DecodeError:
        raise RequestError("the request is not a valid message of its type") from None


async def _abort(context: _Context, failure: RequestError, parent: ParentRequest) -> NoReturn:
    metadata = [("x-request-id", parent.request_id)]
    if (milliseconds := retry_milliseconds(failure)) is not None:
        metadata.append(("retry-after-ms", str(milliseconds)))
    message = str(failure)[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
    await context.abort(grpc.StatusCode[failure.code], message, tuple(metadata))
