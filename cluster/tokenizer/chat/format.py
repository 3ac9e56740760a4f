"""A checkpoint's way of chatting. Its template tells which: no flag names a parser."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from crossfeed.cluster.tokenizer.chat import deepseek_template
from crossfeed.cluster.tokenizer.chat.conversation import (
    SWITCHES,
    AssistantToolCall,
    ChatMessage,
    Conversation,
    ToolDefinition,
)
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat, Reasoning, Text
from crossfeed.cluster.tokenizer.chat.special_tokens import SpecialTokens
from crossfeed.cluster.tokenizer.chat.tool_parsers import json_arguments, minimax_m3, tagged_arguments
from crossfeed.cluster.tokenizer.chat.tool_parsers.base import ToolParser
from crossfeed.core.errors import RequestError

Render = Callable[[Conversation, float], str]

# The first whose signs are all in the template.
_CALL_FORMATS: tuple[tuple[tuple[str, ...], ToolParser | None], ...] = (
    ((minimax_m3.MARK,), minimax_m3.MiniMaxM3Calls()),
    (("<minimax:tool_call>",), tagged_arguments.MINIMAX_M2),
    ((tagged_arguments.DSML, "function_calls"), tagged_arguments.DEEPSEEK_V32),
    ((tagged_arguments.DSML, "tool_calls"), tagged_arguments.DEEPSEEK_V4),
    ((json_arguments.DEEPSEEK_V3.openers[0], "```json"), json_arguments.DEEPSEEK_V3),
    ((json_arguments.DEEPSEEK_V31.openers[0],), json_arguments.DEEPSEEK_V31),
    (("<tool_call>", "<arg_key>"), tagged_arguments.SARVAM),
    (("<|tool_call|>", "<|start_of_role|>"), json_arguments.GraniteCalls()),
    (("<tool_call>", "<function="), None),  # another format, which would pass for the next
    (("<tool_call>", "</tool_call>", "arguments"), json_arguments.HermesCalls()),
)
_REASONINGS = (Reasoning("<mm:think>", "</mm:think>"), Reasoning("<think>", "</think>"))

_BUILT_IN = (
    ("deepseek_v32", "DeepseekV32ForCausalLM", deepseek_template.deepseek_v32, tagged_arguments.DEEPSEEK_V32),
    ("deepseek_v4", "DeepseekV4ForCausalLM", deepseek_template.deepseek_v4, tagged_arguments.DEEPSEEK_V4),
)


class Template(NamedTuple):
    render: Render
    source: str


def built_in_template(config: Mapping[str, Any]) -> Template | None:
    """`config` is the checkpoint's config.json."""
    for model_type, architecture, render, calls in _BUILT_IN:
        if config.get("model_type") == model_type or architecture in (config.get("architectures") or ()):
            return Template(render, " ".join([*calls.tags, "</think>"]))
    return None


class ChatFormat:
    def __init__(self, template: Template, atoms: Mapping[str, int], show: Callable[[int], str]) -> None:
        """`atoms` and `show` are as `SpecialTokens` takes them."""
        self._render, source = template
        self._calls = next((calls for signs, calls in _CALL_FORMATS if all(s in source for s in signs)), None)
        self._reasoning = next((tags for tags in _REASONINGS if tags.closer in source), None)
        tags = [*(self._calls.tags if self._calls else ()), *(self._reasoning or ("", ""))[:2]]
        self._atoms = SpecialTokens(tags, atoms, show)
        self._knows_developers = "developer" in source
        self._has_switch = any(name in source for name in SWITCHES)
        # Sarvam 30B reasons in spite of this marker, unless the prompt closes the reasoning for it.
        self._needs_empty_reasoning = "<|nothink|>" in source
        # Many templates drop tools or calls without a word.
        question, answer = (
            ChatMessage("user", "?"),
            ChatMessage("assistant", ".", calls=[AssistantToolCall("1", _PROBE, {})]),
        )
        self._shows_tools = self._shows(Conversation([question], [ToolDefinition(_PROBE, "", {})]))
        self._shows_calls = self._shows(
            Conversation([question, answer, ChatMessage("tool", ".", call_id="1")])
        )

    def render(self, conversation: Conversation, now: float) -> str:
        """Raises RequestError."""
        if conversation.thinking and not self._reasoning:
            raise RequestError("this model does not reason, so reasoning_effort can only be 'none'")
        messages = [self._adapt(message) for message in conversation.messages]
        if conversation.tools:
            messages = self._declare_tools(conversation, messages)
        prompt = self._render(replace(conversation, messages=messages), now)
        if conversation.thinking is False and (tags := self._reasoning_after(prompt)):
            if tags.opened:
                return f"{prompt}{tags.closer}\n\n"
            if not self._has_switch:  # DeepSeek R1-0528 would open it itself
                return f"{prompt}{tags.opener}\n{tags.closer}\n\n"
            if self._needs_empty_reasoning:
                return f"{prompt}{tags.opener}{tags.closer}\n"
        return prompt

    def reply_form(self, conversation: Conversation, prompt: str, text: Text) -> OutputFormat:
        return OutputFormat(
            atoms=self._atoms,
            reasoning=self._reasoning_after(prompt),
            calls=self._calls if conversation.tools else None,
            tools=conversation.required or conversation.tools,
            must_call=bool(conversation.required),
            several_calls=conversation.several_calls,
            text=text,
        )

    def _reasoning_after(self, prompt: str) -> Reasoning | None:
        ending = prompt[-64:].rstrip()
        if self._reasoning is None or ending.endswith(self._reasoning.closer):
            return None
        return self._reasoning._replace(opened=ending.endswith(self._reasoning.opener))

    def _adapt(self, message: ChatMessage) -> ChatMessage:
        if message.role == "developer" and not self._knows_developers:
            return message._replace(role="system")
        if not message.calls or self._shows_calls:
            return message
        if not (written := self._calls and self._calls.write(message.calls)):
            raise RequestError("this model's chat template cannot show tool calls")
        return message._replace(content=message.content + written, calls=())

    def _declare_tools(self, conversation: Conversation, messages: list[ChatMessage]) -> list[ChatMessage]:
        if self._calls and self._shows_tools:
            return messages
        if not (description := self._calls and self._calls.describe(conversation.tools)):
            raise RequestError("this model's chat template has no format for tool calls that Crossfeed knows")
        if messages[0].role != "system":
            return [ChatMessage("system", description), *messages]
        return [messages[0]._replace(content=f"{messages[0].content}\n\n{description}"), *messages[1:]]

    def _shows(self, conversation: Conversation) -> bool:
        with suppress(RequestError):
            return _PROBE in self._render(conversation, 0)
        return False


_PROBE = "probe_of_the_template"
