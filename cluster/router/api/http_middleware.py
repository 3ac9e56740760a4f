"""What every HTTP request passes through: access checks, budgets, and the logging and counting of refusals."""

from contextlib import suppress
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from crossfeed.cluster.router.api.auth import Permission
from crossfeed.cluster.router.api.http_body import finish_response
from crossfeed.cluster.router.api.http_errors import (
    HttpError,
    anthropic_error_body,
    error_body,
    error_response,
)
from crossfeed.cluster.router.api.request_tracker import drop_frames, to_request_error
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.frontend.threadpool import CURRENT_TENANT
from crossfeed.core.errors import ErrorCode, RequestError

# For kubelets and Prometheus, which have neither a key nor a certificate.
_HEALTH_CHECKS = ("/health", "/healthz", "/readyz")
_PROBES = (*_HEALTH_CHECKS, "/metrics")
_MAIN_ROUTES = (
    "POST /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages, and GET /v1/models"
)
_PARENT = web.RequestKey("parent_request", ParentRequest)


def parent_of(request: web.Request) -> ParentRequest:
    return request[_PARENT]


def request_middleware(state: ServerState, needs_certificate: bool) -> Middleware:
    async def respond(request: web.Request, handler: Handler, parent: ParentRequest) -> web.StreamResponse:
        # The route that matched, never the path that the client wrote.
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "(no route)"
        try:
            if route not in _HEALTH_CHECKS:  # which reveal nothing, and get any Host from load balancers
                state.origins.check(request.headers)
            if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
                return web.Response(status=HTTPStatus.NO_CONTENT)  # a preflight carries no key
            if route not in _PROBES:
                _authenticate(state, needs_certificate, request, route)
                CURRENT_TENANT.set(parent.caller.tenant.name)
                state.connections.check()
            return await handler(request)
        except web.HTTPError as error:  # aiohttp's own: no such route, or not with this method
            message = f"{error.reason}: the API is {_MAIN_ROUTES}"
            route = f"{request.method}:{request.path}"
            failure: RequestError = HttpError(message, error.status)
        except Exception as error:
            failure = to_request_error(error, parent)
        state.tracker.record_refusal(route, parent, request.headers, failure)
        body = (
            anthropic_error_body(failure, parent.request_id)
            if _is_anthropic(request)
            else error_body(failure)
        )
        response = error_response(failure, body)
        drop_frames(failure)
        if response.status == HTTPStatus.TOO_MANY_REQUESTS and not parent.admitted_at:
            response.force_close()  # it may be connections that are short
        return response

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        parent = request[_PARENT] = ParentRequest.from_headers(request.headers)
        try:
            with state.connections.busy(request), state.tracker.busy():  # until the answer has left
                response = await respond(request, handler, parent)
                if state.draining:
                    response.force_close()  # so that the client's next request goes elsewhere
                with suppress(ConnectionError):  # here, so that the answer holds its budget until it has left
                    await finish_response(request, response)
                return response
        finally:
            parent.release()

    return middleware


async def add_headers(state: ServerState, request: web.Request, response: web.StreamResponse) -> None:
    """Adds the request id and CORS headers to a response that is about to be sent."""
    if parent := request.get(_PARENT):
        response.headers["x-request-id"] = parent.request_id
        if _is_anthropic(request):
            response.headers["request-id"] = parent.request_id
    response.headers.update(state.origins.cors_headers(request.headers))


def _is_anthropic(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages")


def _authenticate(state: ServerState, needs_certificate: bool, request: web.Request, route: str) -> None:
    tls = request.get_extra_info("ssl_object") if needs_certificate else None
    certificate = (tls and tls.getpeercert(binary_form=True)) or b""
    if needs_certificate and not certificate:
        raise RequestError("a client certificate is needed", ErrorCode.UNAUTHENTICATED)
    authorization = request.headers.get("Authorization", "")
    if not authorization and (key := request.headers.get("x-api-key")):
        authorization = f"Bearer {key}"
    parent_of(request).caller = state.auth.authenticate(_permission(route), authorization, certificate)


def _permission(route: str) -> Permission:
    if route in ("/", "") or route.startswith("/static/"):
        return Permission.NONE
    return Permission.OBSERVE if route in ("/status", "/version") else Permission.INFER
