"""Tool parsers: each model family's tool-call format, as a streaming parser and as a grammar."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from crossfeed.cluster.tokenizer.chat.conversation import AssistantToolCall, ChatMessage, ToolDefinition
from crossfeed.cluster.tokenizer.chat.lark import ANY_TEXT, LarkBuilder
from crossfeed.cluster.tokenizer.chat.scanner import ParseSteps, TagScanner
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import ValueSchema


class ToolCallSink(Protocol):
    """Receives the tool calls that a parser reads."""

    @property
    def constrained(self) -> bool:
        """Whether the calls were generated under the parser's own grammar."""

    def begin_call(self, name: str) -> ValueSchema:
        """Returns the schema of the tool's arguments."""

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...

    def add_stray_text(self, text: str) -> None:
        """Text in a block that is not part of a call."""


class ToolParser(ABC):
    start_tags: tuple[str, ...]  # what starts a block of calls; a grammar requires the first
    recovery_tags: tuple[str, ...] = ()  # what starts a block whose start tag is missing or misspelt
    tags: tuple[str, ...]  # all of the format's markup

    @abstractmethod
    def read(self, scanner: TagScanner, out: ToolCallSink, tag: str) -> ParseSteps[None]:
        """Reads from just after `tag`, a start tag or a recovery tag, to the end of its block."""

    @abstractmethod
    def rule(self, lark: LarkBuilder, tools: Sequence[ToolDefinition], parallel: bool) -> str:
        """The grammar of everything that may follow a start tag."""

    def begins_untagged(self, scanner: TagScanner) -> ParseSteps[bool]:
        """Whether the output begins with a call that needs no start tag. Consumes nothing."""
        yield from ()
        return False

    def text_or_calls_rule(self, lark: LarkBuilder, calls: str) -> str:
        """The grammar of free text, which calls may follow. `calls` is from `rule`."""
        return lark.either([ANY_TEXT, *(f"{lark.text_until(tag)} {calls}" for tag in self.start_tags)])

    def adapt_history(self, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
        """Rewrites earlier calls and their results as the format's templates need them."""
        return list(messages)

    def describe(self, tools: Sequence[ToolDefinition]) -> str | None:
        """An addition to the system message, for a template that does not show tools."""
        return None

    def write(self, calls: Sequence[AssistantToolCall]) -> str | None:
        """An addition to an assistant's message, for a template that does not show calls."""
        return None


def repeated(call: str, parallel: bool, separator: str = "") -> str:
    return f"{call} ({separator} {call})*" if parallel else call
