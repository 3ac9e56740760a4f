"""POST /v1/responses. It is stateless: each request has the whole conversation."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from crossfeed.cluster.router.api.block_serving import BlockBody
from crossfeed.cluster.router.api.http_body import encode_json
from crossfeed.cluster.router.api.openai.chat import TOOL_MODES
from crossfeed.cluster.router.api.openai.responses_builder import ResponsesBuilder
from crossfeed.cluster.router.api.request_body import (
    Int32,
    JsonObject,
    Lenient,
    Strict,
    as_text,
    check_keys,
    check_message,
    check_parts,
    check_types,
)
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb

_PART_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_TOOL_HINTS = ("allowed_callers", "async", "cache_control", "defer_loading", "output_schema")
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt")
_MEANINGFUL_KEYS = {
    **dict.fromkeys(("tool_calls", "function_call"), ": use function_call items"),
    **dict.fromkeys(("partial", "prefix"), ": use a chat completion's continue_final_message"),
    "tools": ": use the request's tools",
}


class _TextPart(Lenient):
    text: str


_Parts = Annotated[list[_TextPart], Field(fail_fast=True)]


class _MessageItem(Lenient):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | _Parts = ""


class _ReasoningItem(Lenient):
    type: Literal["reasoning"]
    content: _Parts = Field([])
    summary: _Parts = Field([])


class _FunctionCallItem(Lenient):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class _FunctionOutputItem(Lenient):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: str | _Parts


_Item = Annotated[
    _MessageItem | _ReasoningItem | _FunctionCallItem | _FunctionOutputItem, Field(discriminator="type")
]


class _FunctionTool(Strict):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_hints(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if name not in _TOOL_HINTS}


class _NamedFunction(Lenient):
    type: Literal["function"]
    name: str


class _AllowedFunctions(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_NamedFunction] = Field(min_length=1, max_length=limits.TOOLS, fail_fast=True)


class _TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    definition: JsonObject | None = Field(None, alias="schema")
    strict: bool = True  # it always is


class _TextOptions(Strict):
    format: _TextFormat = _TextFormat.model_validate({"type": "text"})
    verbosity: str = "medium"  # a hint


class _ReasoningOptions(Strict):
    effort: str | None = None
    # Hints. The reasoning itself is returned, and the chat template decides which of it stays in the prompt.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


class ResponsesBody(BlockBody):
    NEUTRAL: ClassVar[dict[str, object]] = {"background": False, "top_logprobs": 0, "truncation": "disabled"}
    HINTS: ClassVar[frozenset[str]] = BlockBody.HINTS - {"metadata"} | {
        "client_metadata",
        "max_tool_calls",  # of hosted tools
        "prompt_cache_options",
        "stream_options",
    }
    COPIES: ClassVar[str] = "the instructions, tools and metadata that a response repeats"
    RENAMED: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    input: list[_Item] = Field(fail_fast=True)
    instructions: str | None = None
    max_output_tokens: Int32 | None = None
    tools: list[_FunctionTool] = Field([], max_length=limits.TOOLS, fail_fast=True)
    tool_choice: (
        Literal["auto", "none", "required"]
        | Annotated[_NamedFunction | _AllowedFunctions, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    thinking_token_budget: Int32 | None = None
    include: list[str] = Field([], max_length=16, fail_fast=True)
    metadata: dict[str, str] = Field({})

    @classmethod
    def prepare(cls, fields: JsonObject) -> JsonObject:
        for name in _STATEFUL_FIELDS:
            if fields.get(name) is not None:
                raise RequestError(
                    f"{name} is not supported: nothing is stored, so send the whole conversation as input",
                    param=name,
                )
        if isinstance(metadata := fields.get("metadata"), dict):
            check_keys(metadata)
        check_types("tools", fields.get("tools"), ("function",))
        check_types("tool_choice", [fields.get("tool_choice")], ("function", "allowed_tools"))
        if isinstance(items := fields.get("input"), str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list):
            return fields
        limits.check_count("input items", len(items), limits.MESSAGES + limits.TOOL_CALLS, "input")
        items = [item | {"type": _item_type(item)} if isinstance(item, dict) else item for item in items]
        check_types("input", items, _ITEM_TYPES)
        for item in items:
            if isinstance(item, dict):
                check_message("input", item, _MEANINGFUL_KEYS)
                check_parts("input", item.get("content") or item.get("output"), _PART_TYPES)
        return fields | {"input": items}

    def inputs(self) -> list[pb.ChatRequest]:
        if "message.output_text.logprobs" in self.include:
            raise RequestError(
                "include: logprobs are supported only by the completions routes", param="include"
            )
        system = [pb.Message(role="system", content=as_text(self.instructions))] if self.instructions else []
        request = pb.ChatRequest(
            **self.request_fields(max_tokens=self.max_output_tokens),
            messages=[*system, *_messages(self.input)],
            tools=map(_tool, self.tools),
            constraint=_constraint(self.text.format),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=as_text(self.reasoning.effort or ""),
            thinking_token_budget=self.thinking_token_budget,
            template_arguments=as_text(self.chat_template_kwargs or ""),
        )
        if isinstance(choice := self.tool_choice, _NamedFunction):
            request.tool_name = as_text(choice.name)
        elif isinstance(choice, _AllowedFunctions):
            request.tool_mode = TOOL_MODES[choice.mode]
            request.allowed_tools.extend(as_text(tool.name) for tool in choice.tools)
        else:
            request.tool_mode = TOOL_MODES[choice]
        return [request]

    def builder(self, parent: ParentRequest) -> ResponsesBuilder:
        return ResponsesBuilder(parent, self._settings())

    @cached_property
    def copied_bytes(self) -> int:
        """A stream's first write has the settings twice."""
        settings = self._settings()
        limits.check_values("the tools and the text format", settings)
        try:
            return 2 * len(encode_json(settings))
        except RecursionError:
            raise RequestError(f"a schema is nested deeper than the limit of {limits.JSON_DEPTH}") from None

    def _settings(self) -> JsonObject:
        """The fields that a response repeats."""

        def plain(value: Any) -> Any:
            return value.model_dump(by_alias=True) if isinstance(value, Strict) else value

        repeated = (
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "reasoning",
            "tool_choice",
        )
        settings = {name: plain(getattr(self, name)) for name in repeated}
        settings["tools"] = [dict(tool) for tool in self.tools]
        text_format = self.text.format
        described = text_format.model_dump(exclude={"definition"}) | {"schema": text_format.definition}
        settings["text"] = {
            "format": {"type": text_format.type} if text_format.definition is None else described
        }
        return settings


def _item_type(item: JsonObject) -> object:
    return item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")


def _messages(items: Sequence[_Item]) -> Iterator[pb.Message]:
    """A run of reasoning, assistant's text and function calls is one turn."""

    def is_assistants(item: _Item) -> bool:
        return (
            item.role == "assistant"
            if isinstance(item, _MessageItem)
            else item.type != "function_call_output"
        )

    for by_assistant, run in groupby(items, key=is_assistants):
        if by_assistant:
            yield _assistant_turn(list(run))
            continue
        for item in run:
            if isinstance(item, _FunctionOutputItem):
                yield pb.Message(role="tool", content=_join(item.output), tool_call_id=as_text(item.call_id))
            elif isinstance(item, _MessageItem):
                yield pb.Message(role=item.role, content=_join(item.content))


def _assistant_turn(items: list[_Item]) -> pb.Message:
    return pb.Message(
        role="assistant",
        content="\n".join(_join(item.content) for item in items if isinstance(item, _MessageItem)),
        reasoning="\n".join(
            _join(item.content or item.summary) for item in items if isinstance(item, _ReasoningItem)
        ),
        tool_calls=[
            pb.ToolCall(id=as_text(item.call_id), name=as_text(item.name), arguments=as_text(item.arguments))
            for item in items
            if isinstance(item, _FunctionCallItem)
        ],
    )


def _join(content: str | list[_TextPart]) -> str:
    return as_text(content if isinstance(content, str) else "\n".join(part.text for part in content))


def _tool(tool: _FunctionTool) -> pb.Tool:
    return pb.Tool(
        name=as_text(tool.name),
        description=as_text(tool.description),
        parameters=as_text(tool.parameters or ""),
        strict=tool.strict,
    )


def _constraint(text_format: _TextFormat) -> pb.Constraint | None:
    if (text_format.type == "json_schema") != (text_format.definition is not None):
        raise RequestError(
            "text.format has a schema if, and only if, its type is json_schema", param="text.format"
        )
    if text_format.type == "text":
        return None
    schema = {"type": "object"} if text_format.definition is None else text_format.definition
    return pb.Constraint(json_schema=as_text(schema))
