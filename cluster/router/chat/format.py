"""A checkpoint's way of chatting. Its template tells which: no flag names a parser."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from crossfeed.cluster.router.chat import deepseek, json_calls, nested_calls, tagged_calls
from crossfeed.cluster.router.chat.atoms import Atoms
from crossfeed.cluster.router.chat.calls import CallFormat
from crossfeed.cluster.router.chat.conversation import SWITCHES, Call, Conversation, Message, Tool
from crossfeed.cluster.router.chat.reply import Reasoning, ReplyForm, Text
from crossfeed.core.errors import RequestError

Render = Callable[[Conversation, float], str]

# The first whose signs are all in the template.
_CALL_FORMATS: tuple[tuple[tuple[str, ...], CallFormat | None], ...] = (
    ((nested_calls.MARK,), nested_calls.MiniMaxM3Calls()),
    (("<minimax:tool_call>",), tagged_calls.MINIMAX_M2),
    ((tagged_calls.DSML, "function_calls"), tagged_calls.DEEPSEEK_V32),
    ((tagged_calls.DSML, "tool_calls"), tagged_calls.DEEPSEEK_V4),
    ((json_calls.DEEPSEEK_V3.openers[0], "```json"), json_calls.DEEPSEEK_V3),
    ((json_calls.DEEPSEEK_V31.openers[0],), json_calls.DEEPSEEK_V31),
    (("<tool_call>", "<arg_key>"), tagged_calls.SARVAM),
    (("<|tool_call|>", "<|start_of_role|>"), json_calls.GraniteCalls()),
    (("<tool_call>", "<function="), None),  # another format, which would pass for the next
    (("<tool_call>", "</tool_call>", "arguments"), json_calls.HermesCalls()),
)
_REASONINGS = (Reasoning("<mm:think>", "</mm:think>"), Reasoning("<think>", "</think>"))

_BUILT_IN = (
    ("deepseek_v32", "DeepseekV32ForCausalLM", deepseek.deepseek_v32, tagged_calls.DEEPSEEK_V32),
    ("deepseek_v4", "DeepseekV4ForCausalLM", deepseek.deepseek_v4, tagged_calls.DEEPSEEK_V4),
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
        """`atoms` and `show` are as `Atoms` takes them."""
        self._render, source = template
        self._calls = next((calls for signs, calls in _CALL_FORMATS if all(s in source for s in signs)), None)
        self._reasoning = next((tags for tags in _REASONINGS if tags.closer in source), None)
        tags = [*(self._calls.tags if self._calls else ()), *(self._reasoning or ("", ""))[:2]]
        self._atoms = Atoms(tags, atoms, show)
        self._knows_developers = "developer" in source
        self._has_switch = any(name in source for name in SWITCHES)
        # Sarvam 30B reasons in spite of this marker, unless the prompt closes the reasoning for it.
        self._needs_empty_reasoning = "<|nothink|>" in source
        # Many templates drop tools or calls without a word.
        question, answer = Message("user", "?"), Message("assistant", ".", calls=[Call("1", _PROBE, {})])
        self._shows_tools = self._shows(Conversation([question], [Tool(_PROBE, "", {})]))
        self._shows_calls = self._shows(Conversation([question, answer, Message("tool", ".", call_id="1")]))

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

    def reply_form(self, conversation: Conversation, prompt: str, text: Text) -> ReplyForm:
        return ReplyForm(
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

    def _adapt(self, message: Message) -> Message:
        if message.role == "developer" and not self._knows_developers:
            return message._replace(role="system")
        if not message.calls or self._shows_calls:
            return message
        if not (written := self._calls and self._calls.write(message.calls)):
            raise RequestError("this model's chat template cannot show tool calls")
        return message._replace(content=message.content + written, calls=())

    def _declare_tools(self, conversation: Conversation, messages: list[Message]) -> list[Message]:
        if self._calls and self._shows_tools:
            return messages
        if not (description := self._calls and self._calls.describe(conversation.tools)):
            raise RequestError("this model's chat template has no format for tool calls that Crossfeed knows")
        if messages[0].role != "system":
            return [Message("system", description), *messages]
        return [messages[0]._replace(content=f"{messages[0].content}\n\n{description}"), *messages[1:]]

    def _shows(self, conversation: Conversation) -> bool:
        with suppress(RequestError):
            return _PROBE in self._render(conversation, 0)
        return False


_PROBE = "probe_of_the_template"
