"""Splits streamed chat output into reasoning, text and tool calls, with the reasoning parser and a tool parser."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from crossfeed.cluster.tokenizer.chat.conversation import ToolDefinition
from crossfeed.cluster.tokenizer.chat.reasoning_parser import ReasoningParser
from crossfeed.cluster.tokenizer.chat.scanner import ParseSteps, Sink, TagScanner, TrimmingSink
from crossfeed.cluster.tokenizer.chat.special_tokens import NO_SPECIAL_TOKENS, SpecialTokens
from crossfeed.cluster.tokenizer.chat.tool_parsers import ToolParser
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import ValueSchema


class TextConstraint(Enum):
    """How structured output constrains the text."""

    FREE = auto()  # tool calls may follow the text
    JSON = auto()
    EXACT = auto()  # even its white space matters


@dataclass(frozen=True)
class OutputFormat:
    """The parts that a request's output may have. Both the grammar and the parser are built from this."""

    special_tokens: SpecialTokens = NO_SPECIAL_TOKENS
    reasoning_parser: ReasoningParser | None = None
    tool_parser: ToolParser | None = None
    tools: Sequence[ToolDefinition] = ()  # that the model may call
    requires_call: bool = False
    restricts_calls: bool = False  # to fewer tools than the prompt shows
    parallel_calls: bool = True
    reasoning_budget: int | None = None  # in tokens
    text: TextConstraint = TextConstraint.FREE

    @property
    def constrained(self) -> bool:
        """Whether a grammar constrains what follows the reasoning."""
        return (
            self.requires_call
            or self.restricts_calls
            or self.text is not TextConstraint.FREE
            or any(tool.strict for tool in self.tools)
        )


class ToolCallDelta(NamedTuple):
    number: int
    name: str | None  # in a call's first piece only
    arguments: str


class OutputParser:
    """Parses one choice's output incrementally. The caller drains `reasoning` and `pieces` after each push."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        self._scanner = TagScanner(output_format.special_tokens)
        self._text = ""
        self._incomplete_character = ""
        self._has_arguments = False
        self._remainder_sink: Sink | None = self._add_text  # gets the unread text if the output ends now
        self._steps = self._read()
        self.constrained = output_format.constrained
        self.reasoning = ""
        self.pieces: list[ToolCallDelta] = []
        self.call_count = 0
        self.thinking = bool(output_format.reasoning_parser and output_format.reasoning_parser.opened)
        self.complete = False  # nothing may follow

    def push(self, text: str) -> str:
        """Returns the new text that is neither reasoning nor a call."""
        self._scanner.unread += text
        next(self._steps, None)
        text, self._text = self._text, ""
        return text

    def flush(self, incomplete_character: str = "") -> str:
        """Ends the output. The character bypasses the scanner, where it would turn half a tag into text."""
        self._scanner.ended, self._incomplete_character = True, incomplete_character
        return self.push("")

    def begin_call(self, name: str) -> ValueSchema:
        if not self.complete:
            self.pieces.append(ToolCallDelta(self.call_count, name, ""))
            self.call_count += 1
        self._has_arguments = False
        return ValueSchema.of(next((tool.parameters for tool in self._format.tools if tool.name == name), {}))

    def add_arguments(self, text: str) -> None:
        if text and not self.complete:
            self._has_arguments = True
            self.pieces.append(ToolCallDelta(self.call_count - 1, None, self._scanner.plain(text)))

    def end_call(self) -> None:
        if not self._has_arguments:
            self.add_arguments("{}")
        self.complete = not self._format.parallel_calls

    def add_stray_text(self, text: str) -> None:
        self._add_text(text)

    def _add_text(self, text: str) -> None:
        if not self.complete:
            self._text += self._scanner.plain(text)

    def _add_reasoning(self, text: str) -> None:
        self.reasoning += self._scanner.plain(text)

    def _read(self) -> ParseSteps[None]:
        reasoning_parser, tool_parser, tag = self._format.reasoning_parser, self._format.tool_parser, None
        with suppress(EOFError):
            if reasoning_parser:
                # An unconstrained model sometimes starts its tool calls without closing its reasoning.
                start_tags = tool_parser.start_tags if tool_parser and not self.constrained else ()
                tag = yield from reasoning_parser.read(self._scanner, self._begin_reasoning, *start_tags)
                self.thinking = False
            yield from self._read_rest(tag)
        if self._remainder_sink:
            self._remainder_sink(self._scanner.unread + self._incomplete_character)

    def _begin_reasoning(self) -> Sink:
        self.thinking = True
        self._remainder_sink = TrimmingSink(self._add_reasoning)
        return self._remainder_sink

    def _read_rest(self, tag: str | None) -> ParseSteps[None]:
        scanner, tool_parser = self._scanner, self._format.tool_parser
        start_tags = tool_parser.start_tags if tool_parser else ()
        if tool_parser and not self.constrained:  # a grammar allows them only as text
            start_tags += tool_parser.recovery_tags
        is_free = self._format.text is TextConstraint.FREE
        if tool_parser and is_free and not tag and (yield from tool_parser.begins_untagged(scanner)):
            tag = start_tags[0]
        while True:
            if tool_parser and tag and tag in start_tags:
                self._remainder_sink = None  # half a tag must not end up in the arguments
                yield from tool_parser.read(scanner, self, tag)
            if tag and self._format.text is not TextConstraint.EXACT:
                self._remainder_sink = TrimmingSink(self._add_text)
                yield from scanner.peek()
            self._remainder_sink = self._add_text
            if tool_parser and is_free:
                tag = yield from self._read_text_before(start_tags)
            elif not (tag := (yield from scanner.accept(*start_tags))):
                yield from scanner.until((), self._add_text)

    def _read_text_before(self, start_tags: tuple[str, ...]) -> ParseSteps[str]:
        """Reads text up to a tool call. White space is dropped before a call, and kept at the output's end."""
        sink = TrimmingSink(self._add_text, at_start=False)
        self._remainder_sink = lambda unread: self._add_text(sink.held + unread)
        return (yield from self._scanner.until(start_tags, sink))
