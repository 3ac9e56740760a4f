"""The `router`, `failures`, `rollout` and `placement` sections."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from crossfeed.cluster.deployment.fields import (
    ANY_CASE,
    Bandwidth,
    Duration,
    PositiveDuration,
    Section,
    SectionConflict,
)
from crossfeed.core.protocol.roles import Role

DEFAULT_PREFILL_BACKLOG = 32768


class FailuresSection(Section):
    timeout: Annotated[Duration, Field(ge=1)] = Field(
        default=4.0, description="A rank that sends no heartbeat this long has failed."
    )
    step_timeout: PositiveDuration = Field(
        default=300.0, description="A live rank whose step takes this long has failed."
    )
    transfer_timeout: PositiveDuration = Field(
        default=10.0, description="A KV transfer that stalls this long is aborted."
    )
    start_timeout: PositiveDuration = Field(
        default=3600.0, description="A placed group fails if its start makes no progress this long."
    )
    max_backoff: Duration = Field(
        default=60.0, description="Maximum backoff before a failing group is restarted."
    )
    slow_link: Bandwidth = Field(default=1e9, description="`status` warns of a KV link that is slower.")
    straggler_slowdown: Annotated[float, Field(ge=1.5, allow_inf_nan=False)] | None = Field(
        default=3.0,
        description="A rank this many times slower than its load explains is a straggler. Null: no detection.",
    )
    straggler_timeout: PositiveDuration | None = Field(
        default=300.0, description="A straggler's group is replaced after this long. Null: never."
    )


class RolloutSection(Section):
    max_surge: int = Field(default=1, ge=0, description="Groups that a role may have above its number.")
    max_unavailable: int = Field(default=0, ge=0, description="Ready groups that a role may lack.")
    max_failures: int = Field(
        default=2, ge=1, description="When this many new groups have failed, the change is reverted."
    )
    drain_timeout: PositiveDuration = Field(
        default=600.0, description="A draining group stops after this long, and its streams fail over."
    )

    @model_validator(mode="after")
    def _can_replace_groups(self) -> Self:
        if not self.max_surge and not self.max_unavailable:
            raise SectionConflict(
                "max_surge", "is 0, and so is max_unavailable: no group could ever be replaced"
            )
        return self


class PlacementSection(Section):
    timeout: PositiveDuration = Field(
        default=600.0, description="How long Ray may take to place a group, node autoscaling included."
    )
    devices_per_rank: Annotated[float, Field(ge=0.001, allow_inf_nan=False)] | None = Field(
        default=None,
        description="A rank's Ray resources: a fraction of a GPU, or on the CPU a number of cores.",
    )


class RouterSection(Section):
    remote_prefill: Annotated[Literal["auto", "always", "never"], ANY_CASE] = Field(
        default="auto", description="When to use disaggregated prefill, rather than prefill on decode."
    )
    local_prefill_tokens: int = Field(
        default=256,
        ge=0,
        description="With `auto`, a partly cached prompt is prefilled on decode if at most this many tokens remain.",
    )
    max_prefill_backlog: NonNegativeInt | None = Field(
        default=None,
        description="With `auto`, a prompt is prefilled on decode if it would queue behind more tokens than this. "
        f"Null: by the targets under the `slo` policy, and otherwise {DEFAULT_PREFILL_BACKLOG}.",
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
    def spill_tokens(self) -> float:
        """The backlog of a prefill replica above which prompts spill to decode."""
        if self.remote_prefill != "auto":
            return math.inf
        return DEFAULT_PREFILL_BACKLOG if self.max_prefill_backlog is None else self.max_prefill_backlog

    def with_default_backlog(self, tokens: int | None) -> Self:
        """Fills in `max_prefill_backlog`, unless it is set."""
        is_set = self.max_prefill_backlog is not None
        return self if is_set else self.model_copy(update={"max_prefill_backlog": tokens})

    @property
    def required_roles(self) -> tuple[Role, ...]:
        """The roles that must each have a group before a new request can be served."""
        return tuple(Role) if self.remote_prefill == "always" else (Role.DECODE,)
