"""Tags that are single tokens, and so cannot be forged by writing out their letters."""

import re
from collections.abc import Callable, Iterable, Mapping

# Decoding UTF-8 never gives a surrogate, so one can stand for a token in the midst of text.
_FIRST_STAND_IN = 0xD800


class SpecialTokens:
    """Grammars name these tokens by id. Parsers see a stand-in character for each, so the two always agree."""

    def __init__(self, tags: Iterable[str], tokens: Mapping[str, int], show: Callable[[int], str]) -> None:
        """Takes those of `tokens` that occur in `tags`. `show` gives a token's text outside a tag."""
        markup = " ".join(tags)
        self._ids = {text: token_id for text, token_id in tokens.items() if text in markup}
        longest_first = sorted(map(re.escape, self._ids), key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(longest_first) or '(?!)'})")
        self.stand_ins = {token: chr(_FIRST_STAND_IN + n) for n, token in enumerate(self._ids.values())}
        # For str.translate.
        self.restore = {ord(stand_in): show(token) for token, stand_in in self.stand_ins.items()}

    def split(self, tag: str) -> list[str | int]:
        """Its runs of text, and its atoms' ids."""
        return [self._ids.get(part, part) for part in self._pattern.split(tag) if part]

    def spell(self, tag: str) -> str:
        """As a parser will see it."""
        return "".join(part if isinstance(part, str) else self.stand_ins[part] for part in self.split(tag))


NO_ATOMS = SpecialTokens((), {}, str)
