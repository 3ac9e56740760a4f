"""POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, ClassVar, Literal

from aiohttp import web
from pydantic import Field

from crossfeed.cluster.router.api.anthropic.message_builder import MessageBuilder
from crossfeed.cluster.router.api.block_serving import BlockBody
from crossfeed.cluster.router.api.field_errors import renaming_fields
from crossfeed.cluster.router.api.http_middleware import parent_of
from crossfeed.cluster.router.api.request_body import (
    Int32,
    JsonObject,
    Lenient,
    Strict,
    as_text,
    check_message,
    check_parts,
    check_types,
)
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.conversation import THINKING_ON
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb

_BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_MEANINGFUL_KEYS = {
    **dict.fromkeys(("tool_calls", "function_call"), ": use tool_use blocks"),
    "tools": ": use the request's tools",
}
_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "any": pb.TOOL_MODE_REQUIRED}


class _TextBlock(Lenient):
    type: Literal["text"]
    text: str


_TextBlocks = Annotated[list[_TextBlock], Field(fail_fast=True)]


class _ThinkingBlock(Lenient):
    type: Literal["thinking", "redacted_thinking"]  # only Anthropic can read the latter
    thinking: str = ""


class _ToolUseBlock(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class _ToolResultBlock(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | _TextBlocks = ""
    is_error: bool = False


_Block = Annotated[
    _TextBlock | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock, Field(discriminator="type")
]


class _Turn(Lenient):
    role: Literal["system", "user", "assistant"]
    content: str | Annotated[list[_Block], Field(fail_fast=True)]

    @property
    def blocks(self) -> list[_Block]:
        return [_TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class _CustomTool(Lenient):
    name: str
    description: str = ""
    input_schema: JsonObject
    input_examples: list[JsonObject] = Field([], fail_fast=True)
    strict: bool = False


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Int32 | None = None
    display: str = ""  # a hint: the reasoning itself is returned


class _JsonFormat(Strict):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class _OutputConfig(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _JsonFormat | None = None


class MessagesBody(BlockBody):
    HINTS: ClassVar[frozenset[str]] = BlockBody.HINTS | {"context_management", "inference_geo", "speed"}
    RENAMED: ClassVar[dict[str, str]] = {
        "stop": "stop_sequences",
        "reasoning_effort": "thinking",
        "thinking_token_budget": "thinking.budget_tokens",
        "response_format": "output_config.format",
    }

    messages: list[_Turn] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_tokens: Int32
    system: str | _TextBlocks = ""
    stop_sequences: list[str] = Field([], max_length=limits.STOP_STRINGS, fail_fast=True)
    tools: list[_CustomTool] = Field([], max_length=limits.TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking = _Thinking(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _JsonFormat | None = None  # where clients put `output_config.format` during its beta

    @classmethod
    def prepare(cls, fields: JsonObject) -> JsonObject:
        check_types("tools", fields.get("tools"), ("custom",))
        check_parts("system", fields.get("system"))
        if isinstance(turns := fields.get("messages"), list):
            limits.check_count("messages", len(turns), limits.MESSAGES, "messages")
            for turn in turns:
                if not isinstance(turn, dict):
                    continue
                check_message("messages", turn, _MEANINGFUL_KEYS)
                if isinstance(blocks := turn.get("content"), list):
                    check_parts("messages", blocks, _BLOCK_TYPES.get(str(turn.get("role")), ("text",)))
                    for block in blocks:
                        check_parts("messages", isinstance(block, dict) and block.get("content"))
        return fields

    def inputs(self) -> list[pb.ChatRequest]:
        system = [pb.Message(role="system", content=_text(self.system))] if self.system else []
        messages = [*system, *_messages(self.messages)]
        if messages[-1] == pb.Message(role="assistant"):  # an empty prefill
            messages.pop()
        output_format = self.output_config.format or self.output_format
        request = pb.ChatRequest(
            **self.request_fields(max_tokens=self.max_tokens, clamp_max_tokens=True),
            **self._reasoning_fields(),
            messages=messages,
            continue_final_message=bool(messages) and messages[-1].role == "assistant",
            tools=map(_tool, self.tools),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            constraint=pb.Constraint(json_schema=as_text(output_format.definition))
            if output_format
            else None,
        )
        request.sampling.stop.extend(map(as_text, self.stop_sequences))
        if (self.tool_choice.type == "tool") != (self.tool_choice.name is not None):
            raise RequestError(
                "tool_choice has a name if, and only if, its type is tool", param="tool_choice"
            )
        if self.tool_choice.name is None:
            request.tool_mode = _TOOL_MODES[self.tool_choice.type]
        else:
            request.tool_name = as_text(self.tool_choice.name)
        return [request]

    def builder(self, parent: ParentRequest) -> MessageBuilder:
        return MessageBuilder(parent, self.max_tokens)

    def _reasoning_fields(self) -> JsonObject:
        thinking, effort, variables = (
            self.thinking,
            self.output_config.effort,
            self.chat_template_kwargs or {},
        )
        if (thinking.type == "enabled") != (thinking.budget_tokens is not None):
            raise RequestError(
                "thinking has budget_tokens if, and only if, its type is enabled", param="thinking"
            )
        if (
            thinking.type == "adaptive"
        ):  # unlike `reasoning_effort`, the variables suit a model that never reasons
            return {
                "template_arguments": as_text(
                    THINKING_ON | {"reasoning_effort": effort or "high"} | variables
                )
            }
        if "thinking" not in self.model_fields_set and variables.keys() & THINKING_ON.keys():
            return {"template_arguments": as_text(variables)}
        return {
            "reasoning_effort": "none" if thinking.type == "disabled" else effort or "high",
            "thinking_token_budget": thinking.budget_tokens,
            "template_arguments": as_text(variables),
        }


class _CountTokensBody(MessagesBody):
    max_tokens: Int32 = 1

    def inputs(self) -> list[pb.ChatRequest]:
        (request,) = super().inputs()
        if (
            request.messages and request.messages[-1].tool_calls
        ):  # it cannot be continued, but it can be counted
            request.continue_final_message = request.add_generation_prompt = False
        return [request]


async def count_tokens(state: ServerState, request: web.Request) -> web.Response:
    parent = parent_of(request)
    async with state.tracker.track(request.path, parent, request.headers):
        body, (prompt,) = await _CountTokensBody.read(request)
        with renaming_fields(body.renamed):
            return web.json_response({"input_tokens": len(await state.llm.tokenize(parent, prompt))})


def _messages(turns: Sequence[_Turn]) -> Iterator[pb.Message]:
    """Consecutive turns of one role are one message, and each tool result is a message of its own."""
    for role, run in groupby(turns, key=lambda turn: turn.role):
        blocks = [block for turn in run for block in turn.blocks]
        results = [block for block in blocks if isinstance(block, _ToolResultBlock)]
        for result in results:
            content = ("Error: " if result.is_error else "") + _text(result.content)
            yield pb.Message(role="tool", content=content, tool_call_id=as_text(result.tool_use_id))
        if not results or len(results) < len(blocks):
            yield pb.Message(
                role=role,
                content=_text([block for block in blocks if isinstance(block, _TextBlock)]),
                reasoning=as_text(
                    "".join(block.thinking for block in blocks if isinstance(block, _ThinkingBlock))
                ),
                tool_calls=[
                    pb.ToolCall(
                        id=as_text(block.id), name=as_text(block.name), arguments=as_text(block.input)
                    )
                    for block in blocks
                    if isinstance(block, _ToolUseBlock)
                ],
            )


def _text(content: str | list[_TextBlock]) -> str:
    return as_text(content if isinstance(content, str) else "\n".join(block.text for block in content))


def _tool(tool: _CustomTool) -> pb.Tool:
    examples = (f"\nExample input: {as_text(example)}" for example in tool.input_examples)
    return pb.Tool(
        name=as_text(tool.name),
        description=as_text(tool.description) + "".join(examples),
        parameters=as_text(tool.input_schema),
        strict=tool.strict,
    )
