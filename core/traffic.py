"""What a router saw of its clients. The autoscaler is fed these, live and in the simulator."""

from collections.abc import Sequence
from typing import NamedTuple


class Traffic(NamedTuple):
    seconds: float  # the time that it covers
    prompt_tokens: Sequence[int] = ()  # of each request that arrived
    cached_tokens: Sequence[int] = ()  # of each request that got its first token
    output_tokens: Sequence[int] = ()  # of each request that ended
    first_token_seconds: Sequence[float] = ()
    inter_token_seconds: Sequence[float] = ()  # the mean of each request that ended with two tokens or more
    rejected: int = 0  # for overload
    # These three are as they stood at the end.
    active: int = 0  # unfinished requests, held ones included
    held: int = 0  # requests that wait in the router for a replica
    held_tokens: int = 0  # their prompts
