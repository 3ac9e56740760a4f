"""The tool parser for Kimi K2 to K2.7."""

import re
from collections.abc import Sequence
from itertools import count

from crossfeed.cluster.tokenizer.chat.conversation import ChatMessage, ToolDefinition
from crossfeed.cluster.tokenizer.chat.lark import LarkBuilder
from crossfeed.cluster.tokenizer.chat.scanner import ParseSteps, TagScanner, TrimmingSink
from crossfeed.cluster.tokenizer.chat.tool_parsers import ToolCallSink, ToolParser, repeated
from crossfeed.cluster.tokenizer.chat.tool_parsers.json_tool_parsers import (
    arguments_rule,
)

_SECTION_BEGIN, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL_BEGIN, _ARGUMENTS, _CALL_END = (
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
)
_AROUND_NAME = re.compile(r"^functions\.|:\d+$")


class KimiK2ToolParser(ToolParser):
    """Each call is an id, `functions.NAME:INDEX`, and JSON arguments, between tokens."""

    start_tags = (_SECTION_BEGIN,)
    recovery_tags = (_CALL_BEGIN,)
    tags = (_SECTION_BEGIN, _SECTION_END, _CALL_BEGIN, _ARGUMENTS, _CALL_END)

    def read(self, scanner: TagScanner, out: ToolCallSink, tag: str) -> ParseSteps[None]:
        while tag != _SECTION_END:
            if tag == _CALL_BEGIN:
                yield from self._read_call(scanner, out)
            tag = yield from scanner.until((_CALL_BEGIN, _SECTION_END), TrimmingSink(out.add_stray_text))

    def _read_call(self, scanner: TagScanner, out: ToolCallSink) -> ParseSteps[None]:
        call_id, tag = yield from scanner.collect(_ARGUMENTS, _CALL_END)
        out.begin_call(_AROUND_NAME.sub("", call_id.strip()))
        if tag == _ARGUMENTS:
            if (yield from scanner.peek()) == "{":
                yield from scanner.json_value(out.add_arguments)
            yield from scanner.until((_CALL_END,), TrimmingSink(out.add_stray_text))
        out.end_call()

    def rule(self, lark: LarkBuilder, tools: Sequence[ToolDefinition], parallel: bool) -> str:
        after_name = f"/[0-9]{{1,4}}/ {lark.literal(_ARGUMENTS)}"
        bodies = lark.either(
            f"{lark.literal(f'functions.{tool.name}:')} {after_name} {arguments_rule(lark, tool)}"
            for tool in tools
        )
        call = f"{lark.literal(_CALL_BEGIN)} {bodies} {lark.literal(_CALL_END)}"
        return f"{repeated(call, parallel)} {lark.literal(_SECTION_END)}"

    def adapt_history(self, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
        """The template shows a call's id instead of its name, so ids get the form that the model writes."""
        adapted, indices = [], count()
        renamed: dict[str, str] = {}
        for message in messages:
            calls = [call._replace(id=f"functions.{call.name}:{next(indices)}") for call in message.calls]
            renamed |= {given.id: call.id for given, call in zip(message.calls, calls, strict=True)}
            adapted.append(
                message._replace(calls=calls, call_id=renamed.get(message.call_id, message.call_id))
            )
        return adapted
