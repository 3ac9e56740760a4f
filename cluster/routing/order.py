"""A client's request, as routing sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from crossfeed.core.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class Order:
    """One answer to generate. It may take several attempts, each a `core.request.Request`."""

    model_id: str
    prompt: list[int]
    sampling: SamplingParams
    # What another router already sent. It counts towards max_tokens, and is not sent again.
    answer: Sequence[int] = ()
    priority: int = 0  # higher goes first
    deadline: float | None = None  # for the whole answer, on the clock of time.monotonic
    cache_salt: bytes = b""
    request_id: str = ""  # for logs


class FirstToken(NamedTuple):
    """Where the time before a request's first token went, in seconds."""

    queue: float = 0.0  # in the router and on the replica, lost attempts included
    prefill: float = 0.0
    # The first token comes from prefill, so this follows it: until decode held the prompt's state.
    transfer: float = 0.0
