"""What a group is for, and where it is in its life."""

from enum import StrEnum


class Role(StrEnum):
    """A role decides only which parts of requests the routers send. Every group can do all of them."""

    PREFILL = "prefill"
    DECODE = "decode"


class GroupState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"  # gets no new requests, and routers move what it has
    FAILED = "failed"


def replica_name(group: str, index: int) -> str:
    return f"{group}/{index}"


class Capability(StrEnum):
    GRAMMAR = "grammar"
    PROMPT_LOGPROBS = "prompt_logprobs"
    # A request whose tokens already hold part of the answer goes on as if it had never stopped:
    RESUME_GRAMMAR = "resume_grammar"
    RESUME_PENALTIES = "resume_penalties"  # presence and frequency, which count the answer alone
    RESUME_SEED = "resume_seed"  # with the noise that it would have had
    SWITCH_ROLE = "switch_role"
