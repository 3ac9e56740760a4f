"""What a replica is asked to do, and what it reports."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import NamedTuple

import numpy as np

from crossfeed.core.errors import ErrorCode
from crossfeed.core.protocol.sampling import SamplingParams, check_token_ids


def pack(tokens: Sequence[int]) -> "array[int]":
    """A list is read token by token. An array or a protobuf field is copied whole."""
    return array("i", np.asarray(tokens, np.int32).tobytes())


def extremes(tokens: Sequence[int]) -> tuple[int, ...]:
    """The lowest and the highest, if there are any."""
    values = np.asarray(tokens)
    return (int(values.min()), int(values.max())) if len(values) else ()


def contains(tokens: Sequence[int], token: int) -> bool:
    return token in np.asarray(tokens)


class DisaggMode(StrEnum):
    """How much of a request one replica does."""

    WHOLE = "whole"
    PREFILL = "prefill"  # compute the prompt and one token, then hold the state for decode to pull
    DECODE = "decode"  # pull the prompt's state, then generate the rest


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"


def check_stop(sampling: SamplingParams, last_token: int, remaining_tokens: int) -> FinishReason | None:
    """Decides whether an output is finished, for engines and routers alike."""
    if last_token in sampling.stop_token_ids:
        return FinishReason.STOP
    return FinishReason.LENGTH if remaining_tokens <= 0 else None


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One attempt at a client's request. The two parts of a split attempt share its id."""

    id: int
    tokens: Sequence[int]  # the prompt, then what earlier attempts generated
    prompt_length: int
    sampling: SamplingParams
    disagg_mode: DisaggMode = DisaggMode.WHOLE
    priority: int = 0  # higher goes first
    cache_salt: bytes = b""  # prefixes are shared only among requests with the same
    borrow_below: int = 0  # if fewer tokens than this are cached here, a peer is asked for its prefix

    def check_vocabulary(self, vocab_size: int) -> None:
        check_token_ids("the prompt", extremes(self.tokens), vocab_size)
        self.sampling.check_vocabulary(vocab_size)


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first


class TokenOutput(NamedTuple):
    request_id: int
    token_id: int
    logprobs: Logprobs | None = None


class PromptLogprobs(NamedTuple):
    """For every prompt token after the first. Precedes the first token."""

    request_id: int
    logprobs: list[Logprobs]


class Admitted(NamedTuple):
    """The replica began to compute the prompt. Precedes the first token."""

    request_id: int
    cached_tokens: int


class KVTransferMessage(NamedTuple):
    """For the replica that does the request's other part. Only engines read the message."""

    request_id: int
    message: bytes


class Loan(NamedTuple):
    """Between a replica that lends a cached prefix and the one that borrows it, which gets it as a Handoff."""

    request_id: int
    message: bytes


class Transferred(NamedTuple):
    request_id: int
    byte_count: int
    seconds: float


class Finished(NamedTuple):
    request_id: int
    reason: FinishReason


class Failed(NamedTuple):
    request_id: int
    code: ErrorCode
    message: str


class NonFiniteLogits(NamedTuple):
    """The replica is about to fail, over what it computed for this request."""

    request_id: int


Notice = (
    PromptLogprobs | Admitted | KVTransferMessage | Loan | Transferred | Finished | Failed | NonFiniteLogits
)
Event = TokenOutput | Notice


class ReplicaLoad(NamedTuple):
    """A replica's occupancy, and its totals since it started."""

    running: int = 0
    waiting: int = 0
    pages_held: int = 0
    pages_cached: int = 0
    pages_free: int = 0
    prefill_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    kv_transfer_bytes: int = 0
    draft_tokens: int = 0  # that steps verified
    accepted_draft_tokens: int = 0
    host_pages_held: int = 0
    host_pages_cached: int = 0
    host_pages_free: int = 0
    tokens_from_host: int = 0
    tokens_from_peers: int = 0
    prefill_tokens_per_second: int = 0  # lately, while it computed long chunks; 0 if it has computed none


class CacheTier(IntEnum):
    """The nearest place in which a replica has a page."""

    NONE = 0
    DEVICE = 1
    HOST = 2


class KVEvent(NamedTuple):
    """A page that can now be found by its prefix, has moved, or is gone."""

    key: int  # see prefixes.cache_key
    tier: CacheTier


class EngineOutputs(NamedTuple):
    """What an engine reports at once. Each sequence is in the order in which it happened."""

    events: Sequence[Event] = ()
    load: ReplicaLoad | None = None  # None if it has not changed
    cache_changes: Sequence[KVEvent] = ()


class RouterLoad(NamedTuple):
    """The work that routers have given a replica. Each tells its own, and hears the sum of the others'."""

    requests: int = 0
    prompt_tokens: int = 0  # still to be computed
    suspects: int = 0  # requests that were there when another group was lost


class KVEvents(NamedTuple):
    """How a replica's prefix cache has changed since its last bulletin to this router."""

    number: int = 0  # counts the news that was not empty, so that a gap shows
    stored: Sequence[int] = ()  # now on the device
    dropped: Sequence[int] = ()
    snapshot: bool = False  # the cache has nothing but these
    in_host: Sequence[int] = ()  # now in host memory alone

    @classmethod
    def of(cls, number: int, tiers: Mapping[int, CacheTier], snapshot: bool = False) -> "KVEvents":
        keys: tuple[list[int], ...] = ([], [], [])
        for key, tier in tiers.items():
            keys[tier].append(key)
        return cls(number, keys[CacheTier.DEVICE], keys[CacheTier.NONE], snapshot, keys[CacheTier.HOST])

    @property
    def empty(self) -> bool:
        return not (self.stored or self.dropped or self.snapshot or self.in_host)


class ReplicaUpdate(NamedTuple):
    """What a replica tells one router at once."""

    events: Sequence[Event] = ()
    load: ReplicaLoad = ReplicaLoad()
    others: RouterLoad = RouterLoad()
    cache: KVEvents | None = None


class Cancel(NamedTuple):
    request_id: int


class ResendCache(NamedTuple):
    """Asks for a snapshot."""


Command = EngineRequest | KVTransferMessage | Loan | Cancel | ResendCache
