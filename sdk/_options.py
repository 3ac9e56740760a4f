"""What the generating calls take. `inference.proto` describes each field. None is the same as leaving one out."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Required, TypedDict

from crossfeed._types import ToolCall

Prompt = str | Sequence[int]


class Message(TypedDict, total=False):
    role: Required[str]
    content: str | Sequence[Mapping[str, Any]] | None  # text parts are joined with line breaks
    reasoning: str | None
    tool_calls: Sequence[ToolCall | Mapping[str, Any]] | None
    tool_call_id: str | None
    name: str | None


class Tool(TypedDict, total=False):
    name: Required[str]
    description: str | None
    parameters: Mapping[str, Any] | str | None  # a JSON schema
    strict: bool | None


class Sampling(TypedDict, total=False):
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
    prompt_logprobs: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    n: int | None


class Options(Sampling, total=False):
    """The keyword arguments of every generating call."""

    # Structured output: at most one of these three.
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choice: Sequence[str] | None

    priority: int | None
    cache_salt: str | None
    request_id: str | None
    traceparent: str | None


class ChatOptions(Options, total=False):
    tools: Sequence[Tool] | None
    tool_choice: Literal["auto", "none", "required"] | Tool | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    template_arguments: Mapping[str, Any] | None
