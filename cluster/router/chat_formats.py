"""The prompt formats of the families that publish theirs as Python, which is never run, instead of Jinja."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from crossfeed.core.errors import RequestError

Messages = Sequence[Mapping[str, str]]
ChatFormat = Callable[[Messages], str]

_ROLES = ("system", "user", "assistant")

# DeepSeek spells its tokens with full-width bars.
_BEGIN = "<\uff5cbegin▁of▁sentence\uff5c>"
_END = "<\uff5cend▁of▁sentence\uff5c>"
_USER = "<\uff5cUser\uff5c>"
_ASSISTANT = "<\uff5cAssistant\uff5c>"
# An answer opens with its reasoning already closed. `<think>` in this place would ask for some.
_DIRECT_ANSWER = _ASSISTANT + "</think>"


def deepseek_v32(messages: Messages) -> str:
    """Every user's message opens an answer, whatever follows it."""
    frames = {"system": "{}", "user": _USER + "{}" + _DIRECT_ANSWER, "assistant": "{}" + _END}
    return _BEGIN + "".join(frames[role].format(text) for role, text in _turns(messages))


def deepseek_v4(messages: Messages) -> str:
    """A run of user's messages is one turn, and an answer opens only where the assistant speaks next."""
    prompt = _BEGIN
    for index, (role, run) in enumerate(groupby(_turns(messages), key=lambda turn: turn[0])):
        texts = [text for _, text in run]
        if role == "system":
            prompt += "".join(texts)
        elif role == "user":
            prompt += _USER + "\n\n".join(texts)
        else:
            prompt += (_DIRECT_ANSWER if index else "") + "".join(text + _END for text in texts)
    return prompt + _DIRECT_ANSWER


_FAMILIES = (
    ("deepseek_v32", "DeepseekV32ForCausalLM", deepseek_v32),
    ("deepseek_v4", "DeepseekV4ForCausalLM", deepseek_v4),
)


def family_format(config: Mapping[str, Any]) -> ChatFormat | None:
    """`config` is the checkpoint's config.json."""
    for model_type, architecture, chat_format in _FAMILIES:
        if config.get("model_type") == model_type or architecture in (config.get("architectures") or ()):
            return chat_format
    return None


def _turns(messages: Messages) -> list[tuple[str, str]]:
    turns = [(message["role"], message["content"]) for message in messages]
    for role, _ in turns:
        if role not in _ROLES:
            raise RequestError(f"role {role!r} is not supported for this model; use {', '.join(_ROLES)}")
    if turns[-1][0] != "user":
        raise RequestError("for this model, a conversation must end with a user's message")
    return turns
