"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from crossfeed.cluster.router.api.openai.body import CommonBody
from crossfeed.cluster.router.api.openai.response_builder import Json, ResponseBuilder, finite
from crossfeed.cluster.router.api.request_body import (
    Int32,
    JsonObject,
    Lenient,
    Strict,
    Whole,
    as_text,
    check_message,
    refuse_media_parts,
)
from crossfeed.cluster.router.frontend.input_processor import PromptInput
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.sampling import MAX_LOGPROBS
from crossfeed.proto import inference_pb2 as pb

TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
# Keys of other APIs' messages that change what a conversation means, so they cannot be ignored as the rest are.
_MEANINGFUL_KEYS = {
    "function_call": ": use tool_calls",
    "tools": ": use the request's tools",
    "partial": ": use continue_final_message",
    "prefix": ": use continue_final_message",
}


class _Part(Lenient):
    type: Literal["text"]
    text: str


class _Invocation(Lenient):
    name: str
    arguments: str | JsonObject = ""


class _ToolCall(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Invocation

    def message(self) -> pb.ToolCall:
        call = self.function
        return pb.ToolCall(id=as_text(self.id), name=as_text(call.name), arguments=as_text(call.arguments))


class _Message(Lenient):
    role: str
    content: str | Annotated[list[_Part], Field(fail_fast=True)] = ""
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[_ToolCall] = Field([], max_length=limits.TOOL_CALLS, fail_fast=True)
    tool_call_id: str = ""

    def message(self) -> pb.Message:
        texts = {
            "role": self.role,
            "content": self.content
            if isinstance(self.content, str)
            else "\n".join(p.text for p in self.content),
            "reasoning": self.reasoning or self.reasoning_content,
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        calls = [call.message() for call in self.tool_calls]
        return pb.Message(**{name: as_text(text) for name, text in texts.items()}, tool_calls=calls)


class _Function(Strict):
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


class _Tool(Strict):
    type: Literal["function"] = "function"
    function: _Function
    cache_control: JsonObject | None = None  # every prefix is cached anyway

    def message(self) -> pb.Tool:
        name, description, parameters = (
            self.function.name,
            self.function.description,
            self.function.parameters,
        )
        return pb.Tool(
            name=as_text(name),
            description=as_text(description),
            parameters=as_text(parameters or ""),
            strict=self.function.strict,
        )


class _AllowedTools(Strict):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Tool] = Field(min_length=1, max_length=limits.TOOLS, fail_fast=True)


class _AllowedToolsChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


def _choice_kind(choice: object) -> str:
    """Picks the member of the union, so that an error is of that member alone. Paths leave out names in brackets."""
    if not isinstance(choice, dict):
        return "[mode]"
    return "[allowed]" if choice.get("type") == "allowed_tools" else "[named]"


_ChatToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("[mode]")]
    | Annotated[_Tool, Tag("[named]")]
    | Annotated[_AllowedToolsChoice, Tag("[allowed]")],
    Discriminator(_choice_kind),
]


class ChatBody(CommonBody):
    NEUTRAL: ClassVar[dict[str, object]] = CommonBody.NEUTRAL | {
        "echo": False,
        "include_reasoning": True,
        "modalities": ["text"],
        "separate_reasoning": True,
        "stream_reasoning": True,
    }

    messages: list[_Message] = Field(max_length=limits.MESSAGES, fail_fast=True)
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Whole = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[_Tool] = Field([], max_length=limits.TOOLS, fail_fast=True)
    tool_choice: _ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    thinking_token_budget: Int32 | None = None
    chat_template_kwargs: JsonObject | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def renamed(self) -> dict[str, str]:
        limit = {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
        return super().renamed | limit

    @classmethod
    def prepare(cls, fields: JsonObject) -> JsonObject:
        if isinstance(messages := fields.get("messages"), list):
            limits.check_count("messages", len(messages), limits.MESSAGES, "messages")
            for message in messages:
                if isinstance(message, dict):
                    check_message("messages", message, _MEANINGFUL_KEYS)
                    refuse_media_parts(message.get("content"))
        return fields

    def inputs(self) -> Sequence[PromptInput]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        request = pb.ChatRequest(
            **self.request_fields(
                max_tokens=self.max_tokens
                if self.max_completion_tokens is None
                else self.max_completion_tokens,
                logprobs=self.top_logprobs if self.logprobs else None,
            ),
            messages=[message.message() for message in self.messages],
            tools=[tool.message() for tool in self.tools],
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=as_text(self.reasoning_effort),
            template_arguments=as_text(self.chat_template_kwargs or ""),
            thinking_token_budget=self.thinking_token_budget,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )
        if isinstance(self.tool_choice, str):
            request.tool_mode = TOOL_MODES[self.tool_choice]
        elif isinstance(self.tool_choice, _AllowedToolsChoice):
            allowed = self.tool_choice.allowed_tools
            request.tool_mode = TOOL_MODES[allowed.mode]
            request.allowed_tools.extend(as_text(tool.function.name) for tool in allowed.tools)
        else:
            request.tool_name = as_text(self.tool_choice.function.name)
        return [request]

    def response_builder(self, parent: ParentRequest) -> ResponseBuilder:
        return _ChatCompletion(parent, self.stream, self.return_token_ids)


class _ChatCompletion(ResponseBuilder):
    ID_PREFIX = "chatcmpl-"
    OBJECTS = ("chat.completion", "chat.completion.chunk")

    def openings(self) -> list[Json]:
        """Announces every choice, in order, as the openai package's helper needs before any has logprobs."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self._parent.n)]

    def completion(self, chunks: list[OutputChunk]) -> Json:
        completion, prompt = super().completion(chunks), self._parent.children[0]
        if prompt.sampling.prompt_logprobs is not None:
            completion["prompt_logprobs"] = self._format_prompt_logprobs(
                prompt, chunks[0].prompt_logprobs or ()
            )
        return completion

    def _content(self, request: ChildRequest, chunk: OutputChunk, is_first: bool) -> Json:
        message: Json = {} if self._stream else {"role": "assistant", "content": ""}
        if chunk.text:
            message["content"] = chunk.text
        if chunk.reasoning:  # clients know it by one name or the other
            message["reasoning_content"] = message["reasoning"] = chunk.reasoning
        if chunk.calls:
            message["tool_calls"] = [self._call(call) for call in chunk.calls]
            if not (chunk.text or self._stream):
                message["content"] = None
        logprobs = (
            None
            if request.sampling.logprobs is None
            else {"content": _logprobs(self._parent.tokenizer, chunk)}
        )
        return {"delta" if self._stream else "message": message, "logprobs": logprobs}

    def _call(self, call: pb.ToolCall) -> Json:
        place = {"index": call.index} if self._stream else {}
        if not call.id:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": call.id, "type": "function", "function": function}


def _logprobs(tokenizer: Tokenizer, chunk: OutputChunk) -> list[Json]:
    def describe(token_id: int, logprob: float) -> Json:
        label = tokenizer.label(token_id)
        return {
            "token": label,
            "logprob": finite(logprob),
            "bytes": list(tokenizer.piece(token_id) or label.encode()),
        }

    return [
        {
            **describe(token_id, entry.chosen),
            "top_logprobs": [describe(*candidate) for candidate in entry.top],
        }
        for token_id, entry in zip(chunk.token_ids, chunk.logprobs, strict=True)
    ]
