"""The retry policy: failover among routers, and exponential backoff. No I/O."""

import math
import random
import time
from collections.abc import Sequence
from typing import Any

import grpc

from crossfeed import _errors as errors

_INITIAL_BACKOFF_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 5.0
_AVOID_SECONDS = 30.0
_MAX_TIMEOUT_SECONDS = 1e9  # gRPC's clock overflows not far above, and the call then ends at once

_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: errors.NotFoundError,
    grpc.StatusCode.UNAUTHENTICATED: errors.AuthenticationError,
    grpc.StatusCode.PERMISSION_DENIED: errors.PermissionDeniedError,
    grpc.StatusCode.FAILED_PRECONDITION: errors.FailedPreconditionError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.ResourceExhaustedError,
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
    # A client's own cancel never gets here, so this is a router that is shutting down.
    grpc.StatusCode.CANCELLED: errors.UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceededError,
}


class AddressRotation:
    """Round robin over the routers' addresses. An address that failed recently comes last."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._addresses = list(addresses)
        self._turn = 0
        self._avoid_until: dict[str, float] = {}

    def in_order(self) -> list[str]:
        turn, now = self._turn % len(self._addresses), time.monotonic()
        self._turn += 1
        rotated = self._addresses[turn:] + self._addresses[:turn]
        return sorted(rotated, key=lambda address: max(now, self._avoid_until.get(address, now)))

    def avoid(self, address: str) -> None:
        self._avoid_until[address] = time.monotonic() + _AVOID_SECONDS


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and math.isnan(timeout):
            raise errors.InvalidRequestError("timeout must be a number of seconds, not nan")
        self.timeout = timeout
        self._at = time.monotonic() + (math.inf if timeout is None else timeout)

    def left(self) -> float:
        return self._at - time.monotonic()


class RetryState:
    """One call's attempts. A round tries every router with no pause, and `retries` rounds follow the first."""

    def __init__(self, rotation: AddressRotation, retries: int, timeout: float | None) -> None:
        self._rotation = rotation
        self._retries = retries
        self._deadline = Deadline(timeout)
        self._untried = rotation.in_order()
        self._failures: dict[str, errors.CrossfeedError] = {}
        self._rounds = 0

    @property
    def address(self) -> str:
        return self._untried[0]

    @property
    def timeout(self) -> float | None:
        return None if (left := self._deadline.left()) > _MAX_TIMEOUT_SECONDS else left

    def progressed(self) -> None:
        """Resets the retry budget of a stream that has received a message."""
        self._rounds = 0
        self._untried += self._failures
        self._failures.clear()

    def failed(self, failure: grpc.RpcError) -> float:
        """Returns the seconds to wait before the next attempt, or raises if there is to be none."""
        address, error = self._untried.pop(0), _error_from(failure)
        if isinstance(error, errors.DeadlineExceededError) and self._deadline.left() <= 0:
            error.args = (f"the timeout of {self._deadline.timeout:g} s passed at {address}: {error}",)
        if isinstance(error, errors.UnavailableError):
            self._rotation.avoid(address)
        elif error.retry_after is None:
            raise error from None
        self._failures[address] = error
        if self._untried:
            return 0
        hints = [error.retry_after for error in self._failures.values() if error.retry_after is not None]
        backoff = min(_INITIAL_BACKOFF_SECONDS * 2 ** min(self._rounds, 16), _MAX_BACKOFF_SECONDS)
        # Clients that were refused together must not come back together.
        pause = max(backoff, min(hints, default=0)) * random.uniform(1, 1.25)
        if self._rounds >= self._retries or pause >= self._deadline.left():
            raise self._final_error() from None
        self._rounds += 1
        self._untried, self._failures = self._rotation.in_order(), {}
        return pause

    def _final_error(self) -> errors.CrossfeedError:
        for error in self._failures.values():
            if isinstance(error, errors.ResourceExhaustedError):
                return error
        causes = (f"{address} is unavailable: {error}" for address, error in self._failures.items())
        error.args = ("; ".join(causes),)
        return error


def _error_from(failure: grpc.RpcError) -> errors.CrossfeedError:
    error = _ERRORS.get(failure.code(), errors.CrossfeedError)(failure.details() or failure.code().name)
    trailers: Any = failure.trailing_metadata() or ()
    for key, value in trailers:
        if key == "x-request-id":
            error.request_id = value
        elif key == "retry-after-ms" and value.isdecimal():
            error.retry_after = int(value) / 1000
    return error
