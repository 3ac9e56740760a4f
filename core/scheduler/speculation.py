"""Speculative decoding's config, and a sequence's draft tokens and acceptance rate."""

from typing import Literal, NamedTuple

Method = Literal["none", "ngram", "mtp", "eagle3", "dspark", "dflash"]

_DECAY = 0.97  # at each step, so that a sequence that has stopped drafting tries again a dozen steps later


class SpeculativeConfig(NamedTuple):
    method: Method = "none"
    tokens: int = 0  # the most drafts that a step verifies for one sequence
    max_batch: int = 0  # a step with more sequences than this verifies none
    min_acceptance: float = 0.0  # a draft is left out if it is less likely than this to be accepted

    @property
    def has_model(self) -> bool:
        """Whether a draft model runs after each step. It has its own state in the pages and ring buffers."""
        return self.method not in ("none", "ngram")

    @property
    def block_size(self) -> int:
        """A block drafter's rows for one sequence: its last token, then mask tokens. 0 for any other method."""
        if self.method == "dflash":
            return 1 + self.tokens  # its first row predicts nothing
        return self.tokens if self.method == "dspark" else 0

    @property
    def lookahead(self) -> int:
        """How many tokens after its own a page depends on: an MTP or EAGLE-3 entry is made from the next one."""
        return int(self.has_model and not self.block_size)

    @property
    def ring_slack(self) -> int:
        """How far a ring buffer may be written past the position from which its sequence, or a snapshot, resumes."""
        return (3 if self.has_model else 2) * self.tokens

    def draft_rows(self, sequences: int) -> int:
        """The rows of a pass that drafts for so many. Blocks come in pairs, so that two-batch overlap splits none."""
        return (sequences + sequences % 2) * self.block_size or sequences

    def draft_positions(self, drafts: int) -> int:
        """At most how many positions past a sequence's step the draft model writes, to make these drafts."""
        return self.block_size or drafts


NO_SPECULATION = SpeculativeConfig()


class DraftTokens(NamedTuple):
    """Draft tokens, the first of which is at position `start`."""

    start: int
    tokens: list[int]

    def after(self, position: int, count: int) -> list[int]:
        first = position + 1 - self.start
        return self.tokens[first : first + count]


class AcceptanceRate:
    """A moving average of one sequence's draft acceptance. It starts at 1."""

    __slots__ = ("_accepted", "_rejected")

    def __init__(self) -> None:
        self._accepted = self._rejected = 0.0

    def record(self, drafts: int, accepted: int) -> None:
        """Counts a step's drafts, up to the first rejection: the later drafts were never tried."""
        self._accepted += accepted
        self._rejected += accepted < drafts

    def next_count(self, config: SpeculativeConfig) -> int:
        """How many drafts are likely enough to be accepted, each needing all before it. Call it once a step."""
        self._accepted *= _DECAY
        self._rejected *= _DECAY
        rate = (self._accepted + 1) / (self._accepted + self._rejected + 1)
        return sum(rate**count >= config.min_acceptance for count in range(1, config.tokens + 1))
