"""What every HTTP request passes through: its key is checked, and its error becomes an OpenAI error response."""

import math
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from crossfeed.cluster.router.api.auth import Permission
from crossfeed.cluster.router.api.request_tracker import retry_milliseconds, to_request_error
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.core.errors import ErrorCode, RequestError


class HttpError(RequestError):
    """An error whose HTTP status has no gRPC code."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(
            message, ErrorCode.NOT_FOUND if status == HTTPStatus.NOT_FOUND else ErrorCode.INVALID_ARGUMENT
        )
        self.status = HTTPStatus(status)


def error_body(failure: RequestError) -> dict[str, object]:
    status = _status(failure)
    kind = _TYPES.get(
        status, "server_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    )
    message = str(failure)[:_MAX_ERROR_CHARACTERS]
    return {"error": {"message": message, "type": kind, "param": None, "code": failure.code.lower()}}


def error_response(failure: RequestError) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if failure.code is ErrorCode.UNAUTHENTICATED else {}
    if (milliseconds := retry_milliseconds(failure)) is not None:
        headers |= {"Retry-After": str(math.ceil(milliseconds / 1000)), "retry-after-ms": str(milliseconds)}
    return web.json_response(error_body(failure), status=_status(failure), headers=headers)


def _status(failure: RequestError) -> HTTPStatus:
    return failure.status if isinstance(failure, HttpError) else _STATUSES[failure.code]


# For kubelets and Prometheus, which have neither a key nor a certificate.
_PROBES = ("/healthz", "/readyz", "/metrics")
_PARENT = web.RequestKey("parent_request", ParentRequest)

_STATUSES = {
    ErrorCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    ErrorCode.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    ErrorCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    ErrorCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    ErrorCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    ErrorCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    ErrorCode.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    ErrorCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    ErrorCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}
_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}
_MAX_ERROR_CHARACTERS = 2048


def parent_of(request: web.Request) -> ParentRequest:
    return request[_PARENT]


def request_middleware(state: ServerState, needs_certificate: bool) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        parent = request[_PARENT] = ParentRequest.from_headers(request.headers)
        try:
            _check_access(state, needs_certificate, request, parent)
            response = await handler(request)
        except web.HTTPError as error:  # aiohttp's own: no such route, or not with this method
            message = f"{error.reason}: the API is POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
            response = error_response(HttpError(message, error.status))
        except Exception as error:
            response = error_response(to_request_error(error, parent))
        if not response.prepared:
            response.headers["x-request-id"] = parent.request_id
        if state.draining:
            response.force_close()  # so that the client's next request goes elsewhere
        return response

    return middleware


def _check_access(
    state: ServerState, needs_certificate: bool, request: web.Request, parent: ParentRequest
) -> None:
    # The route that matched, never the path that the client wrote.
    resource = request.match_info.route.resource
    route = resource.canonical if resource else "(no route)"
    if route in _PROBES:
        return
    try:
        if needs_certificate and not request.get_extra_info("peercert"):
            raise RequestError("a client certificate is needed", ErrorCode.UNAUTHENTICATED)
        state.auth.check(_permission(route), request.headers.get("Authorization", ""))
    except RequestError as refusal:
        state.tracker.record(route, parent, request.headers, refusal.code.lower())
        raise


def _permission(route: str) -> Permission:
    if route in ("/", "") or route.startswith("/static/"):
        return Permission.NONE
    return Permission.OBSERVE if route == "/status" else Permission.INFER
