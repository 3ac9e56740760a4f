"""The commands that a router sends to a replica."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from crossfeed.core.protocol.events import Admitted as Admitted
from crossfeed.core.protocol.events import CacheTier as CacheTier
from crossfeed.core.protocol.events import EngineOutputs as EngineOutputs
from crossfeed.core.protocol.events import Event as Event
from crossfeed.core.protocol.events import Failed as Failed
from crossfeed.core.protocol.events import Finished as Finished
from crossfeed.core.protocol.events import FinishReason as FinishReason
from crossfeed.core.protocol.events import KVEvent as KVEvent
from crossfeed.core.protocol.events import KVEvents as KVEvents
from crossfeed.core.protocol.events import KVTransferMessage as KVTransferMessage
from crossfeed.core.protocol.events import Logprobs as Logprobs
from crossfeed.core.protocol.events import NonFiniteLogits as NonFiniteLogits
from crossfeed.core.protocol.events import PromptLogprobs as PromptLogprobs
from crossfeed.core.protocol.events import ReplicaLoad as ReplicaLoad
from crossfeed.core.protocol.events import ReplicaUpdate as ReplicaUpdate
from crossfeed.core.protocol.events import RouterLoad as RouterLoad
from crossfeed.core.protocol.events import TokenOutput as TokenOutput
from crossfeed.core.protocol.events import Transferred as Transferred
from crossfeed.core.protocol.sampling import SamplingParams, check_token_ids
from crossfeed.core.protocol.tenant import DEFAULT_TENANT, Tenant


def pack(tokens: Sequence[int]) -> "array[int]":
    """Token ids as int32. A list is read token by token; an array or a protobuf field is copied whole."""
    return array("i", np.asarray(tokens, np.int32).tobytes())


def extremes(tokens: Sequence[int]) -> tuple[int, ...]:
    """The min and max token id, or nothing if there are no tokens."""
    values = np.asarray(tokens)
    return (int(values.min()), int(values.max())) if len(values) else ()


def contains(tokens: Sequence[int], token: int) -> bool:
    return token in np.asarray(tokens)


class DisaggMode(StrEnum):
    """A replica's role in one request, under prefill/decode disaggregation."""

    WHOLE = "whole"  # colocated: prefill and decode on this replica
    PREFILL = "prefill"  # compute the prompt and one token, then hold the KV for decode to pull
    DECODE = "decode"  # pull the prompt's KV, then generate the rest


def check_stop(sampling: SamplingParams, last_token: int, remaining_tokens: int) -> FinishReason | None:
    """Checks stop tokens and length, for the native engine and the router. `OutputProcessor` finds stop strings."""
    if last_token in sampling.stop_token_ids:
        return FinishReason.STOP
    return FinishReason.LENGTH if remaining_tokens <= 0 else None


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One replica's part of an attempt: prefill, decode or both. The parts share the attempt's id."""

    id: int
    tokens: Sequence[int]  # the prompt, then what earlier attempts generated
    prompt_length: int
    sampling: SamplingParams
    disagg_mode: DisaggMode = DisaggMode.WHOLE
    priority: int = 0  # higher goes first
    cache_salt: bytes = b""  # prefixes are shared only among requests with the same salt
    peer_fetch_below: int = 0  # if fewer tokens than this are cached here, the prefix is fetched from a peer
    tenant: Tenant = DEFAULT_TENANT

    def check_vocabulary(self, vocab_size: int) -> None:
        check_token_ids("the prompt", extremes(self.tokens), vocab_size)
        self.sampling.check_vocabulary(vocab_size)


class Cancel(NamedTuple):
    request_id: int


class ResendCache(NamedTuple):
    """Asks for a KVEvents snapshot, after a gap in the sequence numbers."""


Command = EngineRequest | KVTransferMessage | Cancel | ResendCache
