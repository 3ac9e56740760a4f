"""Built-in chat templates for DeepSeek V3.2 and V4, whose checkpoints ship Python (never run here), not Jinja."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from crossfeed.cluster.tokenizer.chat.conversation import (
    THINKING_SWITCHES,
    AssistantToolCall,
    ChatMessage,
    Conversation,
    ToolDefinition,
)
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import dump
from crossfeed.cluster.tokenizer.chat.tool_parsers.xml_tool_parsers import (
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    XmlToolParser,
)
from crossfeed.core.errors import RequestError

_ROLES = ("system", "user", "assistant", "tool")

# DeepSeek spells its tokens with full-width bars.
_BEGIN = "<\uff5cbegin▁of▁sentence\uff5c>"
_END = "<\uff5cend▁of▁sentence\uff5c>"
_USER = "<\uff5cUser\uff5c>"
_ASSISTANT = "<\uff5cAssistant\uff5c>"


def deepseek_v32(conversation: Conversation, now: float) -> str:
    """Each user message or run of tool results opens a turn. Reasoning before the last user message is dropped."""
    thinking, schemas = _is_thinking(conversation), _schemas(conversation.tools)
    messages = _prepare_messages(conversation, DEEPSEEK_V32, f"<functions>\n{schemas}\n</functions>\n")
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    first_turn = next((index for index, message in enumerate(messages) if message.role != "system"), 0)
    prompt = _BEGIN
    roles = ["", *(message.role for message in messages), ""]
    for index, message in enumerate(messages):
        thinks, before, after = thinking and index >= last_user, roles[index], roles[index + 2]
        if message.role == "system":
            # It joins the turn before it, so the assistant's turn opens only afterwards.
            prompt += {"user": "\n\n", "tool": _USER}.get(before, "") + message.content
            if not after or (after == "assistant" and index > first_turn):
                prompt += _ASSISTANT + _think_tag(thinks)
        elif message.role == "user":
            prompt += _USER + message.content + ("" if after == "system" else _ASSISTANT + _think_tag(thinks))
        elif message.role == "assistant":
            prompt += _assistant_turn(message, DEEPSEEK_V32, thinks)
            prompt += "" if after else _ASSISTANT + _think_tag(thinks)
        else:
            if before != "tool":
                prompt += "\n\n<function_results>"
            prompt += f"\n<result>{message.content}</result>"
            if after != "tool":
                prompt += "\n</function_results>\n\n" + ("" if after == "system" else _think_tag(thinks))
    return prompt if conversation.add_generation_prompt else _without_generation_prompt(prompt)


def deepseek_v4(conversation: Conversation, now: float) -> str:
    """A run of user messages and tool results is one turn. Earlier reasoning is kept only if there are tools."""
    thinking, schemas = _is_thinking(conversation), _schemas(conversation.tools)
    messages = _prepare_messages(conversation, DEEPSEEK_V4, f"### Available Tool Schemas\n\n{schemas}\n")
    keeps_reasoning = thinking and bool(conversation.tools)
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
            prompt += _ASSISTANT + _think_tag(keeps_reasoning) if index else ""
            prompt += "".join(_assistant_turn(message, DEEPSEEK_V4, keeps_reasoning) for message in run)
    return prompt + _ASSISTANT + _think_tag(thinking) if conversation.add_generation_prompt else prompt


def _without_generation_prompt(prompt: str) -> str:
    return prompt.removesuffix(_think_tag(prompt.endswith("<think>"))).removesuffix(_ASSISTANT)


def _think_tag(thinks: bool) -> str:
    """A turn without reasoning opens with its reasoning already closed."""
    return "<think>" if thinks else "</think>"


def _assistant_turn(message: ChatMessage, parser: XmlToolParser, thinks: bool) -> str:
    reasoning = message.reasoning + "</think>" if thinks else ""
    return (
        reasoning + message.content + ("\n\n" + parser.write(message.calls) if message.calls else "") + _END
    )


def _is_thinking(conversation: Conversation) -> bool:
    variables = conversation.variables
    if unknown := variables.keys() - {*THINKING_SWITCHES, "reasoning_effort"}:
        raise RequestError(f"this model's format has no argument {min(unknown)[:80]!r}; it has thinking")
    return any(variables.get(name) in (True, "thinking", "enabled") for name in THINKING_SWITCHES)


def _schemas(tools: Sequence[ToolDefinition]) -> str:
    return "\n".join(dump(tool.declaration()) for tool in tools)


def _prepare_messages(conversation: Conversation, parser: XmlToolParser, listing: str) -> list[ChatMessage]:
    """Validates the messages, and declares the tools in the system message."""
    for message in conversation.messages:
        if message.role not in _ROLES:
            raise RequestError(
                f"role {message.role[:80]!r} is not supported for this model; use {', '.join(_ROLES)}"
            )
    messages = list(conversation.messages)
    for before, message in pairwise([ChatMessage("", ""), *messages]):
        if message.role == "tool" and before.role != "tool" and not before.calls:
            raise RequestError("a tool's message must follow an assistant's message that has tool calls")
    if conversation.tools:
        system = messages.pop(0).content if messages[0].role == "system" else ""
        messages.insert(0, ChatMessage("system", f"{system}\n\n{_instructions(parser)}{listing}"))
    return messages


def _instructions(parser: XmlToolParser) -> str:
    example = parser.write(
        [AssistantToolCall("", "$TOOL_NAME", {"$TEXT_PARAMETER": "some text", "$OTHER_PARAMETER": [1, 2]})]
    )
    return (
        f"## Tools\n\nYou may call tools while you answer. A block like this one makes the calls:\n\n{example}\n\n"
        'A block may hold several calls. Write a string as it is, with string="true". Write any other value as JSON, '
        'with string="false". If you reason first, close the reasoning with </think> before you call a tool. '
        "Use only the names and parameters below.\n\n"
    )
