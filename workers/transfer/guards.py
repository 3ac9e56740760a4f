"""Guard words, which prove that a sender held its pages for as long as they were being read.

As with a seqlock, the receiver reads the pages and then validates them. The sender sets a transfer's word before it
offers pages, and clears it before it frees them. A value is never used twice, so a word that still has its value after
the read shows that no page was freed before the read ended. The read is one-sided: no Python runs on the sender.
"""

import secrets
from array import array
from itertools import count
from typing import NamedTuple

from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.reads import OnEnd, ReadResult

# A transfer that outlasts this many later ones loses its word, so it fails and is retried.
GUARD_WORDS = 2**16


class GuardTable:
    """A sender's guard words. They are in host memory, where a store takes effect at once, for all its ranks."""

    def __init__(self) -> None:
        self.words = array("q", [0]) * GUARD_WORDS
        self._values = count(1 + secrets.randbits(62))  # so that no other sender's can pass for them

    def set(self) -> int:
        guard = next(self._values)
        self.words[guard % GUARD_WORDS] = guard
        return guard

    def clear(self, guard: int) -> None:
        if self.words[guard % GUARD_WORDS] == guard:
            self.words[guard % GUARD_WORDS] = 0

    def clear_all(self) -> None:
        self.words[:] = array("q", [0]) * GUARD_WORDS


class GuardRead(NamedTuple):
    """A read of a guard word, which starts only when every rank has read the pages."""

    source: Source
    guard: int
    pages: ReadResult
    on_end: OnEnd

    @property
    def word_index(self) -> int:
        return self.guard % GUARD_WORDS

    def end(self, word: int, error: str | None) -> None:
        if not error and word != self.guard:
            error = "the sender freed the pages before they were read"
        self.on_end(self.pages._replace(error=error))
