"""The `router` section."""

from typing import Annotated, Literal

from pydantic import Field

from crossfeed.cluster.deployment.section import ANY_CASE, Section
from crossfeed.cluster.deployment.units import Duration


class RouterSection(Section):
    remote_prefill: Annotated[Literal["auto", "always", "never"], ANY_CASE] = Field(
        default="auto", description="Whether a prompt is computed on a prefill group or where it is decoded"
    )
    local_prefill_tokens: int = Field(
        default=256,
        ge=0,
        description="With `auto`, decode computes a partly cached prompt if at most this many tokens remain",
    )
    max_prefill_backlog: int = Field(
        default=32768,
        ge=0,
        description="With `auto`, decode helps out once a prompt would wait behind more tokens than this",
    )
    peer_pull: Annotated[Literal["auto", "always", "never"], ANY_CASE] | None = Field(
        default=None,
        description="Whether a replica pulls a prefix that a peer has. Null: `auto` with cache.host_memory",
    )
    max_queued: int = Field(
        default=1024, ge=0, description="The most requests that wait in one router. More are refused"
    )
    max_wait: Annotated[Duration, Field(gt=0)] = Field(
        default=600.0, description="For how long a request without a deadline may wait for a replica"
    )
