"""Sorts a chat answer's text into reasoning, text and tool calls, as it arrives."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from crossfeed.cluster.tokenizer.chat.conversation import ToolDefinition
from crossfeed.cluster.tokenizer.chat.scanner import Scanner, Sink, Steps, Trimmed
from crossfeed.cluster.tokenizer.chat.special_tokens import NO_ATOMS, SpecialTokens
from crossfeed.cluster.tokenizer.chat.tool_parsers.base import ToolParser
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import Schema


class Reasoning(NamedTuple):
    opener: str
    closer: str
    opened: bool = False  # by the prompt; otherwise the model may open it


class Text(Enum):
    """What a constraint makes of the text."""

    FREE = auto()  # calls may follow it
    JSON = auto()
    EXACT = auto()  # even its white space matters


@dataclass(frozen=True)
class OutputFormat:
    """What an answer may hold. Its grammar and its parser are both made from this."""

    atoms: SpecialTokens = NO_ATOMS
    reasoning: Reasoning | None = None
    calls: ToolParser | None = None
    tools: Sequence[ToolDefinition] = ()  # that it may call
    must_call: bool = False
    several_calls: bool = True
    text: Text = Text.FREE

    @property
    def bound(self) -> bool:
        """Whether there is a grammar."""
        return self.must_call or self.text is not Text.FREE or any(tool.strict for tool in self.tools)


class ToolCallPiece(NamedTuple):
    number: int
    name: str | None  # in a call's first piece only
    arguments: str


class OutputParser:
    """Whoever feeds it takes `reasoning` and `pieces` away as they fill."""

    def __init__(self, form: OutputFormat) -> None:
        self._form = form
        self._scanner = Scanner(form.atoms)
        self._text = ""
        self._broken_character = ""
        self._has_arguments = False
        self._last_words: Sink | None = self._add_text  # where unread text belongs if the answer ends now
        self._steps = self._read()
        self.bound = form.bound
        self.reasoning = ""
        self.pieces: list[ToolCallPiece] = []
        self.call_count = 0
        self.thinking = bool(form.reasoning and form.reasoning.opened)
        self.complete = False  # nothing may follow

    def push(self, text: str) -> str:
        """Returns the new text that is neither reasoning nor a call."""
        self._scanner.unread += text
        next(self._steps, None)
        text, self._text = self._text, ""
        return text

    def flush(self, broken_character: str = "") -> str:
        """The character is kept from the scanner, for which it would turn half a tag into text."""
        self._scanner.ended, self._broken_character = True, broken_character
        return self.push("")

    def begin_call(self, name: str) -> Schema:
        if not self.complete:
            self.pieces.append(ToolCallPiece(self.call_count, name, ""))
            self.call_count += 1
        self._has_arguments = False
        return Schema.of(next((tool.parameters for tool in self._form.tools if tool.name == name), {}))

    def add_arguments(self, text: str) -> None:
        if text and not self.complete:
            self._has_arguments = True
            self.pieces.append(ToolCallPiece(self.call_count - 1, None, self._scanner.plain(text)))

    def end_call(self) -> None:
        if not self._has_arguments:
            self.add_arguments("{}")
        self.complete = not self._form.several_calls

    def add_stray(self, text: str) -> None:
        self._add_text(text)

    def _add_text(self, text: str) -> None:
        if not self.complete:
            self._text += self._scanner.plain(text)

    def _add_reasoning(self, text: str) -> None:
        self.reasoning += self._scanner.plain(text)

    def _read(self) -> Steps[None]:
        with suppress(EOFError):
            last_tag = (
                (yield from self._read_reasoning(self._form.reasoning)) if self._form.reasoning else None
            )
            yield from self._read_rest(last_tag)
        if self._last_words:
            self._last_words(self._scanner.unread + self._broken_character)

    def _read_reasoning(self, tags: Reasoning) -> Steps[str | None]:
        """Returns the tag that ended it, if there was any."""
        if (
            not tags.opened
            and (tag := (yield from self._scanner.accept(tags.opener, tags.closer))) != tags.opener
        ):
            return tag
        self.thinking = True
        sink = self._last_words = Trimmed(self._add_reasoning)
        # A free model sometimes goes on to its calls without closing its reasoning.
        openers = self._form.calls.openers if self._form.calls and not self.bound else ()
        tag = yield from self._scanner.until((tags.closer, *openers), sink)
        self.thinking = False
        return tag

    def _read_rest(self, tag: str | None) -> Steps[None]:
        scanner, calls = self._scanner, self._form.calls
        openers = calls.openers if calls else ()
        while True:
            if calls and tag in openers:
                self._last_words = None  # half a tag must not end up in the arguments
                yield from calls.read(scanner, self)
            if tag and self._form.text is not Text.EXACT:
                self._last_words = Trimmed(self._add_text)
                yield from scanner.peek()
            self._last_words = self._add_text
            if calls and self._form.text is Text.FREE:
                tag = yield from self._read_text_before(openers)
            elif not (tag := (yield from scanner.accept(*openers))):
                yield from scanner.until((), self._add_text)

    def _read_text_before(self, openers: tuple[str, ...]) -> Steps[str]:
        """White space before a call is dropped. At the answer's end it is kept."""
        sink = Trimmed(self._add_text, at_start=False)
        self._last_words = lambda unread: self._add_text(sink.held + unread)
        return (yield from self._scanner.until(openers, sink))
