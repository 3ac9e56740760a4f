"""The clients' arguments and results. `inference.proto` and `admin.proto` describe each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Required, TypedDict

DEFAULT_ADDRESS = "127.0.0.1:50051"

Prompt = str | Sequence[int]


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
    """A tool call, or in a chunk its delta: the first for an `index` has `id` and `name`, and `arguments` join."""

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
    stop_string: str = ""
    system_fingerprint: str = ""


@dataclass(frozen=True, slots=True)
class Chunk:
    """The new output of choice `index`. Only a choice's last chunk has `summary`."""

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
    """A request's whole output. The inherited fields are the first choice's; there are more only with `n`."""

    choices: list[Choice]
    prompt_logprobs: list[TokenLogprobs]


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
    min_tokens: int | None
    bad_words: Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    clamp_max_tokens: bool | None


class Options(Sampling, total=False):
    """The keyword arguments of every generating call. None is the same as leaving an argument out."""

    # Structured output: at most one of these four.
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None

    truncate_prompt_tokens: int | None
    add_special_tokens: bool | None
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
    allowed_tools: Sequence[str] | None
    thinking_token_budget: int | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None


@dataclass(frozen=True, slots=True)
class Plan:
    steps: list[str]
    change: int


@dataclass(frozen=True, slots=True)
class LogLine:
    rank: int
    text: str


@dataclass(frozen=True, slots=True)
class LogPage:
    lines: list[LogLine]
    cursor: dict[str, int]
    more: bool
    ended: bool
    unreadable_ranks: list[int]


@dataclass(frozen=True, slots=True)
class RankStatus:
    pid: int
    host: str
    device: str
    role: str
    running: int
    waiting: int
    pages_held: int
    pages_cached: int
    pages_free: int
    prefill_tokens: int
    generated_tokens: int
    preemptions: int
    kv_transfer_bytes: int
    draft_tokens: int
    accepted_draft_tokens: int
    host_pages_held: int = 0
    host_pages_cached: int = 0
    host_pages_free: int = 0
    tokens_from_host: int = 0
    tokens_from_peers: int = 0
    prefill_tokens_per_second: int = 0
    graph_steps: int = 0
    eager_steps: int = 0
    step_seconds: float = 0
    peer_wait_seconds: float = 0
    slowdown: float = 0


@dataclass(frozen=True, slots=True)
class ExpertLoad:
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class GroupStatus:
    name: str
    role: str
    state: str
    detail: str
    engine: str
    revision: str
    tensor_parallel: int
    pipeline_parallel: int
    all_to_all: str
    ranks: list[RankStatus]
    expert_imbalance: float
    expert_load: list[ExpertLoad]
    context_parallel: int
    max_graph_tokens: int | None = None
    moe_backend: str = ""
    slowdown: float = 0
    only_prompts_in_graphs: bool = False


@dataclass(frozen=True, slots=True)
class LinkStatus:
    source: str
    destination: str
    bytes_per_second: float
    slow: bool


@dataclass(frozen=True, slots=True)
class Rollback:
    first_change: int = 0
    last_change: int = 0
    cause: str = ""


@dataclass(frozen=True, slots=True)
class ControllerStatus:
    connected: bool
    change: int
    settled: bool
    prefill_groups: int
    decode_groups: int
    reverted: str
    failures: list[str]
    failed_groups: int
    blocked: str = ""
    rollback: Rollback = Rollback()


@dataclass(frozen=True, slots=True)
class ScalingDecision:
    time: float
    action: str
    role: str
    groups: int
    reason: str


@dataclass(frozen=True, slots=True)
class AutoscalingStatus:
    policy: str
    dry_run: bool
    prefill_groups: int
    decode_groups: int
    reason: str
    decisions: list[ScalingDecision]
    decision_counts: dict[str, int]
    warnings: list[str]


@dataclass(frozen=True, slots=True)
class Status:
    ready: bool
    served_names: list[str]
    max_context: int
    groups: list[GroupStatus]
    links: list[LinkStatus]
    warnings: list[str]
    controller: ControllerStatus
    autoscaling: AutoscalingStatus | None
    deployment: str  # on a router with several, this one's name
    deployments: list[str]  # and the names of all
