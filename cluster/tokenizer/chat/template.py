"""Renders a conversation with the checkpoint's Jinja template, which is untrusted code."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from crossfeed.cluster.tokenizer.chat.conversation import ChatMessage, Conversation
from crossfeed.core.errors import RequestError


class ChatTemplate:
    """A Jinja chat template, with the variables and whitespace rules that Hugging Face's templates expect."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Raises jinja2.TemplateSyntaxError."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        self._template = sandbox.from_string(source, globals={**special_tokens, "raise_exception": _refuse})

    def render(self, conversation: Conversation, now: float) -> str:
        """`now` is in seconds since 1970."""
        tools = [{"type": "function", "function": tool.declaration()} for tool in conversation.tools]
        variables = {
            "documents": None,
            **conversation.variables,
            "messages": [_fields(message) for message in conversation.messages],
            "tools": tools or None,
            "add_generation_prompt": conversation.add_generation_prompt,
            "strftime_now": lambda pattern: datetime.fromtimestamp(now).strftime(pattern),
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"the chat template refused the conversation: {error}") from None


def _fields(message: ChatMessage) -> dict[str, Any]:
    """The message as a template sees it. Empty fields are left out, since templates test `is defined`."""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": _ToolCallArguments(call.arguments)},
        }
        for call in message.calls
    ]
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}


class _ToolCallArguments(dict[str, Any]):
    """Some templates take a call's arguments for a mapping, and others for its JSON text."""

    def __str__(self) -> str:
        return _to_json(self)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys, which would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
