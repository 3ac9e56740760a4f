"""What every HTTP request passes through: its key is checked, and its error takes OpenAI's shape."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from crossfeed.cluster.router.api.auth import Right
from crossfeed.cluster.router.api.http_errors import HttpError, error_response
from crossfeed.cluster.router.api.request_tracker import for_client, new_visit
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.job import Visit
from crossfeed.core.errors import ErrorCode, RequestError

# For kubelets and Prometheus, which have neither a key nor a certificate.
_PROBES = ("/healthz", "/readyz", "/metrics")


def visit_of(request: web.Request) -> Visit:
    return request[_VISIT]


_VISIT = web.RequestKey("visit", Visit)


def guard(hall: ServerState, needs_certificate: bool) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        visit = request[_VISIT] = new_visit(request.headers)
        try:
            _check_access(hall, needs_certificate, request, visit)
            response = await handler(request)
        except web.HTTPError as error:  # aiohttp's own: no such route, or not with this method
            message = f"{error.reason}: the API is POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
            response = error_response(HttpError(message, error.status))
        except Exception as error:
            response = error_response(for_client(error, visit))
        if not response.prepared:
            response.headers["x-request-id"] = visit.request_id
        if hall.draining:
            response.force_close()  # so that the client's next request goes elsewhere
        return response

    return middleware


def _check_access(hall: ServerState, needs_certificate: bool, request: web.Request, visit: Visit) -> None:
    # The route that matched, never the path that the client wrote.
    resource = request.match_info.route.resource
    route = resource.canonical if resource else "(no route)"
    if route in _PROBES:
        return
    try:
        if needs_certificate and not request.get_extra_info("peercert"):
            raise RequestError("a client certificate is needed", ErrorCode.UNAUTHENTICATED)
        hall.access.check(_right(route), request.headers.get("Authorization", ""))
    except RequestError as refusal:
        hall.visits.record(route, visit, request.headers, refusal.code.lower())
        raise


def _right(route: str) -> Right:
    if route in ("/", "") or route.startswith("/static/"):
        return Right.NONE
    return Right.OBSERVE if route == "/status" else Right.INFER
