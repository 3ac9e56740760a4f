"""The errors whose message is meant for a user, and the units in such messages."""

from enum import StrEnum


class SetupError(Exception):
    """The cluster cannot start as asked: a bad setting, checkpoint, port or machine."""

    is_transient = False  # the same start may work a moment later


class ErrorCode(StrEnum):
    """gRPC's status codes."""

    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    NOT_FOUND = "NOT_FOUND"
    RESOURCE_EXHAUSTED = "RESOURCE_EXHAUSTED"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    FAILED_PRECONDITION = "FAILED_PRECONDITION"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    UNAVAILABLE = "UNAVAILABLE"
    INTERNAL = "INTERNAL"


_CLIENT_ERRORS = (
    ErrorCode.INVALID_ARGUMENT,
    ErrorCode.NOT_FOUND,
    ErrorCode.FAILED_PRECONDITION,
    ErrorCode.UNAUTHENTICATED,
    ErrorCode.PERMISSION_DENIED,
)


class RequestError(Exception):
    """One request cannot be served. Other requests are not affected."""

    def __init__(
        self,
        message: str,
        code: ErrorCode = ErrorCode.INVALID_ARGUMENT,
        retry_seconds: float | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retry_seconds = retry_seconds  # after which the same request is likely to be taken
        self.param = param  # the field at fault. Unlike the message, it is logged

    @property
    def is_client_error(self) -> bool:
        return self.code in _CLIENT_ERRORS


class ContextLengthError(RequestError):
    """A request does not fit the context. Clients such as LiteLLM recognize the opening words, which are OpenAI's."""

    def __init__(self, max_context: int, detail: str) -> None:
        super().__init__(f"This model's maximum context length is {max_context} tokens, but {detail}")


class ModelReplaced(RequestError):
    """A request that had no token yet lost its weights. The router admits it again, to those served now."""

    def __init__(self) -> None:
        super().__init__("the model that this request names is being replaced", ErrorCode.UNAVAILABLE)


def format_bytes(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
