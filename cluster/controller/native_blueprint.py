"""The native engine's blueprint."""

from collections.abc import Iterable
from dataclasses import dataclass

from crossfeed.cluster.controller.blueprint import ModelFacts, Sharing
from crossfeed.cluster.deployment import Deployment, GroupLayout
from crossfeed.cluster.router.tokenizer import Tokenizer
from crossfeed.core.capabilities import Capability
from crossfeed.core.errors import SetupError
from crossfeed.core.memory import Buffers, DeviceBudget, rank_buffers
from crossfeed.core.roles import Role
from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.core.state import StateLayout, choose_page_size
from crossfeed.models.checkpoint import Checkpoint, Location, fetch_config, fetch_weights
from crossfeed.models.checkpoint.hub import remember_revision
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.platform import PLATFORMS, Platform
from crossfeed.workers.native.host import NativeSettings

_SNAPSHOT_INTERVAL = 4096  # tokens; a multiple of every page size


@dataclass(frozen=True)
class GroupBlueprint:
    name: str
    role: Role
    ranks: int
    shares_experts: bool  # otherwise each rank holds the whole model, and steps alone
    rank_weight_bytes: int


@dataclass(frozen=True)
class NativeBlueprint:
    deployment: Deployment
    location: Location
    checkpoint: Checkpoint
    dtype: str
    state_layout: StateLayout
    max_context: int  # a small pool may lower it
    groups: tuple[GroupBlueprint, ...]

    @property
    def facts(self) -> ModelFacts:
        return ModelFacts(
            engine="native",
            model=self.location.model,
            commit=self.location.commit,
            dtype=self.dtype,
            folder=self.checkpoint.folder,
            vocab_size=self.checkpoint.config.vocab_size,
            eos_token_ids=tuple(self.checkpoint.eos_token_ids),
            max_context=self.max_context,
            capabilities=tuple(Capability),
        )

    def fetch(self) -> None:
        complete_checkpoint(self.checkpoint, self.location, self.deployment.revision)

    def host_settings(self, role: Role, kind: str) -> NativeSettings:
        limits = self.scheduler_limits(PLATFORMS[kind])
        return NativeSettings(self.location, kind, self.dtype, limits, self._group(role).shares_experts)

    def rank_weight_bytes(self, role: Role) -> int:
        return self._group(role).rank_weight_bytes

    def check_fit(self, sharing: Sharing) -> None:
        self._shared_budget(sharing)

    def size_pool(self, sharing: Sharing, free_when_loaded: int) -> int:
        return self.pool_pages(self._shared_budget(sharing), free_when_loaded)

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

    def buffers(self, limits: SchedulerLimits) -> Buffers:
        return rank_buffers(limits, self.state_layout, self.checkpoint.config.vocab_size)

    def budget(
        self, device: str, free_bytes: int, weight_bytes: Iterable[int], limits: SchedulerLimits
    ) -> DeviceBudget:
        """For the ranks on one device, given each one's weights. Refuses weights that cannot fit."""
        fraction = self.deployment.limits.memory_fraction
        budget = DeviceBudget(device, free_bytes, fraction, tuple(weight_bytes), self.buffers(limits))
        budget.check_weights_fit()
        return budget

    def pool_pages(self, budget: DeviceBudget, free_when_loaded: int) -> int:
        """The size of each rank's pool on that device. Refuses one that is too small."""
        layout, cap = self.state_layout, self.deployment.cache.max_tokens
        pages = budget.pages_per_rank(
            free_when_loaded, layout.page_bytes, layout.page_size, self.deployment.limits.max_context
        )
        return min(pages, cap // layout.page_size) if cap else pages

    def _shared_budget(self, sharing: Sharing) -> DeviceBudget:
        limits = self.scheduler_limits(PLATFORMS[sharing.kind])
        return self.budget(sharing.device, sharing.free_bytes, sharing.weight_bytes, limits)

    def _group(self, role: Role) -> GroupBlueprint:
        """A role that starts with no group may be given one later."""
        layout = getattr(self.deployment, role).model_copy(update={"groups": 1})
        known = [group for group in self.groups if group.role is role]
        return (known or _groups(role, layout, self.checkpoint, self.dtype))[0]


def draw_up(deployment: Deployment) -> NativeBlueprint:
    """Refuses what it can from the config alone, and only then fetches the weights and checks their headers."""
    blueprint = sketch(deployment)
    blueprint.fetch()
    return blueprint


def complete_checkpoint(
    checkpoint: Checkpoint, location: Location, revision: str | None, recheck: bool = False
) -> None:
    """Fetches the weights, unless the tokenizer is unusable. With `recheck`, cached ones are hashed too."""
    Tokenizer(checkpoint.folder)
    fetch_weights(location, recheck)
    checkpoint.verify()
    remember_revision(location, revision)


def sketch(deployment: Deployment) -> NativeBlueprint:
    """From the config alone."""
    location, folder = fetch_config(deployment.model, deployment.revision)
    checkpoint = Checkpoint(folder)
    dtype = checkpoint.natural_dtype if deployment.dtype == "auto" else deployment.dtype
    states = checkpoint.outline(dtype, group_sizes(checkpoint)[-1]).states  # the widest is the quickest
    page_size = choose_page_size(states, deployment.cache.page_size)
    return NativeBlueprint(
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


def group_sizes(checkpoint: Checkpoint) -> list[int]:
    """The numbers of ranks that the experts divide among, in rising order."""
    experts = checkpoint.config.experts if isinstance(checkpoint.config, ExpertsConfig) else 1
    return [ranks for ranks in range(1, experts + 1) if experts % ranks == 0]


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
