"""The clients' exceptions."""

from collections.abc import Sequence

from crossfeed._types import Answer


class CrossfeedError(Exception):
    """A call failed. Raised as it is for a fault of the server's, and otherwise as a subclass."""

    request_id: str | None = None
    """The request's id in the router's logs, if it reached a router."""
    retry_after: float | None = None
    """The seconds after which the cluster expects to take the same request, if it said."""


class InvalidRequestError(CrossfeedError):
    """The request is wrong, and would fail again."""


class NotFoundError(CrossfeedError):
    """The cluster has no model, or no group, of that name."""


class AuthenticationError(CrossfeedError):
    """The key is missing or unknown."""


class PermissionDeniedError(CrossfeedError):
    """The key is of the wrong kind for this call."""


class FailedPreconditionError(CrossfeedError):
    """The cluster cannot do this in its present state."""


class ResourceExhaustedError(CrossfeedError):
    """The cluster has no room for the request, or the request is too large to send."""


class UnavailableError(CrossfeedError):
    """The cluster is unreachable or is still starting. A later call may succeed."""


class DeadlineExceededError(CrossfeedError):
    """The timeout passed."""


class ChangeRevertedError(CrossfeedError):
    """The new groups failed, and the controller went back to the deployment that it had."""


class BatchError(CrossfeedError):
    """Some requests of a batch failed."""

    results: Sequence[Answer | CrossfeedError] = ()
    """For each request in order, its answer or its error."""
