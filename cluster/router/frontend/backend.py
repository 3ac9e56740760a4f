"""What the request path needs from the cluster behind it: tokens in, tokens out."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from crossfeed.cluster.router.policy.order import ChildRequest, TTFTBreakdown
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.request import FinishReason, Logprobs
from crossfeed.core.protocol.roles import Capability
from crossfeed.proto.admin_pb2 import GetStatusResponse
from crossfeed.proto.inference_pb2 import Route

__all__ = [
    "Backend",
    "ChildRequest",
    "ServedModel",
    "TTFTBreakdown",
    "TokenDelta",
    "TokenStream",
    "matching_models",
]


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    folder: Path  # holds the tokenizer's files
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_context: int  # may change while the id stays
    id: str = ""  # equal for groups that compute the same tokens
    capabilities: frozenset[Capability] = frozenset(Capability)


class TokenDelta(NamedTuple):
    """The tokens that arrived since the last burst. Only the last burst may be empty."""

    token_ids: list[int]
    logprobs: list[Logprobs]  # one per token, or none if the request did not ask
    finish: FinishReason | None  # after STOP, the answer's last token is the stop token


class TokenStream(Protocol):
    """Its attributes fill in as the answer goes on."""

    @property
    def route(self) -> Route: ...

    @property
    def cached_tokens(self) -> int:
        """Final at the first burst."""

    @property
    def prompt_logprobs(self) -> Sequence[Logprobs]:
        """For each prompt token after the first, by the first burst. Empty unless a new answer asked."""

    @property
    def first_token(self) -> TTFTBreakdown: ...

    @property
    def failovers(self) -> int:
        """How often a failure made it start again from the tokens so far."""

    def __aiter__(self) -> AsyncIterator[TokenDelta]:
        """Ends after the burst that has `finish`, or raises RequestError."""


class Backend(Protocol):
    @property
    def models(self) -> Sequence[ServedModel]:
        """Newest first. Empty until the cluster has started, and several during a rollout."""

    @property
    def ready(self) -> bool:
        """As in `status`, but cheap."""

    def choose_model(self, name: str = "", model_id: str = "") -> ServedModel:
        """The model for one request, or RequestError. A resumed stream gives the id that it began on."""

    def open(self, order: ChildRequest) -> AbstractContextManager[TokenStream]:
        """Starts a checked request. Entering raises RequestError at once, and leaving cancels what remains."""

    def status(self) -> GetStatusResponse: ...


def matching_models(models: Sequence[ServedModel], name: str, model_id: str) -> list[ServedModel]:
    """At least one, or RequestError. An empty name or id matches any."""
    if not models:
        raise RequestError("the cluster is still starting", ErrorCode.UNAVAILABLE)
    if model_id and not (models := [model for model in models if model.id == model_id]):
        raise RequestError(
            "the weights that this answer began on are no longer served, so it cannot be resumed",
            ErrorCode.FAILED_PRECONDITION,
        )
    if named := [model for model in models if not name or name in model.names]:
        return named
    served = ", ".join(dict.fromkeys(name for model in models for name in model.names))
    raise RequestError(f"model {name!r} is not served here; use {served}", ErrorCode.NOT_FOUND)
