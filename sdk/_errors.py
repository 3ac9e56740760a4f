"""What the clients raise."""


class CrossfeedError(Exception):
    """A call failed. Raised as it is for a fault of the server's, and otherwise as a subclass."""


class InvalidRequestError(CrossfeedError):
    """The request is wrong, and would fail again."""


class NotFoundError(CrossfeedError):
    """The cluster does not serve a model of that name."""


class ResourceExhaustedError(CrossfeedError):
    """The cluster has no room for the request, or the request is too large to send."""


class UnavailableError(CrossfeedError):
    """The cluster is unreachable, is still starting, or lost a worker. A retry may succeed."""


class DeadlineExceededError(CrossfeedError):
    """The timeout passed."""
