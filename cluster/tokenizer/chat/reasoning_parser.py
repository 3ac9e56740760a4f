"""The reasoning parser: separates a model's `<think>` block from the rest of its output."""

from collections.abc import Callable
from typing import NamedTuple

from crossfeed.cluster.tokenizer.chat.lark import LarkBuilder
from crossfeed.cluster.tokenizer.chat.scanner import ParseSteps, Sink, TagScanner


class ReasoningParser(NamedTuple):
    start_tag: str
    end_tag: str
    opened: bool = False  # by the prompt; otherwise the model may open the block

    def for_prompt(self, prompt: str) -> "ReasoningParser | None":
        """The parser for the output that follows `prompt`, or None if the prompt has closed the block."""
        tail = prompt[-64:].rstrip()
        return None if tail.endswith(self.end_tag) else self._replace(opened=tail.endswith(self.start_tag))

    def read(
        self, scanner: TagScanner, begin: Callable[[], Sink], *other_end_tags: str
    ) -> ParseSteps[str | None]:
        """Streams the block, if there is one, to the sink that `begin` returns. Returns the tag that ended it."""
        tag = self.start_tag if self.opened else (yield from scanner.accept(self.start_tag, self.end_tag))
        if tag != self.start_tag:
            return tag
        return (yield from scanner.until((self.end_tag, *other_end_tags), begin()))

    def rule(self, lark: LarkBuilder, block: str = "") -> str:
        """The grammar up to the end tag. `block` follows the start tag, and by default is any text and the end tag."""
        block = block or lark.text_until(self.end_tag)
        if self.opened:
            return block
        line_break = lark.literal("\n")  # GLM-4.5 writes one before its start tag
        return f"({line_break}? {lark.literal(self.start_tag)} {block} | {lark.literal(self.end_tag)})?"
