"""Prevents special-token injection: only the chat template may write a token that opens or ends a turn.

A template may join, trim and rewrite a client's strings, so checking each string is not enough. Instead, the
conversation is rendered a second time with the turn tokens' punctuation masked. The turn tokens that remain are the
template's. Any other is split, and its halves are tokenized separately.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

from crossfeed.cluster.tokenizer.chat.conversation import Conversation

# Models know role markers that their template never writes, such as DeepSeek V4's latest_reminder.
_TURN_WORD = re.compile(
    r"(?<![a-z])(system|developer|user|assistant|reminder|role|turn|im|eot|endoftext)(?![a-z])", re.I
)
_PUNCTUATION = re.compile(r"""[^\w\s"'\\/.:-]""")  # not what JSON escapes, nor what keys and names hold
_TAG = re.compile(r"</?[\w:]+>")
# Masks are Yi syllables: printable and caseless, so `repr` and Jinja's filters leave them alone.
_MASKS = [chr(code) for code in range(0xA000, 0xA48D)]
_MASK = re.compile(f"[{_MASKS[0]}-{_MASKS[-1]}]")


class SplitPrompt(NamedTuple):
    segments: list[str]  # to be tokenized separately
    turn_tokens: int  # how many the template wrote


class TurnTokens:
    def __init__(self, added: Mapping[str, int], written: str, is_markup: Callable[[str], bool]) -> None:
        """`written` is all that the template may write. `is_markup` tells reasoning and tool-call tokens."""
        texts = [
            text
            for text in added
            if _PUNCTUATION.search(text)
            and (text in written or _TURN_WORD.search(text))
            and not is_markup(text)
        ]
        self.ids = frozenset(added[text] for text in texts)
        self._search = re.compile("|".join(map(re.escape, sorted(texts, key=len))) or "(?!)").search
        self._punctuation = sorted(set(_PUNCTUATION.findall("".join(texts))))
        # Templates look for tags such as </think> in a message, so these are not masked.
        self._tags = {tag for tag in _TAG.findall(written) if not any(tag in text for text in texts)}
        # Text that ends with one of these forms another token with the start of the turn token, and swallows it.
        self._overlaps = {
            text: tuple(
                other[:at] for other in added for at in range(1, len(other)) if text.startswith(other[at:])
            )
            for text in texts
        }

    def split(
        self, prompt: str, conversation: Conversation, render: Callable[[Conversation], str]
    ) -> SplitPrompt:
        """Splits `prompt`, which is `render(conversation)`. It stays whole unless a client's text forges a token."""
        used = set(_MASK.findall(prompt))
        masks = dict(
            zip(self._punctuation, chain((m for m in _MASKS if m not in used), _MASKS), strict=False)
        )
        found = genuine = dict(self._find(prompt))
        if (masked := self._mask(conversation, masks)) != conversation:
            masked_prompt = render(masked)
            from_template = dict(self._find(masked_prompt))
            if list(from_template.values()) != list(found.values()):
                prompt = _replace_all(masked_prompt, ((mask, mark) for mark, mask in masks.items()))
                found, genuine = dict(self._find(prompt)), from_template
        cuts = {at + _cut_within(text) for at, text in found.items() if at not in genuine}
        cuts |= {at for at, text in genuine.items() if prompt.endswith(self._overlaps[text], 0, at)}
        return SplitPrompt([prompt[a:b] for a, b in pairwise([0, *sorted(cuts), len(prompt)])], len(genuine))

    def _find(self, text: str) -> Iterator[tuple[int, str]]:
        """Each turn token and its position. They may overlap, as in MiniMax's `]~b]~b]`."""
        match = self._search(text)
        while match:
            yield match.start(), sys.intern(match[0])
            match = self._search(text, match.start() + 1)

    def _mask(self, conversation: Conversation, masks: dict[str, str]) -> Conversation:
        tags = [(_replace_all(tag, masks.items()), tag) for tag in self._tags]

        def mask(value: Any) -> Any:
            if isinstance(value, str):
                masked = _replace_all(value, masks.items())
                return value if masked == value else _replace_all(masked, tags)
            if isinstance(value, dict):
                return {mask(key): mask(inner) for key, inner in value.items()}
            if hasattr(value, "_make"):  # a NamedTuple
                return value._make(map(mask, value))
            return type(value)(map(mask, value)) if isinstance(value, list | tuple) else value

        return replace(conversation, **mask(vars(conversation)))


def _replace_all(text: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:  # far quicker than `translate` on text that is not ASCII
        text = text.replace(old, new)
    return text


def _cut_within(token: str) -> int:
    """After the last letter or digit, where pre-tokenizers split anyway."""
    return max((at for at in range(1, len(token)) if token[at - 1].isalnum()), default=len(token) - 1)
