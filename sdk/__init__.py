"""The client of a Crossfeed cluster.

The names load on first use, so that importing a subpackage does not import gRPC.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crossfeed._async_client import AsyncClient, AsyncStream
    from crossfeed._client import Client, Stream
    from crossfeed._errors import (
        CrossfeedError,
        DeadlineExceededError,
        InvalidRequestError,
        NotFoundError,
        ResourceExhaustedError,
        UnavailableError,
    )
    from crossfeed._types import (
        Answer,
        Chunk,
        GroupStatus,
        Logprob,
        Message,
        RankStatus,
        Route,
        Sampling,
        Status,
        Summary,
        TokenLogprobs,
        Usage,
    )
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in ("_types", "_errors", "_client", "_async_client"):
                if found := getattr(import_module(f"crossfeed.{module}"), name, None):
                    return found
        raise AttributeError(f"module 'crossfeed' has no attribute {name!r}")


__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "Chunk",
    "Client",
    "CrossfeedError",
    "DeadlineExceededError",
    "GroupStatus",
    "InvalidRequestError",
    "Logprob",
    "Message",
    "NotFoundError",
    "RankStatus",
    "ResourceExhaustedError",
    "Route",
    "Sampling",
    "Status",
    "Stream",
    "Summary",
    "TokenLogprobs",
    "UnavailableError",
    "Usage",
]
