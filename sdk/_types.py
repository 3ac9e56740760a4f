"""What the clients take and return. `inference.proto` describes each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

DEFAULT_ADDRESS = "127.0.0.1:50051"

Prompt = str | Sequence[int]


class Message(TypedDict):
    role: str
    content: str


class Sampling(TypedDict, total=False):
    """The keyword arguments of every generating call. None is the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None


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
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Route:
    prefill_replica: str
    decode_replica: str
    kv_transfer_bytes: int
    kv_transfer_seconds: float


@dataclass(frozen=True, slots=True)
class Summary:
    request_id: str
    finish_reason: Literal["stop", "length"]
    usage: Usage
    route: Route
    seed: int
    first_token_seconds: float
    total_seconds: float


@dataclass(frozen=True, slots=True)
class Chunk:
    """A part of a streamed answer. The last, and only the last, has `summary`."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    summary: Summary | None


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    summary: Summary
