"""What every gRPC call passes through: its key is checked, it is tracked, and its error becomes a status."""

import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf import descriptor_pool

from crossfeed.cluster.router.api.auth import Permission
from crossfeed.cluster.router.api.grpc_messages import MessageReader, parse_message, write_large
from crossfeed.cluster.router.api.request_tracker import drop_frames, retry_milliseconds
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.frontend.threadpool import CURRENT_TENANT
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
    """Serves our methods as streams, which read and write their own messages, so that budgets apply to both."""

    def __init__(self, state: ServerState) -> None:
        self._state, self._reader = state, MessageReader()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        name = details.method.removeprefix("/")
        permission = _PERMISSIONS.get(name) or _PERMISSIONS.get(name.partition("/")[0], Permission.ADMINISTER)
        headers = {key: value for key, value in details.invocation_metadata or () if isinstance(value, str)}
        if (handler := await continuation(details)) is None:
            unknown = RequestError("there is no such method", ErrorCode.NOT_FOUND)
            self._state.tracker.record_refusal(name, ParentRequest.from_headers(headers), headers, unknown)
            return None
        try:
            self._state.origins.check(headers)
            self._state.auth.authenticate(permission, headers.get("authorization", ""))
        except RequestError as refusal:
            return grpc.stream_stream_rpc_method_handler(partial(self._refuse, name, headers, refusal))
        if not name.startswith("crossfeed."):
            return handler
        return grpc.stream_stream_rpc_method_handler(
            partial(self._serve, name, permission, headers, handler),
            response_serializer=handler.response_serializer,
        )

    async def _refuse(
        self, name: str, headers: _Headers, refusal: RequestError, requests: object, context: _Context
    ) -> None:
        parent = ParentRequest.from_headers(headers)
        self._state.tracker.record_refusal(name, parent, headers, refusal)
        await _abort(context, refusal, parent)

    async def _serve(
        self,
        name: str,
        permission: Permission,
        headers: _Headers,
        handler: Any,
        requests: object,
        context: _Context,
    ) -> None:
        PARENT.set(parent := ParentRequest.from_headers(headers))
        if (seconds := context.time_remaining()) is not None:
            parent.deadline = time.monotonic() + seconds
        try:
            # Again, since only a handler can see the certificate.
            parent.caller = self._state.auth.authenticate(
                permission, headers.get("authorization", ""), _certificate(context)
            )
            CURRENT_TENANT.set(parent.caller.tenant.name)
            if permission is Permission.OBSERVE or name in _UNLOGGED:
                return await self._call(name, handler, context, parent)
            async with self._state.tracker.track(name, parent, headers):
                try:
                    await self._call(name, handler, context, parent)
                except grpc.aio.AbortError as abort:
                    raise _AbortedError(context, abort) from None
        except _AbortedError as aborted:
            raise aborted.abort from None  # gRPC insists on the very same object
        except ConnectionError:
            parent.release()  # now, since the status waits behind the unread message
            with suppress(grpc.aio.InternalError):  # the client left
                await context.abort(grpc.StatusCode.CANCELLED, "the client is not reading")
        except RequestError as failure:
            drop_frames(failure)
            await _abort(context, failure, parent)
        finally:
            parent.release()

    async def _call(self, name: str, handler: Any, context: _Context, parent: ParentRequest) -> None:
        request = await parse_message(
            await self._reader.read(context, parent.request_bytes),
            descriptor_pool.Default().FindMethodByName(name.replace("/", ".")).input_type,
            handler.request_deserializer,
            parent.request_bytes,
        )
        if handler.response_streaming:
            await handler.unary_stream(request, context)
        else:
            await write_large(context, await handler.unary_unary(request, context))


class _AbortedError(RequestError):
    """The servicer has sent its own status. This carries it to the log."""

    def __init__(self, context: _Context, abort: grpc.aio.AbortError) -> None:
        self.abort = abort
        name = getattr(context.code(), "name", "")
        super().__init__(name, ErrorCode.__members__.get(name, ErrorCode.INTERNAL))


def _certificate(context: _Context) -> bytes:
    """The client's certificate in DER, as HTTP has it. Empty if there is none."""
    pem = next(iter(context.auth_context().get("x509_pem_cert", ())), b"")
    return pem and ssl.PEM_cert_to_DER_cert(pem.decode())


async def _abort(context: _Context, failure: RequestError, parent: ParentRequest) -> NoReturn:
    metadata = [("x-request-id", parent.request_id)]
    if (milliseconds := retry_milliseconds(failure)) is not None:
        metadata.append(("retry-after-ms", str(milliseconds)))
    message = str(failure)[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
    await context.abort(grpc.StatusCode[failure.code], message, tuple(metadata))
