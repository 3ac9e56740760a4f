"""Renders chat prompts, and detects the tool parser and the reasoning parser from the chat template."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from crossfeed.cluster.tokenizer.chat.conversation import (
    THINKING_SWITCHES,
    AssistantToolCall,
    ChatMessage,
    Conversation,
    ToolDefinition,
)
from crossfeed.cluster.tokenizer.chat.deepseek_encoder import V4_ENCODER, V32_ENCODER
from crossfeed.cluster.tokenizer.chat.deepseek_template import deepseek_v4, deepseek_v32
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat, TextConstraint
from crossfeed.cluster.tokenizer.chat.reasoning_parser import ReasoningParser
from crossfeed.cluster.tokenizer.chat.special_tokens import SpecialTokens
from crossfeed.cluster.tokenizer.chat.tool_parsers import (
    ToolParser,
    json_tool_parsers,
    kimi_k2_tool_parser,
    llama_tool_parser,
    minimax_m3_tool_parser,
    xml_tool_parsers,
)
from crossfeed.cluster.tokenizer.chat.turn_tokens import TurnTokens
from crossfeed.core.errors import RequestError

RenderFunction = Callable[[Conversation, float], str]

_PROBE = "probe_of_the_template"  # a tool's name, or a message
_END_OF_TEXT = "end_of_the_text_to_continue"
_SYSTEM_ROLES = ("system", "developer")
_USER = ChatMessage("user", "?")
_CALL = ChatMessage("assistant", ".", calls=[AssistantToolCall("1", _PROBE, {})])
_WITH_TOOLS = Conversation([_USER], [ToolDefinition(_PROBE, "", {})])
_WITH_CALL = Conversation(
    [_USER, _CALL, ChatMessage("tool", ".", call_id="1")], [ToolDefinition("f", "", {})]
)
_WITH_HISTORY = Conversation([_USER, ChatMessage("assistant", "."), _USER])
_WITH_SYSTEM = Conversation([ChatMessage("system", "."), _USER])
_WITH_SECOND_SYSTEM = Conversation([ChatMessage("system", "."), ChatMessage("system", _PROBE), _USER])

# A template gets the first parser whose markers it all contains.
_TOOL_PARSERS: tuple[tuple[tuple[str, ...], ToolParser], ...] = (
    ((minimax_m3_tool_parser.TAG_PREFIX,), minimax_m3_tool_parser.MiniMaxM3ToolParser()),
    (("<minimax:tool_call>",), xml_tool_parsers.MINIMAX_M2),
    ((xml_tool_parsers.DSML, "function_calls"), xml_tool_parsers.DEEPSEEK_V32),
    ((xml_tool_parsers.DSML, "tool_calls"), xml_tool_parsers.DEEPSEEK_V4),
    ((json_tool_parsers.DEEPSEEK_V3.start_tags[0], "```json"), json_tool_parsers.DEEPSEEK_V3),
    ((json_tool_parsers.DEEPSEEK_V31.start_tags[0],), json_tool_parsers.DEEPSEEK_V31),
    (("<|tool_calls_section_begin|>",), kimi_k2_tool_parser.KimiK2ToolParser()),
    (("<tool_call>", "</arg_key><arg_value>"), xml_tool_parsers.GLM_47),
    (("<tool_call>", "<arg_key>"), xml_tool_parsers.SARVAM),
    (("<|tool_call|>", "<|start_of_role|>"), json_tool_parsers.GraniteToolParser()),
    (("<tool_call>", "<function="), xml_tool_parsers.QWEN3_CODER),
    (("<tool_call>", "</tool_call>", "arguments"), json_tool_parsers.HermesToolParser()),
    (("<|start_header_id|>", '"parameters": '), llama_tool_parser.LlamaToolParser()),
)
_REASONING_PARSERS = (ReasoningParser("<mm:think>", "</mm:think>"), ReasoningParser("<think>", "</think>"))
_TOOL_CALL_MARKUP = " ".join(tag for _, parser in _TOOL_PARSERS for tag in parser.tags)

_BUILT_IN = (
    ("deepseek_v32", "DeepseekV32ForCausalLM", deepseek_v32, V32_ENCODER, xml_tool_parsers.DEEPSEEK_V32),
    ("deepseek_v4", "DeepseekV4ForCausalLM", deepseek_v4, V4_ENCODER, xml_tool_parsers.DEEPSEEK_V4),
)


class Renderer(NamedTuple):
    render: RenderFunction
    source: str  # searched for the parsers' markers


def built_in_template(folder: Path, config: Mapping[str, Any]) -> Renderer | None:
    """The template for a checkpoint that has none, chosen by its config.json."""
    for model_type, architecture, render, encoder, parser in _BUILT_IN:
        if config.get("model_type") == model_type or architecture in (config.get("architectures") or ()):
            return Renderer(
                partial(render, wording=encoder.read(folder)), " ".join([*parser.tags, "</think>"])
            )
    return None


def with_tool_template(default: Renderer, tool_use: Renderer) -> Renderer:
    """Joins a checkpoint's two named templates. A conversation with tools or tool calls takes `tool_use`."""

    def render(conversation: Conversation, now: float) -> str:
        has_tools = conversation.tools or any(message.calls for message in conversation.messages)
        return (tool_use if has_tools else default).render(conversation, now)

    return Renderer(render, f"{default.source}\n{tool_use.source}")


def _join_system_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Moves the text of all system messages into one, before the first turn."""
    system = [message for message in messages if message.role in _SYSTEM_ROLES]
    if not system:
        return messages
    others = [message for message in messages if message.role not in _SYSTEM_ROLES]
    start = int(messages[0].role == "root")  # MiniMax M3's role above system
    joined = system[0]._replace(content="\n\n".join(message.content for message in system))
    return [*others[:start], joined, *others[start:]]


class ChatFormat:
    def __init__(self, template: Renderer, tokens: Mapping[str, int], decode: Callable[[int], str]) -> None:
        """`tokens` and `decode` are as `SpecialTokens` takes them."""
        self._render, source = template
        self._source = source
        self._tool_parser = next(
            (p for markers, p in _TOOL_PARSERS if all(m in source for m in markers)), None
        )
        self._reasoning_parser = next((p for p in _REASONING_PARSERS if p.end_tag in source), None)
        tags = [*self._tool_parser.tags] if self._tool_parser else []
        tags += self._reasoning_parser[:2] if self._reasoning_parser else ()
        self._special_tokens = SpecialTokens(tags, tokens, decode)
        self._has_developer_role = "developer" in source
        self._has_thinking_switch = any(name in source for name in THINKING_SWITCHES)
        # Sarvam 30B reasons in spite of this marker, unless the prompt closes the reasoning for it.
        self._needs_empty_reasoning = "<|nothink|>" in source
        # Many templates silently drop tools or tool calls.
        self._renders_tools = _PROBE in self._render_probe(_WITH_TOOLS)
        self._renders_calls = _PROBE in self._render_probe(_WITH_CALL)
        # MiniMax's drop every system message but the first. One that refuses them tells the client.
        prompt = self._render_probe(_WITH_SECOND_SYSTEM)
        self._drops_later_system = bool(prompt) and _PROBE not in prompt

    def turn_tokens(self, added: Mapping[str, int], named: Iterable[str]) -> TurnTokens:
        """Finds the `added` tokens that open or end a turn. `named` are BOS, EOS and the like."""
        # The source does not show a token that the template puts together, as in '<|' + role + '|>'.
        probes = map(self._render_probe, (_WITH_TOOLS, _WITH_CALL, _WITH_HISTORY, _WITH_SYSTEM))
        written = "\n".join([self._source, *probes, *named])
        return TurnTokens(added, written, lambda text: text in _TOOL_CALL_MARKUP or "think" in text)

    def render(self, conversation: Conversation, now: float) -> str:
        """Renders the prompt. Raises RequestError."""
        if conversation.thinking and not self._reasoning_parser:
            raise RequestError("this model does not reason, but reasoning_effort asks it to")
        messages = [self._adapt(message) for message in self._history(conversation)]
        if self._drops_later_system:
            messages = _join_system_messages(messages)
        if conversation.tools:
            messages = self._declare_tools(conversation, messages)
        if conversation.continue_final_message:
            return self._render_open(replace(conversation, messages=messages), now)
        prompt = self._render(replace(conversation, messages=messages), now)
        if (
            conversation.thinking is False
            and conversation.add_generation_prompt
            and (block := self._reasoning_after(prompt))
        ):
            if block.opened:
                return f"{prompt}{block.end_tag}\n\n"
            if not self._has_thinking_switch:  # DeepSeek R1-0528 would open it itself
                return f"{prompt}{block.start_tag}\n{block.end_tag}\n\n"
            if self._needs_empty_reasoning:
                return f"{prompt}{block.start_tag}{block.end_tag}\n"
        return prompt

    def output_format(self, conversation: Conversation, prompt: str, text: TextConstraint) -> OutputFormat:
        return OutputFormat(
            special_tokens=self._special_tokens,
            reasoning_parser=self._reasoning_after(prompt),
            tool_parser=self._tool_parser if conversation.tools else None,
            tools=conversation.allowed or conversation.tools,
            requires_call=conversation.requires_call,
            restricts_calls=0 < len(conversation.allowed) < len(conversation.tools),
            reasoning_budget=conversation.thinking_budget,
            parallel_calls=conversation.parallel_calls,
            text=text,
        )

    def _render_open(self, conversation: Conversation, now: float) -> str:
        """Renders up to the end of the last message's text, without what would close its turn."""
        *earlier, last = conversation.messages
        marked = last._replace(content=last.content + _END_OF_TEXT)
        prompt, found, _ = self._render(replace(conversation, messages=[*earlier, marked]), now).rpartition(
            _END_OF_TEXT
        )
        if not found:
            raise RequestError("the last message cannot be continued, since the chat template drops its text")
        return prompt

    def _reasoning_after(self, prompt: str) -> ReasoningParser | None:
        return self._reasoning_parser and self._reasoning_parser.for_prompt(prompt)

    def _history(self, conversation: Conversation) -> Sequence[ChatMessage]:
        return (
            self._tool_parser.adapt_history(conversation.messages)
            if self._tool_parser
            else conversation.messages
        )

    def _adapt(self, message: ChatMessage) -> ChatMessage:
        if message.role == "developer" and not self._has_developer_role:
            return message._replace(role="system")
        if not message.calls or self._renders_calls:
            return message
        if not (written := self._tool_parser and self._tool_parser.write(message.calls)):
            raise RequestError("this model's chat template cannot show tool calls")
        return message._replace(content=message.content + written, calls=())

    def _declare_tools(self, conversation: Conversation, messages: list[ChatMessage]) -> list[ChatMessage]:
        if self._tool_parser and self._renders_tools:
            return messages
        if not (description := self._tool_parser and self._tool_parser.describe(conversation.tools)):
            raise RequestError("this model's chat template has no format for tool calls that Crossfeed knows")
        if messages[0].role != "system":
            return [ChatMessage("system", description), *messages]
        return [messages[0]._replace(content=f"{messages[0].content}\n\n{description}"), *messages[1:]]

    def _render_probe(self, conversation: Conversation) -> str:
        with suppress(RequestError):
            return self._render(replace(conversation, messages=self._history(conversation)), 0)
        return ""
