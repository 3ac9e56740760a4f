"""The prompts of DeepSeek V3.2 and V4, which are published as Python, never run here, instead of as Jinja."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from crossfeed.cluster.tokenizer.chat.conversation import (
    SWITCHES,
    AssistantToolCall,
    ChatMessage,
    Conversation,
    ToolDefinition,
)
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import dump
from crossfeed.cluster.tokenizer.chat.tool_parsers.tagged_arguments import (
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    TaggedCalls,
)
from crossfeed.core.errors import RequestError

_ROLES = ("system", "user", "assistant", "tool")

# DeepSeek spells its tokens with full-width bars.
_BEGIN = "<\uff5cbegin▁of▁sentence\uff5c>"
_END = "<\uff5cend▁of▁sentence\uff5c>"
_USER = "<\uff5cUser\uff5c>"
_ASSISTANT = "<\uff5cAssistant\uff5c>"


def deepseek_v32(conversation: Conversation, now: float) -> str:
    """Every user's message, and every run of results, opens an answer. Reasoning is kept since the last user's."""
    thinking, schemas = _thinks(conversation), _schemas(conversation.tools)
    messages = _checked(conversation, DEEPSEEK_V32, f"<functions>\n{schemas}\n</functions>\n")
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    prompt = _BEGIN
    for index, message in enumerate(messages):
        thinks = thinking and index >= last_user
        if message.role == "system":
            prompt += message.content
        elif message.role == "user":
            prompt += _USER + message.content + _ASSISTANT + _opening(thinks)
        elif message.role == "assistant":
            prompt += _answer(message, DEEPSEEK_V32, thinks)
        else:
            if not index or messages[index - 1].role != "tool":
                prompt += "\n\n<function_results>"
            prompt += f"\n<result>{message.content}</result>"
            if index + 1 == len(messages) or messages[index + 1].role != "tool":
                prompt += "\n</function_results>\n\n" + _opening(thinks)
    return prompt


def deepseek_v4(conversation: Conversation, now: float) -> str:
    """A run of user's messages and results is one turn. Earlier reasoning is kept only if there are tools."""
    thinking, schemas = _thinks(conversation), _schemas(conversation.tools)
    messages = _checked(conversation, DEEPSEEK_V4, f"### Available Tool Schemas\n\n{schemas}\n")
    keeps = thinking and bool(conversation.tools)
    prompt = _BEGIN
    turns = groupby(messages, key=lambda message: "user" if message.role == "tool" else message.role)
    for index, (role, run) in enumerate(turns):
        if role == "system":
            prompt += "".join(message.content for message in run)
        elif role == "user":
            prompt += _USER + "\n\n".join(
                f"<tool_result>{message.content}</tool_result>" if message.role == "tool" else message.content
                for message in run
            )
        else:
            prompt += _ASSISTANT + _opening(keeps) if index else ""
            prompt += "".join(_answer(message, DEEPSEEK_V4, keeps) for message in run)
    return prompt + _ASSISTANT + _opening(thinking)


def _opening(thinks: bool) -> str:
    """An answer without reasoning opens with its reasoning already closed."""
    return "<think>" if thinks else "</think>"


def _answer(message: ChatMessage, calls: TaggedCalls, thinks: bool) -> str:
    reasoning = message.reasoning + "</think>" if thinks else ""
    return reasoning + message.content + ("\n\n" + calls.write(message.calls) if message.calls else "") + _END


def _thinks(conversation: Conversation) -> bool:
    variables = conversation.variables
    if unknown := variables.keys() - {*SWITCHES, "reasoning_effort"}:
        raise RequestError(f"this model's format has no argument {min(unknown)[:80]!r}; it has thinking")
    return any(variables.get(name) in (True, "thinking", "enabled") for name in SWITCHES)


def _schemas(tools: Sequence[ToolDefinition]) -> str:
    return "\n".join(dump(tool.declaration()) for tool in tools)


def _checked(conversation: Conversation, calls: TaggedCalls, listing: str) -> list[ChatMessage]:
    """The messages, with the tools declared."""
    for message in conversation.messages:
        if message.role not in _ROLES:
            raise RequestError(
                f"role {message.role[:80]!r} is not supported for this model; use {', '.join(_ROLES)}"
            )
    if conversation.messages[-1].role not in ("user", "tool"):
        raise RequestError("for this model, a conversation must end with a user's message or a tool's")
    messages = list(conversation.messages)
    for before, message in pairwise([ChatMessage("", ""), *messages]):
        if message.role == "tool" and before.role != "tool" and not before.calls:
            raise RequestError("a tool's message must follow an assistant's message that has tool calls")
    if conversation.tools:
        system = messages.pop(0).content if messages[0].role == "system" else ""
        messages.insert(0, ChatMessage("system", f"{system}\n\n{_instructions(calls)}{listing}"))
    return messages


def _instructions(calls: TaggedCalls) -> str:
    example = calls.write(
        [AssistantToolCall("", "$TOOL_NAME", {"$TEXT_PARAMETER": "some text", "$OTHER_PARAMETER": [1, 2]})]
    )
    return (
        f"## Tools\n\nYou may call tools while you answer. A block like this one makes the calls:\n\n{example}\n\n"
        'A block may hold several calls. Write a string as it is, with string="true". Write any other value as JSON, '
        'with string="false". If you reason first, close the reasoning with </think> before you call a tool. '
        "Use only the names and parameters below.\n\n"
    )
