"""Speculative decoding's settings, and what a sequence keeps for it."""

from typing import Literal, NamedTuple

Method = Literal["none", "ngram", "mtp", "eagle3"]

_FADING = 0.97  # at each step, so that a sequence that has stopped drafting tries again a dozen steps later


class SpeculativeConfig(NamedTuple):
    method: Method = "none"
    tokens: int = 0  # the most drafts that a step verifies for one sequence
    max_batch: int = 0  # a step with more sequences than this verifies none
    min_acceptance: float = 0.0  # a draft is left out if it is less likely than this to be accepted

    @property
    def has_model(self) -> bool:
        """A draft model runs after each step, and has state of its own in the pages and rings."""
        return self.method in ("mtp", "eagle3")

    @property
    def lookahead(self) -> int:
        """How many tokens after its own a page depends on: a draft model's entry is made from the next one."""
        return int(self.has_model)

    @property
    def ring_slack(self) -> int:
        """How far a ring may be written beyond a position from which its sequence, or a snapshot, goes on."""
        return (3 if self.has_model else 2) * self.tokens


NO_SPECULATION = SpeculativeConfig()


class DraftTokens(NamedTuple):
    """Drafts, by position."""

    start: int
    tokens: list[int]

    def after(self, position: int, count: int) -> list[int]:
        first = position + 1 - self.start
        return self.tokens[first : first + count]


class Acceptance:
    """How often one sequence's recent drafts were accepted. It begins hopeful."""

    __slots__ = ("_hits", "_misses")

    def __init__(self) -> None:
        self._hits = self._misses = 0.0

    def record(self, drafts: int, accepted: int) -> None:
        """Those after the first that was rejected were never tried."""
        self._hits += accepted
        self._misses += accepted < drafts

    def next_count(self, settings: SpeculativeConfig) -> int:
        """How many drafts are worth a step's while, given that each needs all before it. Call it once a step."""
        self._hits *= _FADING
        self._misses *= _FADING
        rate = (self._hits + 1) / (self._hits + self._misses + 1)
        return sum(rate**count >= settings.min_acceptance for count in range(1, settings.tokens + 1))
