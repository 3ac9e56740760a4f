"""Everything that can be settled about a deployment before a process is started for it."""

import logging
from dataclasses import dataclass

from crossfeed.cluster.deployment import Deployment, GroupLayout
from crossfeed.cluster.router.tokenizer import Tokenizer
from crossfeed.core.errors import SetupError
from crossfeed.core.roles import Role
from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.core.state import StateLayout, choose_page_size
from crossfeed.models.checkpoint import Checkpoint, Location, fetch_config, fetch_weights
from crossfeed.models.platform import Platform

log = logging.getLogger(__name__)

_SNAPSHOT_INTERVAL = 4096  # tokens; a multiple of every page size


@dataclass(frozen=True)
class GroupBlueprint:
    name: str
    role: Role
    ranks: int
    shares_experts: bool  # otherwise each rank holds the whole model, and steps alone
    rank_weight_bytes: int


@dataclass(frozen=True)
class Blueprint:
    deployment: Deployment
    location: Location
    checkpoint: Checkpoint
    dtype: str
    state_layout: StateLayout
    max_context: int  # a small pool may lower it
    groups: tuple[GroupBlueprint, ...]

    def scheduler_limits(self, platform: Platform) -> SchedulerLimits:
        limits, cache = self.deployment.limits, self.deployment.cache
        return SchedulerLimits(
            page_size=self.state_layout.page_size,
            max_context=self.max_context,
            max_running=limits.max_running or platform.default_max_running,
            max_step_tokens=limits.max_step_tokens or platform.default_max_step_tokens,
            prefix_caching=cache.prefix_caching,
            snapshot_interval=_SNAPSHOT_INTERVAL if self.state_layout.ring_bytes else None,
        )


def draw_up(deployment: Deployment) -> Blueprint:
    """Refuses what it can from the config alone, and only then fetches the weights and checks their headers."""
    location, folder = fetch_config(deployment.model, deployment.revision)
    checkpoint = Checkpoint(folder)
    dtype = checkpoint.natural_dtype if deployment.dtype == "auto" else deployment.dtype
    states = checkpoint.outline(dtype, ranks=1).states
    page_size = choose_page_size(states, deployment.cache.page_size)
    blueprint = Blueprint(
        deployment,
        location,
        checkpoint,
        dtype,
        StateLayout(states, page_size),
        _max_context(deployment, checkpoint.config.max_position_embeddings, page_size),
        groups=(
            *_groups(Role.PREFILL, deployment.prefill, checkpoint, dtype),
            *_groups(Role.DECODE, deployment.decode, checkpoint, dtype),
        ),
    )
    Tokenizer(folder)
    if location.commit:
        log.info("Fetching the weights of %s at %s", location.model, location.commit[:12])
    fetch_weights(location)
    checkpoint.verify()
    return blueprint


def _groups(role: Role, layout: GroupLayout, checkpoint: Checkpoint, dtype: str) -> list[GroupBlueprint]:
    if not layout.groups:
        return []
    try:
        outline = checkpoint.outline(dtype, layout.ranks)
    except SetupError as error:
        raise SetupError(f"{role}.ranks: {error}") from None
    shares_experts = layout.ranks > 1 and bool(outline.expert_services)
    return [
        GroupBlueprint(f"{role}-{index}", role, layout.ranks, shares_experts, outline.weight_bytes)
        for index in range(layout.groups)
    ]


def _max_context(deployment: Deployment, trained_context: int, page_size: int) -> int:
    asked, cache = deployment.limits.max_context, deployment.cache
    bounds = {"the model's max_position_embeddings": trained_context}
    if cache.max_tokens is not None:
        if cache.max_tokens < page_size:
            raise SetupError(f"cache.max_tokens ({cache.max_tokens}) is less than one page ({page_size})")
        bounds["cache.max_tokens, in whole pages"] = cache.max_tokens // page_size * page_size
    for name, bound in bounds.items():
        if asked and asked > bound:
            raise SetupError(f"limits.max_context ({asked}) is more than {name} ({bound})")
    return asked or min(bounds.values())
