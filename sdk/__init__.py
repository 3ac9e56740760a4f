"""The client of a Crossfeed cluster.

The names load on first use, so that importing a subpackage does not import gRPC.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crossfeed._async_client import AsyncClient, AsyncStream
    from crossfeed._channels import Tls
    from crossfeed._client import Client, Stream
    from crossfeed._errors import (
        AuthenticationError,
        BatchError,
        ChangeRevertedError,
        CrossfeedError,
        DeadlineExceededError,
        FailedPreconditionError,
        InvalidRequestError,
        NotFoundError,
        PermissionDeniedError,
        ResourceExhaustedError,
        UnavailableError,
    )
    from crossfeed._types import (
        Answer,
        AutoscalingStatus,
        ChatOptions,
        Choice,
        Chunk,
        ControllerStatus,
        ExpertLoad,
        GroupStatus,
        LinkStatus,
        LogLine,
        LogPage,
        Logprob,
        Message,
        Model,
        Options,
        Plan,
        RankStatus,
        Rollback,
        Route,
        Sampling,
        ScalingDecision,
        Status,
        Summary,
        TokenLogprobs,
        Tool,
        ToolCall,
        Usage,
    )
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in ("_types", "_errors", "_client", "_async_client"):
                if found := getattr(import_module(f"crossfeed.{module}"), name, None):
                    globals()[name] = found
                    return found
        raise AttributeError(f"module 'crossfeed' has no attribute {name!r}")


__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "AutoscalingStatus",
    "BatchError",
    "ChangeRevertedError",
    "ChatOptions",
    "Choice",
    "Chunk",
    "Client",
    "ControllerStatus",
    "CrossfeedError",
    "DeadlineExceededError",
    "ExpertLoad",
    "FailedPreconditionError",
    "GroupStatus",
    "InvalidRequestError",
    "LinkStatus",
    "LogLine",
    "LogPage",
    "Logprob",
    "Message",
    "Model",
    "NotFoundError",
    "Options",
    "PermissionDeniedError",
    "Plan",
    "RankStatus",
    "ResourceExhaustedError",
    "Rollback",
    "Route",
    "Sampling",
    "ScalingDecision",
    "Status",
    "Stream",
    "Summary",
    "Tls",
    "TokenLogprobs",
    "Tool",
    "ToolCall",
    "UnavailableError",
    "Usage",
]
