"""The `router` section."""

from typing import Annotated, Literal

from pydantic import Field

from crossfeed.cluster.deployment.fields import ANY_CASE, Duration, Section
from crossfeed.core.protocol.roles import Role


class RouterSection(Section):
    remote_prefill: Annotated[Literal["auto", "always", "never"], ANY_CASE] = Field(
        default="auto", description="When to use disaggregated prefill, rather than prefill on decode."
    )
    local_prefill_tokens: int = Field(
        default=256,
        ge=0,
        description="With `auto`, a partly cached prompt is prefilled on decode if at most this many tokens remain.",
    )
    max_prefill_backlog: int = Field(
        default=32768,
        ge=0,
        description="With `auto`, a prompt is prefilled on decode if it would queue behind more tokens than this.",
    )
    peer_pull: Annotated[Literal["auto", "always", "never"], ANY_CASE] | None = Field(
        default=None,
        description="When to fetch a prefix from a peer's KV cache. Null: `auto` with cache.host_memory.",
    )
    max_queued: int = Field(
        default=1024, ge=0, description="Maximum queued requests in one router. More are refused."
    )
    max_wait: Annotated[Duration, Field(gt=0)] = Field(
        default=600.0, description="How long a request without a deadline may wait for a replica."
    )

    @property
    def required_roles(self) -> tuple[Role, ...]:
        """The roles that must each have a group before a new request can be served."""
        return tuple(Role) if self.remote_prefill == "always" else (Role.DECODE,)
