"""A client's request, as routing sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from crossfeed.core.protocol.roles import Capability
from crossfeed.core.protocol.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class ChildRequest:
    """One answer to generate. It may take several attempts, each a `core.request.Request`."""

    model_id: str
    prompt: Sequence[int]
    sampling: SamplingParams
    # What another router already sent. It counts towards max_tokens, and is not sent again.
    answer: Sequence[int] = ()
    priority: int = 0  # higher goes first
    deadline: float | None = None  # for the whole answer, on the clock of time.monotonic
    cache_salt: bytes = b""
    request_id: str = ""  # for logs
    seeded: bool = True  # false if the client left the seed to us, so that any noise will do
    bound: bool = False  # to these weights even before its first token, since the client's call has others

    @property
    def needs_to_start(self) -> set[Capability]:
        asked = {
            Capability.GRAMMAR: bool(self.sampling.grammar),
            Capability.PROMPT_LOGPROBS: self.sampling.prompt_logprobs is not None,
        }
        return {capability for capability, needed in asked.items() if needed}

    @property
    def needs_to_resume(self) -> set[Capability]:
        """What an engine must have to go on from a part of the answer, as after a handoff or a failure."""
        sampling = self.sampling
        asked = {
            Capability.RESUME_GRAMMAR: bool(sampling.grammar),
            Capability.RESUME_PENALTIES: bool(sampling.presence_penalty or sampling.frequency_penalty),
            Capability.RESUME_SEED: self.seeded and not sampling.greedy,
        }
        return {capability for capability, needed in asked.items() if needed}


class TTFTBreakdown(NamedTuple):
    """Where the time before a request's first token went, in seconds."""

    queue: float = 0.0  # in the router and on the replica, lost attempts included
    prefill: float = 0.0
    # From the end of prefill until decode held the state. If prefill gives the first token, this follows it.
    transfer: float = 0.0
