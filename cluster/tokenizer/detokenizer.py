"""Incremental detokenization and stop strings, at a fixed cost per token."""

import codecs
import functools
from collections.abc import Sequence

from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import RequestError

_LONG_PROMPT = 1024  # tokens; a longer prompt is assumed to contain text


class Detokenizer:
    """Returns the text that each token adds to the prompt. An incomplete UTF-8 character is held back."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool = True) -> None:
        self._tokenizer = tokenizer
        self._piece = tokenizer.piece if skip_special_tokens else tokenizer.raw_piece
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._has_text = len(prompt) > _LONG_PROMPT or any(map(tokenizer.piece, prompt))
        # A prompt of token ids may end up to three bytes into a character.
        self._utf8.decode(b"".join(map(tokenizer.piece, prompt[-3:])))
        self.length = 0  # characters given so far

    def push(self, token_id: int) -> str:
        piece = self._piece(token_id)
        if piece and not self._has_text:
            self._has_text = True
            piece = self._tokenizer.first_piece(token_id) if self._tokenizer.piece(token_id) else piece
        text = self._utf8.decode(piece)
        self.length += len(text)
        return text

    def push_all(self, token_ids: Sequence[int]) -> str:
        if not self._has_text:
            return "".join(map(self.push, token_ids))
        text = self._utf8.decode(b"".join(map(self._piece, token_ids)))
        self.length += len(text)
        return text

    def flush(self) -> str:
        """A character that was never completed becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)


class StopStrings:
    """Passes text on until a stop string, and holds back whatever may be the start of one."""

    def __init__(self, stops: Sequence[str], includes_stop: bool = False) -> None:
        self._stops, self._includes_stop = stops, includes_stop
        self._prefixes = _stop_prefixes(tuple(stops))
        self._held = ""
        self.found = ""  # the stop string

    def push(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if may_stop and (matches := [(text.index(stop), stop) for stop in self._stops if stop in text]):
            position, self.found = min(matches)
            return text[:position] + (self.found if self._includes_stop else "")
        for position in range(len(text)):
            if text[position:] in self._prefixes:
                text, self._held = text[:position], text[position:]
                break
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


@functools.lru_cache(16)  # a request's choices share them
def _stop_prefixes(stops: tuple[str, ...]) -> frozenset[str]:
    return frozenset(stop[:length] for stop in stops for length in range(1, len(stop)))


def check_stop_strings(stops: Sequence[str]) -> None:
    if len(stops) > limits.STOP_STRINGS:
        raise RequestError(f"stop may have at most {limits.STOP_STRINGS} strings, not {len(stops)}")
    for stop in stops:
        if not 1 <= len(stop) <= limits.STOP_CHARACTERS:
            raise RequestError(
                f"a stop string must have 1 to {limits.STOP_CHARACTERS} characters, not {len(stop)}"
            )
