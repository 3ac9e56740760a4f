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
