"""What a replica reports to its routers."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple

from crossfeed.core.errors import ErrorCode


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first

    def pack(self) -> bytes:
        """[chosen | top logprobs | top ids] in float32, which holds any id."""
        values, ids = [value for _, value in self.top], [token for token, _ in self.top]
        return array("f", [self.chosen, *values, *ids]).tobytes()

    @classmethod
    def unpack(cls, row: Sequence[float], count: int) -> "Logprobs":
        """Reads a row laid out as by `pack`, and keeps its `count` likeliest tokens."""
        ids = row[1 + len(row) // 2 :][:count]
        return cls(row[0], list(zip(map(int, ids), row[1:], strict=False)))


@dataclass
class PackedLogprobs(Sequence[Logprobs]):
    """Logprobs that are unpacked only when read.

    A prompt may have half a million. To make objects of them would pause every stream of a replica or a router.
    """

    rows: Sequence[bytes]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return PackedLogprobs(self.rows[index])
        row = array("f", self.rows[index])
        return Logprobs.unpack(row, len(row))


class TokenOutput(NamedTuple):
    request_id: int
    token_id: int
    logprobs: Logprobs | None = None


class PromptLogprobs(NamedTuple):
    """The logprobs of every prompt token after the first. Precedes the first token."""

    request_id: int
    logprobs: PackedLogprobs


class Admitted(NamedTuple):
    """The replica began to compute the prompt. Precedes the first token."""

    request_id: int
    cached_tokens: int


class KVTransferMessage(NamedTuple):
    """From one end of a request's KV transfer to the other: a handoff, or the fetch of a peer's prefix.

    The router relays it unchanged, so it is both an event and a command. Only engines read the payload.
    """

    request_id: int
    payload: bytes
    opens: bool = False  # its addressee has no such request, and holds KV for the id until a Cancel


class Transferred(NamedTuple):
    """Decode has the prompt's KV, and knows that prefill held it until then."""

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
    """This request's logits were not finite, so the replica is about to fail."""

    request_id: int


Notice = PromptLogprobs | Admitted | KVTransferMessage | Transferred | Finished | Failed | NonFiniteLogits
Event = TokenOutput | Notice


class ReplicaLoad(NamedTuple):
    """A replica's queue and KV cache usage, and its totals since it started."""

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
    prefill_tokens_per_second: int = 0  # over recent long chunks; 0 if there were none
    graph_steps: int = 0  # that replayed a CUDA graph
    eager_steps: int = 0


class CacheTier(IntEnum):
    """The fastest tier of the prefix cache that holds a page."""

    NONE = 0
    DEVICE = 1
    HOST = 2


class KVEvent(NamedTuple):
    """A page entered the prefix cache, changed tier, or was evicted."""

    key: int  # see page_hash.cache_key
    tier: CacheTier


class EngineOutputs(NamedTuple):
    """One report from an engine to its server. Events are in order, and so are cache changes."""

    events: Sequence[Event] = ()
    load: ReplicaLoad | None = None  # None if it has not changed
    cache_changes: Sequence[KVEvent] = ()
    can_wait: bool = (
        False  # no client waits for it, and the engine needs the GIL to start work on an idle device
    )


class RouterLoad(NamedTuple):
    """The work that routers have given a replica. Each router sends its own, and receives the sum of the others'."""

    requests: int = 0
    prompt_tokens: int = 0  # still to be computed
    poison_candidates: int = 0  # requests that were running on another group when it was lost


class KVEvents(NamedTuple):
    """How a replica's prefix cache has changed since its last update to this router."""

    sequence_number: int = 0  # counts the batches that were not empty, so that a gap shows
    stored: Sequence[int] = ()  # now on the device
    removed: Sequence[int] = ()
    snapshot: bool = False  # the cache has nothing but these keys
    offloaded: Sequence[int] = ()  # now in host memory alone

    @classmethod
    def of(cls, sequence_number: int, tiers: Mapping[int, CacheTier], snapshot: bool = False) -> "KVEvents":
        keys: tuple[list[int], ...] = ([], [], [])
        for key, tier in tiers.items():
            keys[tier].append(key)
        return cls(
            sequence_number, keys[CacheTier.DEVICE], keys[CacheTier.NONE], snapshot, keys[CacheTier.HOST]
        )

    @property
    def empty(self) -> bool:
        return not (self.stored or self.removed or self.snapshot or self.offloaded)


class ReplicaUpdate(NamedTuple):
    """One message on a replica's stream to a router."""

    events: Sequence[Event] = ()
    load: ReplicaLoad = ReplicaLoad()
    other_routers: RouterLoad = RouterLoad()
    kv_events: KVEvents | None = None
