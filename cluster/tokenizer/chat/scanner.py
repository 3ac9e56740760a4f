"""Lets a parser be written as if it had the whole text, though the text arrives in pieces.

A parser is a generator that yields whenever it needs more. What it finds never depends on where the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from crossfeed.cluster.tokenizer.chat.special_tokens import SpecialTokens

_Result = TypeVar("_Result")
Steps = Generator[None, None, _Result]
Sink = Callable[[str], object]


class Scanner:
    """Each method raises EOFError where it would wait for text that will not come."""

    def __init__(self, atoms: SpecialTokens) -> None:
        self._atoms = atoms
        self.unread = ""
        self.ended = False

    def until(self, tags: tuple[str, ...], sink: Sink) -> Steps[str]:
        """Passes text on, up to the first of the tags. Consumes that tag, and returns it."""
        search, spelt = _finder(self._atoms, tags)
        while True:
            found = search(self.unread)
            end = found.start() if found else len(self.unread)
            if end:
                sink(self.unread[:end])
            if found and found[0] in spelt:
                self.unread = self.unread[found.end() :]
                return spelt[found[0]]
            self.unread = self.unread[end:]
            if self.ended:
                raise EOFError
            yield

    def collect(self, *tags: str) -> Steps[tuple[str, str]]:
        """The text up to the first of the tags, and that tag."""
        pieces: list[str] = []
        tag = yield from self.until(tags, pieces.append)
        return self.plain("".join(pieces)), tag

    def accept(self, *tags: str) -> Steps[str | None]:
        """Consumes a tag if only white space comes before it. Otherwise it consumes nothing."""
        _, spelt = _finder(self._atoms, tags)
        while True:
            ahead = self.unread.lstrip()
            for spelling, tag in spelt.items():
                if ahead.startswith(spelling):
                    self.unread = ahead[len(spelling) :]
                    return tag
            if not any(spelling.startswith(ahead) for spelling in spelt):
                return None
            yield from self._wait()

    def peek(self) -> Steps[str]:
        """Consumes white space, and returns the character after it."""
        while not (ahead := self.unread.lstrip()):
            yield from self._wait()
        self.unread = ahead
        return ahead[0]

    def json_value(self, sink: Sink) -> Steps[None]:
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
        """With the text of atoms in place of their stand-ins."""
        return text if text.isascii() else text.translate(self._atoms.restore)

    def _pass(self, count: int, sink: Sink) -> None:
        text, self.unread = self.unread[:count], self.unread[count:]
        if text:
            sink(text)

    def _wait(self) -> Steps[None]:
        if self.ended:
            raise EOFError
        yield


class Trimmed:
    """A sink that holds white space back until more text follows it."""

    def __init__(self, sink: Sink, at_start: bool = True) -> None:
        self._sink = sink
        self._skipping = at_start
        self.held = ""

    def __call__(self, text: str) -> None:
        if self._skipping:
            text = text.lstrip()
        if solid := text.rstrip():
            self._sink(self.held + solid)
            self._skipping, self.held = False, text[len(solid) :]
        else:
            self.held += text


def _starts_tag(character: str) -> bool:
    return character == "<" or "\ud800" <= character <= "\udfff"


@functools.lru_cache(256)
def _finder(
    atoms: SpecialTokens, tags: tuple[str, ...]
) -> tuple[Callable[[str], re.Match[str] | None], dict[str, str]]:
    """Searches for a whole tag, or for the beginning of one at the text's end."""
    spelt = {atoms.spell(tag): tag for tag in sorted(tags, key=len)}
    beginnings = {spelling[:length] for spelling in spelt for length in range(1, len(spelling))}
    choices = [*map(re.escape, spelt), *(re.escape(beginning) + r"\Z" for beginning in beginnings)]
    return re.compile("|".join(choices) or "(?!)").search, spelt
