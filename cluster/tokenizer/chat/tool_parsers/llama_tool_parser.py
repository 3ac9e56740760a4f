"""The tool parser for Llama 3.1 to 3.3."""

import re
from collections.abc import Sequence

from crossfeed.cluster.tokenizer.chat.conversation import ChatMessage, ToolDefinition
from crossfeed.cluster.tokenizer.chat.lark import LarkBuilder
from crossfeed.cluster.tokenizer.chat.scanner import ParseSteps, TagScanner
from crossfeed.cluster.tokenizer.chat.tool_parsers import ToolCallSink, ToolParser, repeated
from crossfeed.cluster.tokenizer.chat.tool_parsers.json_tool_parsers import (
    named_object_rule,
    read_named_object,
)

_TAG = "<|python_tag|>"
UNTAGGED_CALL = re.compile(
    r'\s{0,8}\{\s{0,8}("type": ?"function",\s{0,8})?"name": ?"[\w.-]{1,64}",\s{0,8}"parameters"'
)
_LOOKAHEAD = 160  # characters, more than that can match


class LlamaToolParser(ToolParser):
    """`{"name": ..., "parameters": {...}}`, at the start of the output or after `<|python_tag|>`. `;` joins calls."""

    start_tags = tags = (_TAG,)

    def begins_untagged(self, scanner: TagScanner) -> ParseSteps[bool]:
        while not UNTAGGED_CALL.match(scanner.unread):
            if (
                scanner.ended
                or len(scanner.unread) > _LOOKAHEAD
                or scanner.unread.lstrip()[:1] not in ("", "{")
            ):
                return False
            yield
        return True

    def read(self, scanner: TagScanner, out: ToolCallSink, tag: str) -> ParseSteps[None]:
        while (yield from scanner.accept("{")):
            yield from read_named_object(scanner, out)
            yield from scanner.accept(";")

    def rule(self, lark: LarkBuilder, tools: Sequence[ToolDefinition], parallel: bool) -> str:
        return repeated(named_object_rule(lark, tools, "parameters"), parallel, '"; "')

    def text_or_calls_rule(self, lark: LarkBuilder, calls: str) -> str:
        """Text may not begin with a brace, or an untagged call would escape its schema."""
        text = lark.terminal(r"/(?s:\s*[^{\s].*)/")
        return lark.either([calls, f"{text}? ({lark.literal(_TAG)} {calls})?"])

    def adapt_history(self, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
        """The template takes one call in a message, so each further call moves to just before its result."""
        adapted: list[ChatMessage] = []
        waiting: list[ChatMessage] = []
        for message in messages:
            if message.role == "tool":
                adapted += [*waiting[:1], message]
                del waiting[:1]
                continue
            adapted += waiting if message.calls else [*waiting, message]
            waiting = [message._replace(calls=[call]) for call in message.calls[:1]]
            waiting += [ChatMessage(message.role, "", calls=[call]) for call in message.calls[1:]]
        return adapted + waiting
