"""Failures in the shape that OpenAI's clients read."""

from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from crossfeed.cluster.api.common import for_client
from crossfeed.core.errors import ErrorCode

_STATUSES = {
    ErrorCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    ErrorCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    ErrorCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    ErrorCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    ErrorCode.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
}


def describe(error: Exception) -> tuple[int, dict[str, object]]:
    """The HTTP status and the body."""
    if isinstance(error, web.HTTPError):  # aiohttp's own: no such route, too large a body
        status, message = error.status, error.text or error.reason
        code = ErrorCode.NOT_FOUND if status == HTTPStatus.NOT_FOUND else ErrorCode.INVALID_ARGUMENT
    else:
        failure = for_client(error)
        status, message, code = _STATUSES[failure.code], str(failure), failure.code
    kind = "invalid_request_error" if status < HTTPStatus.TOO_MANY_REQUESTS else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code.lower()}}


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        status, body = describe(error)
        return web.json_response(body, status=status)
