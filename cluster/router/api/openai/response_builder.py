"""What the two routes' responses have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.core.protocol.events import Logprobs
from crossfeed.proto import inference_pb2 as pb

Json = dict[str, Any]

FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


class ResponseBuilder(ABC):
    """Turns a call's output chunks into the choices and usage of a response."""

    ID_PREFIX: ClassVar[str]
    OBJECTS: ClassVar[tuple[str, str]]  # not streamed, and streamed

    def __init__(self, parent: ParentRequest, stream: bool, return_token_ids: bool) -> None:
        self._parent = parent
        self._stream = stream
        self._echoes = False
        self._return_token_ids = return_token_ids
        self._started: set[int] = set()
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self.header = {
            "id": self.ID_PREFIX + parent.request_id,
            "object": self.OBJECTS[stream],
            "created": parent.origin.created,
            "model": parent.model_name,
            "system_fingerprint": parent.system_fingerprint,
        }

    def completion(self, chunks: list[OutputChunk]) -> Json:
        """The response that is not streamed. Each chunk is a whole choice."""
        choices = [self.choice(chunk) for chunk in chunks]
        return {**self.header, "choices": choices, "usage": self.usage()}

    def choice(self, chunk: OutputChunk) -> Json:
        request = self._parent.children[chunk.index]
        is_first = self.is_first(chunk)
        self._started.add(chunk.index)
        choice = self._content(request, chunk, is_first)
        choice["index"], choice["finish_reason"] = chunk.index, None
        self._completion_tokens += len(chunk.token_ids)
        if self._return_token_ids:
            choice["prompt_token_ids"] = list(request.prompt) if is_first else None
            choice["token_ids"] = chunk.token_ids
        if chunk.summary is not None:
            choice["finish_reason"] = FINISH_REASONS[chunk.summary.finish_reason]
            self._reasoning_tokens += chunk.summary.usage.reasoning_tokens
        return choice

    def openings(self) -> list[Json]:
        """The choices of the events that come before a stream's first."""
        return []

    def is_first(self, chunk: OutputChunk) -> bool:
        return chunk.index not in self._started

    def usage(self) -> Json:
        """The usage so far. A prompt counts once, however many choices it has."""
        first_choices = self._parent.children[:: self._parent.n]
        prompt_tokens = sum(len(request.prompt) for request in first_choices)
        cached_tokens = sum(self._parent.cached_tokens(request.index) for request in first_choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def size(self, chunk: OutputChunk) -> int:
        """About how many bytes a chunk's choice will have."""
        request = self._parent.children[chunk.index]
        sampling, tokens = request.sampling, len(chunk.token_ids)
        if self.is_first(chunk) and (self._return_token_ids or self._echoes):
            tokens += len(request.prompt)
        top = self._parent.children[0].sampling.prompt_logprobs
        scored = 0 if top is None or self._stream else len(request.prompt) * 16 * (1 + top)
        return scored + tokens * (1 if sampling.logprobs is None else 16 * (1 + sampling.logprobs))

    def _format_prompt_logprobs(
        self, request: ChildRequest, entries: Sequence[Logprobs]
    ) -> list[Json | None]:
        """vLLM's format. The first token has none, and the rank of a token outside the top ones is not known."""
        label = self._parent.tokenizer.label

        def candidates(token_id: int, entry: Logprobs) -> Json:
            ranked = ((token, logprob, rank) for rank, (token, logprob) in enumerate(entry.top, 1))
            return {
                str(token): {"logprob": finite(logprob), "rank": rank, "decoded_token": label(token)}
                for token, logprob, rank in ((token_id, entry.chosen, None), *ranked)
            }

        return [None, *map(candidates, request.prompt[1:], entries)]

    @abstractmethod
    def _content(self, request: ChildRequest, chunk: OutputChunk, is_first: bool) -> Json:
        """A choice's own fields."""


def finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)
