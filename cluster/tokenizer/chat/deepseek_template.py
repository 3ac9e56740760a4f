"""Built-in chat templates for DeepSeek V3.2 and V4, whose checkpoints ship Python (never run here), not Jinja."""

from itertools import groupby, pairwise

from crossfeed.cluster.tokenizer.chat.conversation import (
    THINKING_SWITCHES,
    AssistantToolCall,
    ChatMessage,
    Conversation,
)
from crossfeed.cluster.tokenizer.chat.deepseek_encoder import Wording
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import dump
from crossfeed.cluster.tokenizer.chat.tool_parsers.xml_tool_parsers import (
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    XmlToolParser,
)
from crossfeed.core.errors import RequestError

_ROLES = ("system", "user", "assistant", "tool")
_NO_WORDING = Wording()
_V4_EFFORTS = {"minimal": "low", "medium": "low", "xhigh": "high"}  # V4 has low, high and max

# DeepSeek spells its tokens with full-width bars.
_BEGIN = "<\uff5cbegin▁of▁sentence\uff5c>"
_END = "<\uff5cend▁of▁sentence\uff5c>"
_USER = "<\uff5cUser\uff5c>"
_ASSISTANT = "<\uff5cAssistant\uff5c>"


def deepseek_v32(conversation: Conversation, now: float, wording: Wording = _NO_WORDING) -> str:
    """Each user message or run of tool results opens a turn. Reasoning before the last user message is dropped."""
    thinking = _is_thinking(conversation)
    tools = wording.tools or (_instructions(DEEPSEEK_V32) + "<functions>\n", "\n</functions>\n")
    messages = _prepare_messages(conversation, tools, wording.response_format)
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


def deepseek_v4(conversation: Conversation, now: float, wording: Wording = _NO_WORDING) -> str:
    """A run of user messages and tool results is one turn. By default, only tools keep earlier reasoning."""
    thinking = _is_thinking(conversation)
    tools = wording.tools or (_instructions(DEEPSEEK_V4) + "### Available Tool Schemas\n\n", "\n")
    messages = _prepare_messages(conversation, tools, wording.response_format)
    keeps_reasoning = thinking and (
        bool(conversation.tools) or not conversation.variables.get("drop_thinking", True)
    )
    prompt = _BEGIN + (_effort_text(conversation, wording) if thinking else "")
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
    if unknown := variables.keys() - {*THINKING_SWITCHES, "reasoning_effort", "drop_thinking"}:
        raise RequestError(f"this model's format has no argument {min(unknown)[:80]!r}; it has thinking")
    return any(variables.get(name) in (True, "thinking", "enabled") for name in THINKING_SWITCHES)


def _effort_text(conversation: Conversation, wording: Wording) -> str:
    asked = str(conversation.variables.get("reasoning_effort") or "low")
    effort = _V4_EFFORTS.get(asked, asked)
    if effort not in _V4_EFFORTS.values() and effort != "max":
        raise RequestError(f"this model's reasoning_effort is low, high or max, not {asked[:80]!r}")
    return wording.efforts.get(effort, "")


def _prepare_messages(
    conversation: Conversation, around_tools: tuple[str, str], around_schema: tuple[str, str] | None
) -> list[ChatMessage]:
    """Validates the messages, and declares the tools and the answer's schema in the system message."""
    for message in conversation.messages:
        if message.role not in _ROLES:
            raise RequestError(
                f"role {message.role[:80]!r} is not supported for this model; use {', '.join(_ROLES)}"
            )
    messages = list(conversation.messages)
    for before, message in pairwise([ChatMessage("", ""), *messages]):
        if message.role == "tool" and before.role != "tool" and not before.calls:
            raise RequestError("a tool's message must follow an assistant's message that has tool calls")
    sections = []
    if conversation.tools:
        sections.append("\n".join(dump(tool.declaration()) for tool in conversation.tools).join(around_tools))
    if conversation.response_schema and around_schema:
        sections.append(dump(conversation.response_schema).join(around_schema))
    if sections:
        system = messages.pop(0).content if messages[0].role == "system" else ""
        messages.insert(0, ChatMessage("system", "\n\n".join([system, *sections])))
    return messages


def _instructions(parser: XmlToolParser) -> str:
    """For a checkpoint without DeepSeek's encoder."""
    example = parser.write(
        [AssistantToolCall("", "$TOOL_NAME", {"$TEXT_PARAMETER": "some text", "$OTHER_PARAMETER": [1, 2]})]
    )
    return (
        f"## Tools\n\nYou may call tools while you answer. A block like this one makes the calls:\n\n{example}\n\n"
        'A block may hold several calls. Write a string as it is, with string="true". Write any other value as JSON, '
        'with string="false". If you reason first, close the reasoning with </think> before you call a tool. '
        "Use only the names and parameters below.\n\n"
    )
