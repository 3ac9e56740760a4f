"""A request as the router's policy sees it: one choice, and its current attempt."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.cluster.router.policy.replica_registry import GroupEntry, ReplicaEntry
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.events import FinishReason, Logprobs
from crossfeed.core.protocol.request import check_stop, pack
from crossfeed.core.protocol.roles import Capability
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.protocol.tenant import DEFAULT_TENANT, Tenant
from crossfeed.core.scheduler.fair_queue import TenantAccount
from crossfeed.proto.inference_pb2 import Route


class TokenDelta(NamedTuple):
    """A request's tokens since its last delta. Only the last delta may be empty."""

    token_ids: list[int]
    logprobs: list[Logprobs]  # one per token, or none if the request did not ask
    finish: FinishReason | None  # after STOP, the output's last token is the stop token
    child_index: int = 0


class TTFTBreakdown(NamedTuple):
    """Where the time before a request's first token went, in seconds."""

    queue: float = 0.0  # in the router and on the replica, lost attempts included
    prefill: float = 0.0
    # From the end of prefill until decode held the KV. If prefill gives the first token, this follows it.
    transfer: float = 0.0


class AttemptStatus(IntEnum):
    SUBMITTED = 0
    PREFILLING = 1  # the replica has admitted it
    PREFILLED = 2  # it has one token
    DECODING = 3  # it has two, which shows that decoding works


@dataclass(slots=True, eq=False)
class Attempt:
    """One try at a ChildRequest, from the tokens so far. Each of its replicas runs an EngineRequest with its id."""

    id: int
    prefix: Prefix
    max_tokens: int
    prefill: ReplicaEntry | None = None  # until decode has the KV
    decode: ReplicaEntry | None = None  # or the colocated replica
    prefix_peer: ReplicaEntry | None = None  # which sends a cached prefix, until the prompt is admitted
    status: AttemptStatus = AttemptStatus.SUBMITTED
    admitted_at: float | None = None
    handoff_at: float | None = None  # when prefill gave its token, until the transfer ends
    offered_at: float = 0.0  # of prefill's latest message. Some engines leave the first token to decode
    non_finite_logits: bool = False
    # What it adds to the load of `first_replica`:
    pending_tokens: int = 0  # of the prompt, still to be computed
    poison_candidate: bool = False
    isolated: bool = False

    @property
    def first_replica(self) -> ReplicaEntry:
        replica = self.prefill or self.decode
        assert replica
        return replica

    @property
    def replicas(self) -> list[ReplicaEntry]:
        return [replica for replica in (self.prefill, self.decode) if replica]

    @property
    def computing_on(self) -> ReplicaEntry | None:
        """None during the KV transfer."""
        if self.prefill:
            return self.prefill if self.status < AttemptStatus.PREFILLED else None
        return self.decode

    def uses(self, group: GroupEntry) -> bool:
        return any(
            replica and replica.group is group for replica in (self.prefill, self.decode, self.prefix_peer)
        )


@dataclass(slots=True, eq=False)
class ChildRequest:
    """One choice to generate. It keeps its tokens, so a lost or moved attempt is simply made again from there.

    Once added, it is on replicas (`attempt`), in the queue (`queued_at`), over (`outcome`), or else paused.
    """

    model_id: str
    prompt: Sequence[int] = field(repr=False)
    sampling: SamplingParams
    # A resumed request begins with what another router sent. That counts towards max_tokens, and is not sent again.
    output_ids: list[int] = field(default_factory=list, repr=False)
    priority: int = 0  # higher goes first
    deadline: float | None = None  # for the whole output, on the clock of time.monotonic
    cache_salt: bytes = b""
    request_id: str = ""  # its parent's, for logs
    index: int = 0  # in its parent
    seeded: bool = True  # whether the client gave the seed, so a new attempt must sample the same tokens
    siblings: Sequence["ChildRequest"] = field(default=(), repr=False)  # its parent's children
    tenant: Tenant = DEFAULT_TENANT

    # Scheduling.
    id: int = 0  # of its current or next attempt
    sort_key: tuple[int, int] = (0, 0)  # within its tenant, the lowest leaves the queue first
    level: int = field(init=False)  # its priority against other tenants
    account: TenantAccount = field(default_factory=TenantAccount, repr=False)
    num_charged: int = field(init=False)  # of `output_ids`
    missing_to_resume: Set[Capability] = frozenset()  # what its engine lacks
    attempt: Attempt | None = None
    num_attempts: int = 0
    queued_at: float | None = None
    outcome: FinishReason | RequestError | None = None
    max_tokens: int = field(init=False)  # for a new attempt: fewer if the context has shrunk

    # Output.
    num_resumed: int = field(init=False)  # of `output_ids`
    num_read: int = field(init=False)
    logprobs: list[Logprobs] = field(default_factory=list, repr=False)  # of the unread tokens
    prompt_logprobs: Sequence[Logprobs] = field(default=(), repr=False)  # known by the first token
    wake_reader: Callable[[], None] | None = None  # the dispatcher's, until its reader has left

    # Statistics.
    added_at: float = 0.0
    first_token_at: float | None = None
    last_token_at: float = 0.0
    ttft: TTFTBreakdown = field(default_factory=TTFTBreakdown)
    cached_tokens: int | None = None  # the first attempt's hit, since a later one may find what that computed
    prefill_replica: str = ""
    decode_replica: str = ""
    transfer_bytes: int = 0
    transfer_seconds: float = 0.0
    failovers: int = 0

    # Failures since it last decoded.
    retries: int = 0  # after failed transfers, and other failures that cost no group
    failed_prefill: str = ""  # the group of the last failed transfer
    lost_groups: int = 0  # while they computed it. This and the next three are poison_requests.py's
    lost_at: float = 0.0
    needs_isolation: bool = False
    needs_colocation: bool = False

    _prefix: Prefix | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.max_tokens = self.sampling.max_tokens
        self.num_resumed = self.num_read = self.num_charged = len(self.output_ids)
        self.level = self.tenant.level(self.priority)

    @property
    def has_token(self) -> bool:
        return bool(self.output_ids)

    @property
    def is_bound_to_model(self) -> bool:
        """Whether its call has a token from these weights, so that it cannot start again on others."""
        return any(request.has_token for request in (self, *self.siblings))

    @property
    def num_generated(self) -> int:
        return len(self.output_ids) - self.num_resumed

    @property
    def num_unread(self) -> int:
        return len(self.output_ids) - self.num_read

    @property
    def is_open(self) -> bool:
        return self.wake_reader is not None

    @property
    def is_paused(self) -> bool:
        return self.attempt is None and self.queued_at is None and self.outcome is None

    @property
    def can_restart(self) -> bool:
        return not (self.missing_to_resume and self.has_token)

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.has_token

    @property
    def needed_to_start(self) -> set[Capability]:
        """What an engine must have, or the router refuses the request."""
        used = {
            Capability.GRAMMAR: bool(self.sampling.grammar),
            Capability.PROMPT_LOGPROBS: self.sampling.prompt_logprobs is not None,
        }
        return {capability for capability, needed in used.items() if needed}

    @property
    def needed_to_resume(self) -> set[Capability]:
        """What an engine must have to go on from a partial output, as after a handoff or a failover."""
        sampling = self.sampling
        used = {
            Capability.RESUME_GRAMMAR: bool(sampling.grammar),
            Capability.RESUME_PENALTIES: bool(sampling.presence_penalty or sampling.frequency_penalty),
            Capability.RESUME_SEED: self.seeded and not sampling.greedy,
        }
        return {capability for capability, needed in used.items() if needed}

    @property
    def route(self) -> Route:
        return Route(
            prefill_replica=self.prefill_replica,
            decode_replica=self.decode_replica,
            kv_transfer_bytes=self.transfer_bytes,
            kv_transfer_seconds=self.transfer_seconds,
            queue_seconds=self.ttft.queue,
            prefill_seconds=self.ttft.prefill,
            failovers=self.failovers,
        )

    def check_stop(self) -> FinishReason | None:
        """Whether the output is finished. A replica may be lost between the last token and saying so."""
        if not self.has_token:
            return None
        return check_stop(self.sampling, self.output_ids[-1], self.max_tokens - len(self.output_ids))

    def charge_output(self) -> None:
        """Charges its tenant for the tokens since the last call, which keeps that off the path of each token."""
        self.account.charge(len(self.output_ids) - self.num_charged)
        self.num_charged = len(self.output_ids)

    def fit_context(self, max_context: int) -> None:
        self.max_tokens = min(self.sampling.max_tokens, max(max_context - len(self.prompt), 1))

    def prefix(self) -> Prefix:
        """The tokens from which the next attempt would start."""
        if self._prefix is None or len(self._prefix.tokens) != len(self.prompt) + len(self.output_ids):
            tokens = pack(self.prompt) + pack(self.output_ids) if self.has_token else self.prompt
            self._prefix = Prefix(tokens, self.cache_salt, reusable=not self.awaits_prompt_logprobs)
        return self._prefix

    def take_delta(self) -> TokenDelta:
        token_ids, self.num_read = self.output_ids[self.num_read :], len(self.output_ids)
        logprobs, self.logprobs = self.logprobs, []
        finish = self.outcome if isinstance(self.outcome, FinishReason) else None
        return TokenDelta(token_ids, logprobs, finish, self.index)
