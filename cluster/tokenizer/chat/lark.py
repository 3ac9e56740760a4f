"""Writes grammars in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back. So where a grammar offers a choice, one literal must not be
the beginning of another: put a line break at the end of a literal, not at the start of the next.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.special_tokens import SpecialTokens

ANY_TEXT = "/(?s:.*)/"
ANY_TOKENS = "<[*]>*"  # special tokens too

# With free white space, a model can write nothing else until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class LarkBuilder:
    """Collects a grammar's rules. The methods return expressions, which may be joined with spaces."""

    def __init__(self, special_tokens: SpecialTokens) -> None:
        self._special_tokens = special_tokens
        self._lines: list[str] = []
        self._names = 0
        self._bytes = 0

    def grammar(self, start: str) -> str:
        self.define("start", start)
        return "\n".join(self._lines)

    def name(self) -> str:
        """A new rule name, which may be used before it is defined."""
        self._names += 1
        return f"r{self._names}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._bytes += len(body)
        limits.check_count("bytes in the request's grammar", self._bytes, limits.GRAMMAR_BYTES)
        self._lines.append(f"{name}{options}: {body}")
        return name

    def either(self, choices: Iterable[str]) -> str:
        return self.define(self.name(), " | ".join(choices))

    def terminal(self, body: str) -> str:
        """One lexeme, made of quoted texts and regexes."""
        return self.define(self.name().upper(), body)

    def literal(self, markup: str) -> str:
        return self._join(self._special_tokens.split(markup))

    def text_until(self, tag: str) -> str:
        """Any text, and then the tag."""
        parts = self._special_tokens.split(tag)
        if parts == [tag]:
            return self.define(self.name(), f"{ANY_TEXT} {quote(tag)}", "[lazy]")
        # No text matches a special token, so the lexeme ends there by itself. That makes masks far cheaper than `lazy`.
        prefix = parts.pop(0) if isinstance(parts[0], str) else ""
        return (
            f"{self.terminal(f'{ANY_TEXT} {quote(str(prefix))}') if prefix else ANY_TEXT} {self._join(parts)}"
        )

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.define(self.name(), f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}")

    def nested(self, grammar: str) -> str:
        """A whole Lark grammar, whose names stay its own."""
        return self.define(self.name(), f"%lark {{\n{grammar}\n}}")

    def _join(self, parts: list[str | int]) -> str:
        return " ".join(quote(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)


def quote(text: str) -> str:
    return json.dumps(text)


def any_token_except(token_ids: Iterable[int]) -> str:
    return f"<[^{','.join(map(str, sorted(set(token_ids))))}]>"
