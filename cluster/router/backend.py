"""What the request path needs from the cluster behind it: tokens in, tokens out."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from crossfeed.core.request import FinishReason, Logprobs
from crossfeed.core.sampling import SamplingParams
from crossfeed.proto.admin_pb2 import GetStatusResponse
from crossfeed.proto.inference_pb2 import Route


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    folder: Path  # holds the tokenizer's files
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_context: int


class Burst(NamedTuple):
    """The tokens that arrived since the last burst. Only the last burst may be empty."""

    token_ids: list[int]
    logprobs: list[Logprobs]  # one per token, or none if the request did not ask
    finish: FinishReason | None  # after STOP, the answer's last token is the stop token


class TokenStream(Protocol):
    route: Route
    cached_tokens: int

    def __aiter__(self) -> AsyncIterator[Burst]:
        """Ends after the burst that has `finish`, or raises RequestError."""


class Backend(Protocol):
    @property
    def model(self) -> ServedModel | None:
        """None until the cluster has started. It does not change afterwards."""

    def open(self, prompt: list[int], sampling: SamplingParams) -> AbstractContextManager[TokenStream]:
        """Starts a checked request, or raises RequestError. Leaving the context cancels what remains."""

    def status(self) -> GetStatusResponse: ...
