"""A request's state on one replica, and the batch that the scheduler makes of such sequences."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from crossfeed.core.kv_cache.page_hash import page_hashes
from crossfeed.core.protocol.request import DisaggMode, EngineRequest, FinishReason, check_stop
from crossfeed.core.scheduler.fair_queue import TenantAccount
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.speculation import AcceptanceRate, DraftTokens
from crossfeed.core.scheduler.step_shape import DPMetadata, chunk_padding

PADDING_SLOT = 0  # no request has it; its pages are all the scratch page
REJECTED = -1  # in place of the token that would follow a rejected draft


class SequenceStatus(Enum):
    PREPARING = auto()  # its grammar is being compiled
    WAITING = auto()  # for pages and a slot
    FETCHING = auto()  # its prefix is on the way from host memory or a peer
    PULLING = auto()  # its prompt's KV is on the way from prefill
    RUNNING = auto()
    HOLDING = auto()  # prefilled, and waiting for decode to pull it
    CLOSED = auto()


class Sequence:
    """A request in the scheduler. Its positions keep to `start <= computed <= scheduled`."""

    def __init__(self, request: EngineRequest, arrival: int = 0, lookahead: int = 0) -> None:
        self.request = request
        self.sort_key = (-request.priority, arrival)
        self.level = request.tenant.level(request.priority)
        self.account = TenantAccount()  # the scheduler replaces it with the tenant's
        self.tokens = array("i", request.tokens)  # committed tokens only
        self.final_length = request.prompt_length + request.sampling.max_tokens
        self.status = SequenceStatus.WAITING
        self.slot = PADDING_SLOT  # its ring, and its row in the tables on the device
        self.pages: list[int] = []
        self.start = 0  # the KV before this position was cached or pulled
        self.computed = 0  # by steps that have finished
        self.scheduled = 0  # by steps in flight too, if they accept all their drafts
        self.unverified = 0  # the drafts in those steps
        self.draft_tokens = DraftTokens(0, [])
        self.num_model_drafts = 0  # that the draft model leaves on the device after its latest step
        self.acceptance = AcceptanceRate()
        self.published = 0  # how many of its pages are in the prefix cache
        self.branch_point = 0  # where it diverges from the cached prefix: worth a snapshot
        self.pins = 0  # steps and reads in flight that touch its pages
        self.preempted = False
        self.peer_fetch_below = request.peer_fetch_below  # 0 after its one peer prefix fetch
        # Collected until they are reported. A request that resumes after a failover has reported them already.
        self.prompt_logprobs: list[bytes] | None = None  # packed
        is_first_attempt = (
            request.disagg_mode is not DisaggMode.DECODE and len(request.tokens) == request.prompt_length
        )
        if is_first_attempt and request.sampling.prompt_logprobs is not None:
            self.prompt_logprobs = []
        self._lookahead = lookahead  # tokens after a page that its hash covers too
        self._hashes: list[bytes] = []

    @property
    def pulls(self) -> bool:
        """Whether its prompt's KV comes from a prefill replica. After a preemption it is recomputed here."""
        return self.request.disagg_mode is DisaggMode.DECODE and not self.preempted

    @property
    def uncomputed(self) -> int:
        """The tokens left to prefill here before it decodes."""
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
        # Computing the last token yields the next.
        return len(self.tokens) - (self._lookahead if self.pulls else 1)

    def begin_at(self, position: int) -> None:
        self.start = self.computed = self.scheduled = position
        self.num_model_drafts = 0

    def page_hashes(self, count: int, page_size: int) -> list[bytes]:
        """The hashes of its first `count` pages."""
        if count > len(self._hashes):
            salt = self.request.cache_salt
            self._hashes += page_hashes(self.tokens, page_size, salt, self._lookahead, known=self._hashes)
        assert count <= len(self._hashes), "a page is hashed only once its lookahead tokens are committed"
        return self._hashes[:count]

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        return check_stop(self.request.sampling, token, self.final_length - len(self.tokens))


class ScheduledSeq(NamedTuple):
    """A sequence's consecutive positions in one step. The position after its `tokens` is still being sampled."""

    sequence: Sequence
    position: int
    length: int
    samples: bool  # false for every chunk of a prompt but the last

    @property
    def predicted(self) -> range:
        """The positions of the prompt tokens that these positions' logits predict."""
        return range(
            self.position + 1, min(self.position + self.length + 1, self.sequence.request.prompt_length)
        )


class SnapshotCopy(NamedTuple):
    """A copy between a sequence's ring buffer, as it stands before `position`, and a state snapshot."""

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
    scored: list[ScheduledSeq] = field(default_factory=list)  # the above that yield prompt logprobs
    drafts: int = 0  # counted in `tokens` too
    # Each decode's drafts in the previous step. Its position is too high by as many as that step rejects.
    unverified_drafts: dict[Sequence, int] = field(default_factory=dict)
    drafting: list[Sequence] = field(default_factory=list)  # for which the draft model proposes
    draft_rows: int = 0  # in a pass that does so
    chunk_padding: int | None = 0  # rows that precede its chunks in a CUDA graph. None if they fit none
    in_graph: bool = False  # set by the executor, once the DP ranks have agreed

    @property
    def work(self) -> list[ScheduledSeq]:
        return self.decodes + self.chunks

    def padding_with(self, drafts: int, limits: SchedulerLimits) -> int | None:
        """Its `chunk_padding`, if it had `drafts`."""
        chunks = [(seq.position, seq.length) for seq in self.chunks]
        return chunk_padding(len(self.decodes) + drafts, chunks, limits)

    @property
    def dp_metadata(self) -> DPMetadata:
        max_drafts = max(sequence.num_model_drafts for sequence in self.drafting) if self.drafting else 0
        padding = self.chunk_padding
        return DPMetadata(self.tokens, padding is None, self.draft_rows, max_drafts, padding or 0)
