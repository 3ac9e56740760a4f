"""Hardware that is known only by its GPU's name. docs/cost-model.md has the accuracy."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from crossfeed.cluster.autoscaler.members import ReplicaSize
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.gpu_support import check_architecture, check_group
from crossfeed.cluster.planning.gpus import Gpu
from crossfeed.cluster.planning.memory_estimate import GroupEstimator
from crossfeed.cluster.planning.native_spec import resolve_spec
from crossfeed.cluster.planning.outlines import Outlines
from crossfeed.cluster.simulator.cost_model.kernel_times import KernelTimes
from crossfeed.cluster.simulator.cost_model.links import DoctorFigures, all_to_all_cost, node_bytes_per_second
from crossfeed.cluster.simulator.cost_model.rank_shape import rank_shape
from crossfeed.cluster.simulator.cost_model.step_estimate import StepEstimator
from crossfeed.cluster.simulator.hardware import (
    ASSUMED_LINK_BYTES_PER_SECOND,
    ASSUMED_START_SECONDS,
    CostSource,
    GroupModel,
    describe,
    link_source,
    roles_in_use,
)
from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.cpu_offload import size_host_tier
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions
from crossfeed.core.protocol.roles import Role
from crossfeed.core.scheduler.step_shape import graph_buckets, max_bucket
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.platform import CUDA

log = logging.getLogger(__name__)

_NO_FIGURES = DoctorFigures()


class Estimated:
    """`deployment` fixes the model, its precision, speculation and `limits.max_context`. Other keys may vary later."""

    source = "estimated"
    start_seconds = ASSUMED_START_SECONDS
    frontend_seconds = 4.8e-3  # an idle server's TTFT for 32 tokens, less the step: the mean of four models

    def __init__(
        self, deployment: Deployment, gpu: Gpu, doctor: DoctorFigures = _NO_FIGURES, acceptance: float = 0.0
    ) -> None:
        self.description = f"estimated for {deployment.model} on the {gpu.name}"
        self.link_bytes_per_second = doctor.link_bytes_per_second or ASSUMED_LINK_BYTES_PER_SECOND
        self.gpu, self._doctor, self._acceptance = gpu, doctor, acceptance
        self.spec = spec = resolve_spec(deployment.model_copy(update={"device": "auto", "engine": "native"}))
        check_architecture(spec, gpu)
        if (deployment.dtype, spec.dtype) == ("auto", "float32"):
            log.warning(
                "The config names float32, so the model runs in float32, without tensor cores. "
                "Set dtype: bfloat16 to need far fewer GPUs"
            )
        self.kv_bytes_per_token = spec.whole_state.page_bytes / spec.whole_state.page_size
        self._outlines = Outlines(spec.checkpoint, spec.dtype)
        target = Outlines(Checkpoint(spec.checkpoint.folder, spec.checkpoint.fp8), spec.dtype)
        outlines = target if spec.checkpoint.speculation.tokens else self._outlines
        self._shape = cache(partial(rank_shape, outlines, gpu.architecture == "sm90"))
        self._times = KernelTimes(gpu, is_float32=spec.dtype == "float32")

    @property
    def weight_bytes(self) -> int:
        """Of the whole model."""
        return self._outlines.stages(Layout(), ExpertOptions())[0].weight_bytes

    def group(self, deployment: Deployment, role: Role) -> GroupModel:
        spec, layout = replace(self.spec, deployment=deployment), deployment.section(role).layout
        limits, estimator = spec.scheduler_limits(role, CUDA), self._memory(deployment, role)
        check_group(deployment, role, estimator.dispatch(limits), self.gpu)
        rank = estimator.fullest_rank(limits, self.gpu)
        if not rank.kv_tokens:
            raise SetupError(f"a {role} group of {describe(layout)} does not fit: {rank.problem}")
        context, pages = min(spec.max_context, rank.kv_tokens), rank.kv_tokens // limits.page_size
        states = [StateLayout(stage.states, limits.page_size) for stage in estimator.stages]
        steps = self.step_estimator(deployment, role)
        return GroupModel(
            layout,
            ReplicaSize(limits.max_running, limits.max_step_tokens, context, limits.page_size, pages),
            spec.has_experts,
            steps,
            size_host_tier(deployment.cache.host_memory, states),
            max(state.page_bytes for state in states) / limits.page_size,
            limits.snapshot_interval,
            steps.max_graph_tokens,
            async_scheduling=True,
            extra_decode_tokens=limits.max_decode_tokens - limits.max_running,
        )

    def step_estimator(self, deployment: Deployment, role: Role) -> StepEstimator:
        """The step costs, whether or not the group fits."""
        spec, section = replace(self.spec, deployment=deployment), deployment.section(role)
        layout, limits = section.layout, spec.scheduler_limits(role, CUDA)
        experts, shape = spec.expert_options(section), self._shape(layout.tp_size)
        all_to_all, in_graph = None, max_bucket(limits, shape.hidden, layout)
        if dispatch := self._memory(deployment, role).dispatch(limits):
            all_to_all = all_to_all_cost(
                experts.all_to_all, dispatch, layout.ep_size, self.gpu, self._doctor.all_to_all
            )
            in_graph = min(
                in_graph, all_to_all.max_graph_tokens * layout.tp_size * layout.cp_size * dispatch.at_once
            )
        buckets = tuple(
            size for size in graph_buckets(limits.max_decode_tokens, in_graph) if size <= in_graph
        )
        drafter = self._outlines.without_experts(layout)[-1].model.drafter
        in_node = layout.tp_size * layout.cp_size <= self.gpu.per_node
        return StepEstimator(
            shape,
            layout,
            self._times,
            experts,
            all_to_all,
            buckets,
            replace(limits, max_graph_tokens=max(buckets, default=0)),
            node_bytes_per_second(self.gpu) if in_node else ASSUMED_LINK_BYTES_PER_SECOND,
            self._acceptance,
            drafter.block.layers if drafter and drafter.block else 1,
        )

    def alternatives(self, layouts: list[Layout]) -> list[Layout]:
        """Layouts of half and of twice as many replicas. Only a model with experts gains from a wider one."""
        others = (
            layout._replace(dp_size=replicas)
            for layout in layouts
            for replicas in (layout.dp_size // 2, layout.dp_size * 2 * self.spec.has_experts)
        )
        return [other for other in dict.fromkeys(others) if other.dp_size and other not in layouts]

    def sources(self, deployment: Deployment) -> list[CostSource]:
        roles = roles_in_use(deployment)
        sources = [source for role in roles for source in self.step_estimator(deployment, role).sources()]
        if len(roles) > 1:
            sources.append(link_source(self._doctor.link_bytes_per_second, "by `crossfeed doctor`"))
        return list(dict.fromkeys([*sources, *self._left_out(deployment)]))

    def _left_out(self, deployment: Deployment) -> Iterator[CostSource]:
        checkpoint = self.spec.checkpoint
        if checkpoint.config.quantization_config and not checkpoint.fp8.products:
            detail = (
                "GEMMs run at bfloat16's rate, though dequantizing may make them up to three times slower"
            )
            yield CostSource("quantized weights without fp8_products", "assumed", detail)
        if self.gpu.architecture != "sm90":
            detail = f"they come as near their rooflines on the {self.gpu.name} as on Hopper, which they are tuned for"
            yield CostSource("the kernels' tuning", "assumed", detail)
        if deployment.moe_backend != "auto":
            yield CostSource("moe_backend", "ignored", "experts take the time of Crossfeed's own kernels")
        if deployment.experts.rebalance_every:
            yield CostSource(
                "experts.rebalance_every", "ignored", "EPLB counts, but not its interval or its moves"
            )
        if deployment.device == "cpu":
            yield CostSource(
                "device", "ignored", "the costs are a GPU's; measure yours with `crossfeed profile`"
            )
        if deployment.deterministic:
            yield CostSource("deterministic", "ignored", "the costs are those of the default kernels")
        if (deployment.placement.devices_per_rank or 1) < 1:
            yield CostSource("placement.devices_per_rank", "ignored", "each rank has a whole GPU")

    def _memory(self, deployment: Deployment, role: Role) -> GroupEstimator:
        section = deployment.section(role)
        try:
            stages = self._outlines.stages(section.layout, section.expert_options(deployment.experts))
        except SetupError as error:
            raise SetupError(f"{role}.{error}") from None
        return GroupEstimator(replace(self.spec, deployment=deployment), section, stages)
