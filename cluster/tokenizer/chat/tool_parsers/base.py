"""What every way of writing tool calls has in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from crossfeed.cluster.tokenizer.chat.conversation import AssistantToolCall, ToolDefinition
from crossfeed.cluster.tokenizer.chat.lark import Lark
from crossfeed.cluster.tokenizer.chat.scanner import Scanner, Steps
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import Schema


class CallSink(Protocol):
    """Takes what a format reads."""

    @property
    def bound(self) -> bool:
        """Whether the calls were written under the format's own grammar."""

    def begin_call(self, name: str) -> Schema:
        """Returns the schema of the tool's arguments."""

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...

    def add_stray(self, text: str) -> None:
        """Text in a block that is not part of a call."""


class ToolParser(ABC):
    openers: tuple[str, ...]  # what starts a block of calls; a grammar requires the first
    tags: tuple[str, ...]  # all its markup

    @abstractmethod
    def read(self, scanner: Scanner, out: CallSink) -> Steps[None]:
        """Reads from just after an opener to the end of its block."""

    @abstractmethod
    def rule(self, lark: Lark, tools: Sequence[ToolDefinition], several: bool) -> str:
        """The grammar of all that may follow an opener."""

    def describe(self, tools: Sequence[ToolDefinition]) -> str | None:
        """An addition to the system message, for a template that does not show tools."""
        return None

    def write(self, calls: Sequence[AssistantToolCall]) -> str | None:
        """An addition to an assistant's message, for a template that does not show calls."""
        return None


def repeated(one: str, several: bool, separator: str = "") -> str:
    return f"{one} ({separator} {one})*" if several else one
