"""Turns a RequestError into an HTTP status and an error body, OpenAI's or Anthropic's."""

import math
from http import HTTPStatus
from typing import Any

from aiohttp import web

from crossfeed.cluster.router.api.request_tracker import retry_milliseconds
from crossfeed.core.errors import ContextLengthError, ErrorCode, RequestError


class HttpError(RequestError):
    """An error whose HTTP status has no gRPC code."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(
            message, ErrorCode.NOT_FOUND if status == HTTPStatus.NOT_FOUND else ErrorCode.INVALID_ARGUMENT
        )
        self.status = HTTPStatus(status)


def error_body(failure: RequestError) -> dict[str, Any]:
    status = _status(failure)
    kind = _TYPES.get(
        status, "server_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    )
    message = str(failure)[:_MAX_ERROR_CHARACTERS]
    code = "context_length_exceeded" if isinstance(failure, ContextLengthError) else failure.code.lower()
    return {"error": {"message": message, "type": kind, "param": failure.param, "code": code}}


def anthropic_error_body(failure: RequestError, request_id: str) -> dict[str, object]:
    kind = _ANTHROPIC_TYPES.get(_status(failure), "invalid_request_error")
    # Anthropic's clients compact the conversation when they see these words.
    message = f"prompt is too long. {failure}" if isinstance(failure, ContextLengthError) else str(failure)
    error = {"type": kind, "message": message[:_MAX_ERROR_CHARACTERS]}
    return {"type": "error", "error": error, "request_id": request_id}


def error_response(failure: RequestError, body: dict[str, object]) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if failure.code is ErrorCode.UNAUTHENTICATED else {}
    if (milliseconds := retry_milliseconds(failure)) is not None:
        headers |= {"Retry-After": str(math.ceil(milliseconds / 1000)), "retry-after-ms": str(milliseconds)}
    return web.json_response(body, status=_status(failure), headers=headers)


def _status(failure: RequestError) -> HTTPStatus:
    return failure.status if isinstance(failure, HttpError) else _STATUSES[failure.code]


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
_ANTHROPIC_TYPES = _TYPES | {
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
    HTTPStatus.GATEWAY_TIMEOUT: "timeout_error",
}
_MAX_ERROR_CHARACTERS = 2048
