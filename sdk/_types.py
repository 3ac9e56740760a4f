"""What the generating calls return. `inference.proto` describes each field."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from crossfeed._options import Message

DEFAULT_ADDRESS = "127.0.0.1:50051"


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    max_context: int
    vocab_size: int


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    text: str
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    chosen: Logprob
    top: list[Logprob]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a chunk it is a piece. The first piece with an `index` has `id` and `name`, and `arguments` join."""

    id: str
    name: str
    arguments: str  # a JSON object
    index: int = 0


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Route:
    prefill_replica: str
    decode_replica: str
    kv_transfer_bytes: int
    kv_transfer_seconds: float
    queue_seconds: float = 0
    prefill_seconds: float = 0
    failovers: int = 0


@dataclass(frozen=True, slots=True)
class Summary:
    request_id: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    route: Route
    seed: int
    first_token_seconds: float
    total_seconds: float


@dataclass(frozen=True, slots=True)
class Chunk:
    """What the choice `index` has gained. Its last chunk, and only that, has `summary`."""

    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    summary: Summary | None


@dataclass(frozen=True, slots=True)
class Choice:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    summary: Summary

    @property
    def message(self) -> "Message":
        """The assistant's turn, to append to the conversation. It is plain JSON data."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "name": call.name, "arguments": call.arguments} for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, slots=True)
class Answer(Choice):
    """It reads as its first choice, which is the only one unless `n` was given."""

    choices: list[Choice]
    prompt_logprobs: list[TokenLogprobs]
