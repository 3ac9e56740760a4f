"""What the two routes' responses have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from crossfeed.cluster.router.frontend.job import ParentRequest
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.proto import inference_pb2 as pb

Json = dict[str, Any]

FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


class ResponseBuilder(ABC):
    """Shapes the chunks of one request's choices."""

    ID_PREFIX: ClassVar[str]
    OBJECTS: ClassVar[tuple[str, str]]  # whole, and streamed

    def __init__(self, jobs: Sequence[ParentRequest], stream: bool, return_token_ids: bool) -> None:
        self._jobs = jobs
        self._stream = stream
        self._return_token_ids = return_token_ids
        self._begun: set[int] = set()
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self.header = {
            "id": self.ID_PREFIX + jobs[0].origin.request_id,
            "object": self.OBJECTS[stream],
            "created": jobs[0].origin.created,
            "model": jobs[0].model_name,
        }

    def choice(self, chunk: OutputChunk) -> Json:
        job = self._jobs[chunk.index // len(self._jobs[0].choices)]
        is_first = self.is_first(chunk)
        self._begun.add(chunk.index)
        choice = self._content(job, chunk, is_first)
        choice["index"], choice["finish_reason"] = chunk.index, None
        self._completion_tokens += len(chunk.token_ids)
        if self._return_token_ids:
            choice["prompt_token_ids"] = list(job.order.prompt) if is_first else None
            choice["token_ids"] = chunk.token_ids
        if chunk.summary is not None:
            choice["finish_reason"] = FINISH_REASONS[chunk.summary.finish_reason]
            self._reasoning_tokens += chunk.summary.usage.reasoning_tokens
        return choice

    def openings(self) -> list[Json]:
        """The choices of the events that come before a stream's first."""
        return []

    def is_first(self, chunk: OutputChunk) -> bool:
        return chunk.index not in self._begun

    def usage(self) -> Json:
        """So far. A prompt counts once, however many choices it has."""
        prompt_tokens = sum(len(job.order.prompt) for job in self._jobs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(job.origin.cached_tokens for job in self._jobs)},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def size(self, chunk: OutputChunk) -> int:
        """About how many bytes its choice will have."""
        job = self._jobs[chunk.index // len(self._jobs[0].choices)]
        sampling, tokens = job.order.sampling, len(chunk.token_ids)
        if self.is_first(chunk) and (self._return_token_ids or self._echoes):
            tokens += len(job.order.prompt)
        return tokens * (1 if sampling.logprobs is None else 16 * (1 + sampling.logprobs))

    @property
    def _echoes(self) -> bool:
        return False

    @abstractmethod
    def _content(self, job: ParentRequest, chunk: OutputChunk, is_first: bool) -> Json:
        """A choice's own fields."""


def finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)
