"""A chat request's messages, tools and options, checked and parsed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
THINKING_ON = {"thinking": True, "enable_thinking": True, "thinking_mode": "enabled"}  # the templates' names
THINKING_SWITCHES = tuple(THINKING_ON)
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")


class ToolDefinition(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False

    def declaration(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


class AssistantToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


class ChatMessage(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    calls: Sequence[AssistantToolCall] = ()
    call_id: str = ""
    name: str = ""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[ChatMessage]
    tools: Sequence[ToolDefinition] = ()  # rendered in the prompt
    allowed: Sequence[ToolDefinition] = ()  # if any, the output may call only these
    requires_call: bool = False
    parallel_calls: bool = True
    thinking: bool | None = None  # None: as the model does by default
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    thinking_budget: int | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    response_schema: dict[str, Any] | None = None  # that constrains the answer


def read_conversation(request: pb.ChatRequest) -> Conversation:
    """Validates a chat request. Raises RequestError."""
    if not request.messages:
        raise RequestError("the prompt is empty: there are no messages")
    limits.check_count("messages", len(request.messages), limits.MESSAGES)
    limits.check_count("tool calls", sum(len(m.tool_calls) for m in request.messages), limits.TOOL_CALLS)
    limits.check_count("tools", len(request.tools), limits.TOOLS)
    tools = [_tool(tool) for tool in request.tools]
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("two tools have the same name")
    parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    schema = request.constraint.json_schema
    return Conversation(
        messages=_sort_tool_results(map(_message, request.messages)),
        tools=() if request.tool_mode == pb.TOOL_MODE_NONE else tools,
        allowed=_allowed(request, tools),
        requires_call=request.tool_mode == pb.TOOL_MODE_REQUIRED or request.HasField("tool_name"),
        parallel_calls=parallel and not request.HasField("tool_name"),
        thinking=request.reasoning_effort != "none" if request.reasoning_effort else None,
        variables=_effort_variables(request.reasoning_effort) | _template_arguments(request),
        thinking_budget=_thinking_budget(request),
        add_generation_prompt=_adds_generation_prompt(request),
        continue_final_message=request.continue_final_message,
        response_schema=limits.parse_object("the JSON schema", schema, limits.SCHEMA_BYTES)
        if schema
        else None,
    )


def _message(message: pb.Message) -> ChatMessage:
    if not message.role:
        raise RequestError("every message needs a role")
    if message.tool_calls and message.role != "assistant":
        raise RequestError("only an assistant's message may have tool calls")
    calls = [
        AssistantToolCall(call.id, call.name, _call_arguments(call.arguments)) for call in message.tool_calls
    ]
    return ChatMessage(
        message.role, message.content, message.reasoning, calls, message.tool_call_id, message.name
    )


def _call_arguments(text: str) -> dict[str, Any]:
    """A model's call may be cut off or malformed, and clients send it back as it came. Templates need an object."""
    if text.strip() in ("", "null"):
        return {}
    try:
        return limits.parse_object("a tool call's arguments", text)
    except RequestError:
        return {"invalid_json": text}


def _sort_tool_results(given: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Puts tool results in the order of their calls. Most prompts show no ids, so the model goes by position."""
    messages: list[ChatMessage] = []
    for _, run in groupby(given, key=lambda message: message.role == "tool"):
        calls = messages[-1].calls if messages else ()
        order = {call.id: index for index, call in enumerate(calls)}
        messages += sorted(run, key=lambda message: order.get(message.call_id, len(calls)))
    return messages


def _tool(tool: pb.Tool) -> ToolDefinition:
    if not _TOOL_NAME.fullmatch(tool.name):
        raise RequestError(f"a tool's name must be 1 to 64 letters, digits or '_.-', not {tool.name[:80]!r}")
    schema = tool.parameters or '{"type": "object", "properties": {}}'
    parameters = limits.parse_object(f"the schema of tool {tool.name}", schema, limits.SCHEMA_BYTES)
    if parameters.get("type", "object") != "object":
        raise RequestError(f"the schema of tool {tool.name} must have the type 'object'")
    return ToolDefinition(tool.name, tool.description, parameters, tool.strict)


def _allowed(request: pb.ChatRequest, tools: list[ToolDefinition]) -> list[ToolDefinition]:
    if request.tool_mode not in pb.ToolMode.values():
        raise RequestError(f"tool_mode {request.tool_mode} is not known")
    if request.tool_mode == pb.TOOL_MODE_REQUIRED and not tools:
        raise RequestError("a tool call is required, but there are no tools")
    limits.check_count("allowed_tools", len(request.allowed_tools), limits.TOOLS)
    if request.allowed_tools and (request.HasField("tool_name") or request.tool_mode == pb.TOOL_MODE_NONE):
        raise RequestError("allowed_tools needs a tool choice of auto or required")
    names = {request.tool_name} if request.HasField("tool_name") else set(request.allowed_tools)
    if unknown := names - {tool.name for tool in tools}:
        raise RequestError(f"the chosen tool {min(unknown)[:80]!r} is not among the tools")
    return [tool for tool in tools if tool.name in names]


def _thinking_budget(request: pb.ChatRequest) -> int | None:
    budget = request.thinking_token_budget if request.HasField("thinking_token_budget") else -1
    if budget < -1:
        raise RequestError(f"thinking_token_budget must be -1 or more, not {budget}")
    return None if budget == -1 else budget


def _adds_generation_prompt(request: pb.ChatRequest) -> bool:
    if not request.continue_final_message:
        return request.add_generation_prompt or not request.HasField("add_generation_prompt")
    if request.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    if request.messages[-1].tool_calls:
        raise RequestError("the last message cannot be continued, since it has tool calls")
    return False


def _effort_variables(effort: str) -> dict[str, Any]:
    if not effort:
        return {}
    if effort not in _EFFORTS:
        raise RequestError(f"reasoning_effort must be one of {', '.join(_EFFORTS)}, not {effort[:80]!r}")
    if effort == "none":
        return {"thinking": False, "enable_thinking": False, "thinking_mode": "disabled"}
    return THINKING_ON | {"reasoning_effort": effort}


def _template_arguments(request: pb.ChatRequest) -> dict[str, Any]:
    arguments = limits.parse_object("the template's arguments", request.template_arguments or "{}")
    for name in _RESERVED_VARIABLES:
        if name in arguments:
            raise RequestError(f"the template's arguments may not set {name}")
    return arguments
