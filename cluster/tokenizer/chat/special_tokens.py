"""Special tokens in reasoning and tool-call tags, which ordinary text with the same letters must not match."""

import re
from collections.abc import Callable, Iterable, Mapping

# Decoding UTF-8 never gives a surrogate, so one can stand for a token in the midst of text.
_FIRST_STAND_IN = 0xD800


class SpecialTokens:
    """Grammars name these tokens by id. Parsers see a stand-in character for each, so the two always agree."""

    def __init__(self, tags: Iterable[str], tokens: Mapping[str, int], decode: Callable[[int], str]) -> None:
        """Keeps the `tokens` that occur in `tags`. `decode` gives a token's text outside a tag."""
        markup = " ".join(tags)
        self._ids = {text: token_id for text, token_id in tokens.items() if text in markup}
        longest_first = sorted(map(re.escape, self._ids), key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(longest_first) or '(?!)'})")
        self.stand_ins = {token: chr(_FIRST_STAND_IN + n) for n, token in enumerate(self._ids.values())}
        # For str.translate.
        self.restore = {ord(stand_in): decode(token) for token, stand_in in self.stand_ins.items()}

    def split(self, tag: str) -> list[str | int]:
        """Splits a tag into runs of text and special token ids."""
        return [self._ids.get(part, part) for part in self._pattern.split(tag) if part]

    def spell(self, tag: str) -> str:
        """The tag as a parser sees it, with stand-in characters."""
        return "".join(part if isinstance(part, str) else self.stand_ins[part] for part in self.split(tag))


NO_SPECIAL_TOKENS = SpecialTokens((), {}, str)
