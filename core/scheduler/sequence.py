"""A request's state on one replica, and a step's work on it."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from crossfeed.core.kv_cache.page_hash import page_hashes
from crossfeed.core.protocol.request import DisaggMode, EngineRequest, FinishReason, Logprobs, check_stop
from crossfeed.core.scheduler.speculation import Acceptance, DraftTokens
from crossfeed.core.scheduler.step_shape import DPMetadata

PADDING_SLOT = 0  # no request has it; its pages are all the scratch page
REJECTED = -1  # in place of the token that would follow a rejected draft


class SequenceStatus(Enum):
    PREPARING = auto()  # its grammar is being compiled
    WAITING = auto()  # for pages and a slot
    FETCHING = auto()  # its prefix is on the way from host memory or a peer
    PULLING = auto()  # its prompt's state is on the way from prefill
    RUNNING = auto()
    HOLDING = auto()  # prefilled, and waiting for decode to pull it
    CLOSED = auto()


class Sequence:
    """Positions are counted so that `start <= computed <= scheduled`."""

    def __init__(self, request: EngineRequest, arrival: int = 0, lookahead: int = 0) -> None:
        self.request = request
        self.turn = (-request.priority, arrival)  # the lowest is admitted first
        self.tokens = array("i", request.tokens)  # committed tokens only
        self.final_length = request.prompt_length + request.sampling.max_tokens
        self.status = SequenceStatus.WAITING
        self.slot = PADDING_SLOT  # its ring, and its row in the tables on the device
        self.pages: list[int] = []
        self.start = 0  # the state before this position was cached or pulled
        self.computed = 0  # by steps that have finished
        self.scheduled = 0  # by steps in flight too, if they accept all their drafts
        self.unverified = 0  # how many drafts those have
        self.guesses = DraftTokens(0, [])
        self.drafted = 0  # how many drafts its latest step leaves on the device, if a model makes them
        self.acceptance = Acceptance()
        self.published = 0  # how many of its pages the prefix cache knows
        self.fork = 0  # where it leaves the cached pages, if no snapshot was there to start from
        self.pins = 0  # steps and reads in flight that touch its pages
        self.preempted = False
        self.borrow_below = request.borrow_below  # 0 once it has had its chance
        # Those known so far, until they are reported. An attempt that resumes an answer is past that point.
        self.prompt_logprobs: list[Logprobs] | None = None
        begins = request.disagg_mode is not DisaggMode.DECODE and len(request.tokens) == request.prompt_length
        if begins and request.sampling.prompt_logprobs is not None:
            self.prompt_logprobs = []
        self._lookahead = lookahead  # tokens after a page on which it depends
        self._hashes: list[bytes] = []

    @property
    def pulls(self) -> bool:
        """Its prompt's state comes from prefill. After a preemption that is gone, and it is computed here."""
        return self.request.disagg_mode is DisaggMode.DECODE and not self.preempted

    @property
    def uncomputed(self) -> int:
        """The tokens that must be computed here before it yields one at each step."""
        if self.pulls:
            return 0
        if self.status is SequenceStatus.WAITING:
            return len(self.tokens)
        return max(len(self.request.tokens) - self.computed, 0)

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the prefix cache, which holds no logits."""
        if self.prompt_logprobs is not None:
            return len(self.prompt_logprobs)
        return len(self.tokens) - (
            self._lookahead if self.pulls else 1
        )  # computing the last token yields the next

    def begin_at(self, position: int) -> None:
        self.start = self.computed = self.scheduled = position
        self.drafted = 0

    def page_hashes(self, count: int, page_size: int) -> list[bytes]:
        if count > len(self._hashes):
            salt = self.request.cache_salt
            self._hashes += page_hashes(self.tokens, page_size, salt, self._lookahead, known=self._hashes)
        assert count <= len(self._hashes), "a page is hashed only once its lookahead tokens are committed"
        return self._hashes[:count]

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        return check_stop(self.request.sampling, token, self.final_length - len(self.tokens))


class ScheduledSeq(NamedTuple):
    """Consecutive positions of a sequence. One past its `tokens` is the token that the step in flight samples."""

    sequence: Sequence
    position: int
    length: int
    samples: bool  # false for every chunk of a prompt but the last

    @property
    def predicted(self) -> range:
        """The positions of the prompt's tokens that follow these."""
        return range(
            self.position + 1, min(self.position + self.length + 1, self.sequence.request.prompt_length)
        )


class SnapshotCopy(NamedTuple):
    """A copy of a sequence's ring as it stands before `position`."""

    sequence: Sequence
    position: int
    ring: int


@dataclass(slots=True)
class ScheduledBatch:
    decodes: list[ScheduledSeq] = field(default_factory=list)  # one token each, and then its drafts
    chunks: list[ScheduledSeq] = field(default_factory=list)
    tokens: int = 0
    restores: list[SnapshotCopy] = field(default_factory=list)  # before the step
    saves: list[SnapshotCopy] = field(default_factory=list)  # after it
    scored: list[ScheduledSeq] = field(
        default_factory=list
    )  # of the work above, that which yields prompt logprobs
    drafts: int = 0  # of the tokens
    # A decode's position is too far by the drafts that the step before it rejects, which are at most so many.
    unverified_drafts: dict[Sequence, int] = field(default_factory=dict)
    drafting: list[Sequence] = field(default_factory=list)  # for which the draft model makes drafts

    @property
    def work(self) -> list[ScheduledSeq]:
        return self.decodes + self.chunks

    @property
    def dp_metadata(self) -> DPMetadata:
        most = max(sequence.drafted for sequence in self.drafting) if self.drafting else 0
        return DPMetadata(self.tokens, len(self.chunks), len(self.drafting), most)
