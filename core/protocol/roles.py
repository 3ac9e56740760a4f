"""A group's role and state, and its engine's capabilities."""

from enum import StrEnum


class Role(StrEnum):
    """A group's side of prefill/decode disaggregation. It affects only routing: every group can do both."""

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
    """A feature that an engine may lack. The router and the controller refuse or avoid what needs it."""

    GRAMMAR = "grammar"
    PROMPT_LOGPROBS = "prompt_logprobs"
    # A request whose tokens already hold part of its output continues as if it had never stopped:
    RESUME_GRAMMAR = "resume_grammar"
    RESUME_PENALTIES = "resume_penalties"  # presence and frequency, which count only output tokens
    RESUME_SEED = "resume_seed"  # with the same sampling noise
    SWITCH_ROLE = "switch_role"
