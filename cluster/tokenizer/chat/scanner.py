"""Primitives for streaming parsers, which are written as if they had the whole text.

A parser is a generator that yields whenever it needs more text. Its result never depends on where the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from crossfeed.cluster.tokenizer.chat.special_tokens import SpecialTokens

_Result = TypeVar("_Result")
ParseSteps = Generator[None, None, _Result]
Sink = Callable[[str], object]


class TagScanner:
    """Buffers unread text. A method raises EOFError if it needs more text after the stream has ended."""

    def __init__(self, special_tokens: SpecialTokens) -> None:
        self._special_tokens = special_tokens
        self.unread = ""
        self.ended = False

    def until(self, tags: tuple[str, ...], sink: Sink) -> ParseSteps[str]:
        """Passes text on, up to the first of the tags. Consumes that tag, and returns it."""
        search, by_spelling = _finder(self._special_tokens, tags)
        while True:
            found = search(self.unread)
            end = found.start() if found else len(self.unread)
            if end:
                sink(self.unread[:end])
            if found and found[0] in by_spelling:
                self.unread = self.unread[found.end() :]
                return by_spelling[found[0]]
            self.unread = self.unread[end:]
            if self.ended:
                raise EOFError
            yield

    def collect(self, *tags: str) -> ParseSteps[tuple[str, str]]:
        """The text up to the first of the tags, and that tag."""
        pieces: list[str] = []
        tag = yield from self.until(tags, pieces.append)
        return self.plain("".join(pieces)), tag

    def accept(self, *tags: str) -> ParseSteps[str | None]:
        """Consumes a tag if only white space comes before it. Otherwise it consumes nothing."""
        _, by_spelling = _finder(self._special_tokens, tags)
        while True:
            ahead = self.unread.lstrip()
            for spelling, tag in by_spelling.items():
                if ahead.startswith(spelling):
                    self.unread = ahead[len(spelling) :]
                    return tag
            if not any(spelling.startswith(ahead) for spelling in by_spelling):
                return None
            yield from self._wait()

    def peek(self) -> ParseSteps[str]:
        """Consumes white space, and returns the character after it."""
        while not (ahead := self.unread.lstrip()):
            self.unread = ""
            yield from self._wait()
        self.unread = ahead
        return ahead[0]

    def skip_line_break(self) -> ParseSteps[None]:
        """Consumes the next character if it is a line break."""
        while not self.unread:
            yield from self._wait()
        self.unread = self.unread.removeprefix("\n")

    def json_value(self, sink: Sink) -> ParseSteps[None]:
        """Passes on one value, which it finds by brackets and quotes alone. A tag also ends it."""
        yield from self.peek()
        depth, quoted, escaped = 0, False, False
        while True:
            for index, character in enumerate(self.unread):
                if quoted:
                    quoted, escaped = escaped or character != '"', character == "\\" and not escaped
                elif _starts_tag(character) or (not depth and character in ",:]}"):
                    return self._pass(index, sink)
                else:
                    quoted = character == '"'
                    depth += (character in "[{") - (character in "]}")
                if not (depth or quoted) and character in '"]}':
                    return self._pass(index + 1, sink)
            self._pass(len(self.unread), sink)
            yield from self._wait()

    def plain(self, text: str) -> str:
        """Replaces the stand-in characters with their special tokens' text."""
        return text if text.isascii() else text.translate(self._special_tokens.restore)

    def _pass(self, count: int, sink: Sink) -> None:
        text, self.unread = self.unread[:count], self.unread[count:]
        if text:
            sink(text)

    def _wait(self) -> ParseSteps[None]:
        if self.ended:
            raise EOFError
        yield


class TrimmingSink:
    """A sink that holds white space back until more text follows it."""

    def __init__(self, sink: Sink, at_start: bool = True) -> None:
        self._sink = sink
        self._skipping = at_start
        self.held = ""

    def __call__(self, text: str) -> None:
        if self._skipping:
            text = text.lstrip()
        if stripped := text.rstrip():
            self._sink(self.held + stripped)
            self._skipping, self.held = False, text[len(stripped) :]
        else:
            self.held += text


def _starts_tag(character: str) -> bool:
    return character == "<" or "\ud800" <= character <= "\udfff"


@functools.lru_cache(256)
def _finder(
    special_tokens: SpecialTokens, tags: tuple[str, ...]
) -> tuple[Callable[[str], re.Match[str] | None], dict[str, str]]:
    """Searches for a whole tag, or for the prefix of one at the text's end."""
    by_spelling = {special_tokens.spell(tag): tag for tag in sorted(tags, key=len)}
    prefixes = {spelling[:length] for spelling in by_spelling for length in range(1, len(spelling))}
    choices = [*map(re.escape, by_spelling), *(re.escape(prefix) + r"\Z" for prefix in prefixes)]
    return re.compile("|".join(choices) or "(?!)").search, by_spelling
