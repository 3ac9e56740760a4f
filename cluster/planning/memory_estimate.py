"""Estimates a deployment's GPU memory by `serve`'s own arithmetic, with working memory estimated, not measured.

The dataclasses' fields are the keys of `crossfeed check --json`, and so are public.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from crossfeed.cluster.deployment import GroupLayout
from crossfeed.cluster.planning.gpu_support import (
    ALL_LIBRARIES,
    check_architecture,
    check_group,
    expected_choice,
)
from crossfeed.cluster.planning.gpus import Gpu
from crossfeed.cluster.planning.memory_budget import DeviceBudget, rank_buffers
from crossfeed.cluster.planning.native_spec import NativeEngineSpec
from crossfeed.cluster.planning.working_memory import activation_bytes, graph_bytes
from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.cpu_offload import size_host_tier
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import AllToAllBackend
from crossfeed.core.protocol.roles import Role
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import max_bucket
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.model import LoadedModel
from crossfeed.models.parallel.all_to_all import DispatchConfig
from crossfeed.models.parallel.expert_group import dispatch_config
from crossfeed.models.platform import CPU, CUDA

_MIN_SUGGESTED_STEP_TOKENS = 512
_SUGGESTED_DEGREES = (2, 4, 8)  # of TP and of PP
_SAMPLING_BYTES_PER_LOGIT = 32  # copies in float32, for penalties and logprobs


def expected_buffer_bytes(wanted: AllToAllBackend, dispatch: DispatchConfig, ranks: int, gpu: Gpu) -> int:
    """Returns DeepEP's or MoRI's buffer size. Either version of DeepEP may be the one that is installed."""
    newest = expected_choice(wanted, dispatch, ranks, gpu, ALL_LIBRARIES).buffer_bytes
    return newest and max(newest, expected_choice("auto", dispatch, ranks, gpu, ["deepep 1"]).buffer_bytes)


@dataclass(frozen=True)
class RankMemory:
    """The memory of one rank, alone on its device. Under PP, it is the stage with the smallest KV cache."""

    weight_bytes: int
    ring_bytes: int
    sampler_bytes: int
    page_table_bytes: int
    estimated_working_bytes: int
    all_to_all_bytes: int | None = None  # DeepEP's or MoRI's buffers. None without a GPU
    estimated_graph_bytes: int | None = None  # None without a GPU
    kv_bytes: int | None = None  # None without a GPU, or if the rank does not fit it
    kv_tokens: int | None = None
    problem: str | None = None
    host_bytes: int = 0  # cache.host_memory, which is not on the device
    host_tokens: int = 0


@dataclass(frozen=True)
class RoleEstimate:
    role: str
    groups: int
    ranks: int
    tensor_parallel: int
    pipeline_parallel: int
    context_parallel: int
    each_rank: RankMemory
    max_running: int
    max_step_tokens: int


@dataclass(frozen=True)
class SuggestedLayout:
    ranks: int
    tensor_parallel: int
    pipeline_parallel: int
    max_step_tokens: int
    kv_tokens: int


@dataclass(frozen=True)
class MemoryEstimate:
    model: str
    engine: str
    dtype: str
    kv_bytes_per_token: int
    max_context: int
    max_running: int  # these two are the larger of the roles'
    max_step_tokens: int
    gpu: str | None
    gpu_usable_bytes: int | None
    roles: list[RoleEstimate]
    fits: bool | None  # None without a GPU
    smallest_layout: SuggestedLayout | None  # for the first role that does not fit, if another layout does


def estimate_memory(spec: NativeEngineSpec, gpu: Gpu | None) -> MemoryEstimate:
    deployment = spec.deployment
    if gpu and deployment.device == "cpu":
        raise SetupError(f"--gpu {gpu.name} was given, but the deployment's device is cpu")
    platform = CPU if deployment.device == "cpu" else CUDA
    limits = {role: spec.scheduler_limits(role, platform) for role in Role}
    sections = {role: section for role in Role if (section := deployment.section(role)).groups}
    groups = {role: GroupEstimator(spec, section) for role, section in sections.items()}
    if gpu:
        check_architecture(spec, gpu)
        for role, group in groups.items():
            check_group(deployment, role, group.dispatch(limits[role]), gpu)
    roles = [
        RoleEstimate(
            role.value,
            section.groups,
            section.ranks,
            section.tensor_parallel,
            section.pipeline_parallel,
            section.context_parallel,
            groups[role].fullest_rank(limits[role], gpu),
            limits[role].max_running,
            limits[role].max_step_tokens,
        )
        for role, section in sections.items()
    ]
    in_use = [limits[Role(role.role)] for role in roles] or [limits[Role.DECODE]]  # scaled to zero
    pools = [role.each_rank.kv_tokens for role in roles if role.each_rank.kv_tokens]
    too_large = [Role(role.role) for role in roles if role.each_rank.problem]
    whole = spec.whole_state
    return MemoryEstimate(
        model=deployment.model,
        engine="native",
        dtype=spec.dtype,
        kv_bytes_per_token=whole.page_bytes // whole.page_size,
        max_context=min([spec.max_context, *pools]),
        max_running=max(each.max_running for each in in_use),
        max_step_tokens=max(each.max_step_tokens for each in in_use),
        gpu=gpu.name if gpu else None,
        gpu_usable_bytes=gpu.usable_bytes if gpu else None,
        roles=roles,
        fits=not too_large if gpu else None,
        smallest_layout=_smallest_layout(spec, too_large[0], gpu) if gpu and too_large else None,
    )


class GroupEstimator:
    """Estimates the memory of one group's ranks. Raises SetupError if the model cannot take the layout."""

    def __init__(
        self, spec: NativeEngineSpec, section: GroupLayout, stages: list[LoadedModel] | None = None
    ) -> None:
        self._spec, self.layout = spec, section.layout
        self._experts = spec.expert_options(section)
        self.stages = stages or spec.checkpoint.outline_stages(spec.dtype, self.layout, self._experts)

    def fullest_rank(self, limits: SchedulerLimits, gpu: Gpu | None) -> RankMemory:
        ranks = (self._rank(stage, limits, gpu) for stage in self.stages)
        fullest = min(ranks, key=lambda rank: (rank.kv_tokens or 0, -rank.weight_bytes))
        host_bytes = self._spec.deployment.cache.host_memory
        host = size_host_tier(
            host_bytes, [StateLayout(stage.states, limits.page_size) for stage in self.stages]
        )
        return replace(fullest, host_bytes=host_bytes, host_tokens=host.pages * limits.page_size)

    def _rank(self, stage: LoadedModel, limits: SchedulerLimits, gpu: Gpu | None) -> RankMemory:
        deployment, state = self._spec.deployment, StateLayout(stage.states, limits.page_size)
        buffers, working = rank_buffers(limits, state, stage.vocab_size), self._working_bytes(stage, limits)
        memory = RankMemory(stage.weight_bytes, buffers.rings, buffers.sampler, buffers.page_table, working)
        if gpu is None:
            return memory
        buffers = buffers._replace(
            graphs=graph_bytes(
                self._spec.checkpoint.config, stage, self.layout, limits, deployment.deterministic
            )
        )
        memory = replace(memory, estimated_graph_bytes=buffers.graphs)
        budget = DeviceBudget(
            gpu.name, gpu.usable_bytes, deployment.limits.memory_fraction, (stage.weight_bytes,), buffers
        )
        free = gpu.usable_bytes - stage.weight_bytes - buffers.sampler - buffers.page_table - working
        try:
            library = self._all_to_all_bytes(limits, gpu)
            memory = replace(memory, all_to_all_bytes=library)
            budget.check_weights_fit()
            pages = budget.pages_per_rank(
                free - library, state.page_bytes, state.page_size, deployment.limits.max_context
            )
        except SetupError as error:
            return replace(memory, problem=str(error))
        if cap := deployment.cache.max_tokens:
            pages = min(pages, cap // state.page_size)
        return replace(memory, kv_bytes=pages * state.page_bytes, kv_tokens=pages * state.page_size)

    def _all_to_all_bytes(self, limits: SchedulerLimits, gpu: Gpu) -> int:
        dispatch = self.dispatch(limits)
        return (
            expected_buffer_bytes(self._experts.all_to_all, dispatch, self.layout.ep_size, gpu)
            if dispatch
            else 0
        )

    def dispatch(self, limits: SchedulerLimits) -> DispatchConfig | None:
        """What the all-to-all must carry, if there is one."""
        config, layout = self._spec.checkpoint.config, self.layout
        if not isinstance(config, ExpertsConfig) or layout.ep_size == 1:
            return None
        steps = (
            limits.max_step_tokens,
            limits.max_decode_tokens,
            max_bucket(limits, config.hidden_size, layout),
        )
        return dispatch_config(
            self._experts,
            layout.ep_size,
            config,
            self._spec.dtype,
            *map(layout.dispatched, steps),
            deterministic=self._spec.deployment.deterministic,
        )

    def _working_bytes(self, stage: LoadedModel, limits: SchedulerLimits) -> int:
        config, deterministic = self._spec.checkpoint.config, self._spec.deployment.deterministic
        forward = activation_bytes(config, stage, self.layout, limits.max_step_tokens, deterministic)
        logits = stage.parallel.is_last * limits.max_decode_tokens * config.vocab_size
        return forward + logits * _SAMPLING_BYTES_PER_LOGIT


def _smallest_layout(spec: NativeEngineSpec, role: Role, gpu: Gpu) -> SuggestedLayout | None:
    """Returns the fewest ranks that fit. If no count does, it shortens steps, and after that raises TP and PP."""
    asked = spec.deployment.section(role)
    for replica in _wider_replicas(asked.layout):
        groups = _groups_whose_weights_fit(spec, asked, replica, gpu)
        candidates = [(group, spec.scheduler_limits(role, CUDA, group.layout)) for group in groups]
        while candidates:
            for group, limits in candidates:
                if tokens := group.fullest_rank(limits, gpu).kv_tokens:
                    sizes = group.layout.ranks, replica.tp_size, replica.pp_size
                    return SuggestedLayout(*sizes, limits.max_step_tokens, tokens)
            candidates = [
                (group, replace(limits, max_step_tokens=limits.max_step_tokens // 2))
                for group, limits in candidates
                if limits.max_step_tokens // 2 >= _MIN_SUGGESTED_STEP_TOKENS
            ]
    return None


def _wider_replicas(asked: Layout) -> Iterator[Layout]:
    for pp_size in (asked.pp_size, *(degree for degree in _SUGGESTED_DEGREES if degree > asked.pp_size)):
        for tp_size in (asked.tp_size, *(degree for degree in _SUGGESTED_DEGREES if degree > asked.tp_size)):
            yield Layout(1, tp_size, pp_size, asked.cp_size)


def _groups_whose_weights_fit(
    spec: NativeEngineSpec, asked: GroupLayout, replica: Layout, gpu: Gpu
) -> list[GroupEstimator]:
    """Returns the groups of such replicas whose weights fit, narrowest first."""
    config, groups = spec.checkpoint.config, []
    copies, allowed_bytes = replica.ep_size, gpu.usable_bytes * spec.deployment.limits.memory_fraction
    if isinstance(config, ExpertsConfig):
        copies = config.experts + spec.deployment.experts.redundant
    # Widest first: a narrow group's outline is slow to build, and is not needed once the weights overflow.
    for replicas in (count for count in range(copies, 0, -1) if copies % (count * replica.ep_size) == 0):
        keys = {"tensor_parallel": replica.tp_size, "pipeline_parallel": replica.pp_size}
        with suppress(SetupError):
            group = GroupEstimator(spec, asked.model_copy(update=keys | {"ranks": replicas * replica.ranks}))
            if any(stage.weight_bytes > allowed_bytes for stage in group.stages):
                break
            groups.append(group)
    return groups[::-1]
