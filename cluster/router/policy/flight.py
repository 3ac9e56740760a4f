"""All that a router knows of one request."""

from collections.abc import Set
from dataclasses import dataclass

from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.cluster.router.policy.order import ChildRequest, TTFTBreakdown
from crossfeed.cluster.router.policy.replica_registry import GroupEntry, ReplicaEntry
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.events import FinishReason, Logprobs
from crossfeed.core.protocol.request import DisaggMode, pack
from crossfeed.core.protocol.roles import Capability


@dataclass(slots=True, eq=False)
class Leg:
    """An attempt's part on one replica."""

    replica: ReplicaEntry
    part: DisaggMode
    prompt_tokens: int  # that it counts for in the replica's share
    suspect: bool
    isolated: bool


@dataclass(slots=True, eq=False)
class Attempt:
    id: int
    prefix: Prefix
    expected_cached: int
    max_tokens: int
    prefill: Leg | None = None  # until decode has the state
    decode: Leg | None = None  # or the whole request's
    prefix_peer: ReplicaEntry | None = None  # which sends a cached prefix, until the prompt is admitted
    admitted_at: float | None = None
    tokens: int = 0  # counted up to two: the second shows that decoding works
    handed_over_at: float | None = None  # when prefill gave its token, until the transfer ends
    offered_at: float = 0.0  # of prefill's latest message. Some engines leave the first token to decode
    non_finite_logits: bool = False  # its replica reported them, and then failed

    @property
    def legs(self) -> list[Leg]:
        return [leg for leg in (self.prefill, self.decode) if leg]

    @property
    def computing(self) -> Leg | None:
        """None while its state is on the way."""
        if self.prefill:
            return None if self.tokens else self.prefill
        return self.decode

    def is_on(self, group: GroupEntry) -> bool:
        sends = self.prefix_peer is not None and self.prefix_peer.group is group
        return sends or any(leg.replica.group is group for leg in self.legs)


class Flight:
    """Holds the tokens so far, so that an attempt that is lost or moved is simply made again from there.

    It is on replicas (`attempt`), held in the queue (`held_since`), over (`ending`), or else paused.
    """

    def __init__(self, order: ChildRequest, number: int, lacks: Set[Capability], now: float) -> None:
        self.order = order
        self.rank = (-order.priority, number)  # the lowest goes first
        self.lacks = lacks  # what its engine would need to resume it
        self.max_tokens = order.sampling.max_tokens  # for a new attempt: fewer if the context has shrunk
        self.opened_at = now
        self.attempt: Attempt | None = None
        self.attempts = 0
        self.held_since: float | None = None
        self.ending: FinishReason | RequestError | None = None

        self.answer = list(order.answer)
        self.logprobs: list[Logprobs] = []  # for the reader to take
        self.prompt_logprobs: list[Logprobs] | None = None
        self.cached_tokens: int | None = None
        self.first_token = TTFTBreakdown()
        self.first_token_at: float | None = None
        self.last_token_at = now
        self.prefill_replica = self.decode_replica = ""
        self.transfer_bytes, self.transfer_seconds = 0, 0.0
        self.failovers = 0

        # Since it last decoded:
        self.losses = 0  # groups that were lost while they computed it
        self.lost_part = DisaggMode.WHOLE  # what the last of those was doing for it
        self.lost_at = now
        self.isolated = False  # see blame.py
        self.setbacks = 0  # failed transfers, and other failures that cost no group
        self.failed_source = ""  # the prefill group of the last failed transfer
        self._prefix: Prefix | None = None

    @property
    def generated(self) -> int:
        return len(self.answer) - len(self.order.answer)

    @property
    def can_restart(self) -> bool:
        return not (self.lacks and self.answer)

    @property
    def must_stay_whole(self) -> bool:
        """A suspect is isolated only where it starts, so it starts where it may have done harm."""
        return self.losses > 1 or (self.isolated and self.lost_part is not DisaggMode.PREFILL)

    @property
    def complete(self) -> FinishReason | None:
        """A replica may be lost between an answer's last token and saying that it was the last."""
        if self.answer and self.answer[-1] in self.order.sampling.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.answer) >= self.max_tokens else None

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return self.order.sampling.prompt_logprobs is not None and not self.answer

    def fit(self, max_context: int) -> None:
        self.max_tokens = min(self.order.sampling.max_tokens, max(max_context - len(self.order.prompt), 1))

    def prefix(self) -> Prefix:
        """What the next attempt would start from."""
        order = self.order
        if self._prefix is None or len(self._prefix.tokens) != len(order.prompt) + len(self.answer):
            tokens = pack(order.prompt) + pack(self.answer) if self.answer else order.prompt
            self._prefix = Prefix(tokens, order.cache_salt, reusable=not self.awaits_prompt_logprobs)
        return self._prefix
