"""What `serve` would find on a GPU: its own arithmetic, with an estimate in place of its one measurement.

The dataclasses' fields are the keys of `crossfeed check --json`, and so are public.
"""

from dataclasses import dataclass, replace

from crossfeed.cluster.controller.gpus import Gpu
from crossfeed.cluster.controller.native_blueprint import NativeBlueprint, group_sizes
from crossfeed.core.errors import SetupError
from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.core.state import ITEM_BYTES
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.platform import CPU, CUDA

_SMALLEST_SUGGESTED_STEP = 512  # tokens

# Working memory, in rows as wide as the hidden state.
_ROWS_PER_TOKEN = 24  # attention, dense MLPs and the residual
_ROWS_PER_CHOICE = 1.5  # an expert's output, and its inner activation of about half the width
_ROWS_PER_EXCHANGE = 4  # sent, received, unpacked and summed
_SAMPLING_BYTES_PER_LOGIT = 48  # copies in float32, and a sort's order


@dataclass(frozen=True)
class RankMemory:
    """One rank, alone on its device."""

    weight_bytes: int
    ring_bytes: int
    sampler_bytes: int
    page_table_bytes: int
    estimated_working_bytes: int
    kv_bytes: int | None = None  # None without a GPU, or if the rank does not fit it
    kv_tokens: int | None = None
    problem: str | None = None


@dataclass(frozen=True)
class RoleForecast:
    role: str
    groups: int
    ranks: int
    each_rank: RankMemory


@dataclass(frozen=True)
class Layout:
    ranks: int
    max_step_tokens: int
    kv_tokens: int


@dataclass(frozen=True)
class Forecast:
    model: str
    dtype: str
    kv_bytes_per_token: int
    max_context: int
    max_running: int
    max_step_tokens: int
    gpu: str | None
    gpu_usable_bytes: int | None
    roles: list[RoleForecast]
    fits: bool | None  # None without a GPU
    smallest_layout: Layout | None  # only if this one does not fit, and another does


def forecast(blueprint: NativeBlueprint, gpu: Gpu | None) -> Forecast:
    deployment, layout = blueprint.deployment, blueprint.state_layout
    if gpu and deployment.device == "cpu":
        raise SetupError(f"--gpu {gpu.name} was given, but the deployment's device is cpu")
    limits = blueprint.scheduler_limits(CPU if deployment.device == "cpu" else CUDA)
    roles = [
        RoleForecast(
            role.value,
            sum(other.role is role for other in blueprint.groups),
            group.ranks,
            _rank_memory(blueprint, limits, group.ranks, group.rank_weight_bytes, gpu),
        )
        for role, group in {group.role: group for group in blueprint.groups}.items()
    ]
    pools = [role.each_rank.kv_tokens for role in roles if role.each_rank.kv_tokens]
    fits = not any(role.each_rank.problem for role in roles)
    return Forecast(
        model=deployment.model,
        dtype=blueprint.dtype,
        kv_bytes_per_token=layout.page_bytes // layout.page_size,
        max_context=min([limits.max_context, *pools]),
        max_running=limits.max_running,
        max_step_tokens=limits.max_step_tokens,
        gpu=gpu.name if gpu else None,
        gpu_usable_bytes=gpu.usable_bytes if gpu else None,
        roles=roles,
        fits=fits if gpu else None,
        smallest_layout=_smallest_layout(blueprint, limits, gpu) if gpu and not fits else None,
    )


def _rank_memory(
    blueprint: NativeBlueprint, limits: SchedulerLimits, ranks: int, weight_bytes: int, gpu: Gpu | None
) -> RankMemory:
    buffers, working = blueprint.buffers(limits), _working_bytes(blueprint, limits, ranks)
    memory = RankMemory(weight_bytes, buffers.rings, buffers.sampler, buffers.page_table, working)
    if gpu is None:
        return memory
    try:
        budget = blueprint.budget(gpu.name, gpu.usable_bytes, [weight_bytes], limits)
        free_when_loaded = gpu.usable_bytes - weight_bytes - buffers.sampler - buffers.page_table - working
        pages = blueprint.pool_pages(budget, free_when_loaded)
    except SetupError as error:
        return replace(memory, problem=str(error))
    return replace(
        memory, kv_bytes=pages * blueprint.state_layout.page_bytes, kv_tokens=pages * limits.page_size
    )


def _working_bytes(blueprint: NativeBlueprint, limits: SchedulerLimits, ranks: int) -> int:
    """The largest step's. The torch all-to-all brings a rank every token of its group, so this grows with it."""
    config = blueprint.checkpoint.config
    rows: float = _ROWS_PER_TOKEN
    if isinstance(config, ExpertsConfig):
        rows += ranks * (_ROWS_PER_CHOICE * config.num_experts_per_tok + _ROWS_PER_EXCHANGE * (ranks > 1))
    forward = int(rows * limits.max_step_tokens * config.hidden_size * ITEM_BYTES[blueprint.dtype])
    return forward + limits.max_running * config.vocab_size * _SAMPLING_BYTES_PER_LOGIT


def _smallest_layout(blueprint: NativeBlueprint, limits: SchedulerLimits, gpu: Gpu) -> Layout | None:
    """The fewest ranks that fit. Only if no number does are shorter steps tried."""
    # Widest first: a narrow group's outline is slow to build, and is not needed once the weights overflow.
    weights = {}
    for ranks in reversed(group_sizes(blueprint.checkpoint)):
        weights[ranks] = blueprint.checkpoint.outline(blueprint.dtype, ranks).weight_bytes
        if weights[ranks] > gpu.usable_bytes:
            break
    while True:
        for ranks in sorted(weights):
            if tokens := _rank_memory(blueprint, limits, ranks, weights[ranks], gpu).kv_tokens:
                return Layout(ranks, limits.max_step_tokens, tokens)
        if limits.max_step_tokens // 2 < _SMALLEST_SUGGESTED_STEP:
            return None
        limits = replace(limits, max_step_tokens=limits.max_step_tokens // 2)
