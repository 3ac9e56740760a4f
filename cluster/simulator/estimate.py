"""A roofline model: step costs from a model's config and a GPU's peaks. docs/simulator.md has its accuracy."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from crossfeed.cluster.autoscaler.costs import StepModel
from crossfeed.cluster.autoscaler.members import ReplicaSize
from crossfeed.cluster.autoscaler.profile import LayoutProfile
from crossfeed.cluster.deployment import Deployment, GroupLayout
from crossfeed.cluster.planning.gpus import Gpu
from crossfeed.cluster.planning.memory_estimate import MemoryEstimate, estimate_memory
from crossfeed.cluster.planning.native_spec import resolve_spec
from crossfeed.cluster.simulator.hardware import (
    ASSUMED_LINK_BYTES_PER_SECOND,
    ASSUMED_START_SECONDS,
    describe,
)
from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.state_layout import ITEM_BYTES, StateLayout
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Role
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.platform import CUDA

# The vendors' peaks: TB/s of memory, and dense bfloat16 TFLOP/s.
CEILINGS = {
    "a100": (2.04, 312),
    "a100-40gb": (1.56, 312),
    "b200": (8.0, 2250),
    "h100": (3.35, 989),
    "h200": (4.8, 989),
    "l40s": (0.864, 362),
    "mi300x": (5.3, 1307),
    "mi325x": (6.0, 1307),
    "mi355x": (8.0, 2500),
}
# Set from measurements on one H200.
_MEMORY_EFFICIENCY, _GEMM_EFFICIENCY, _ATTENTION_EFFICIENCY = 0.885, 0.70, 0.55
_LAYER_SECONDS = 32e-6
_ACTIVATION_ROWS = 70  # read or written for a token in a layer, each as wide as the hidden state
_DECODE_GEMM_EXPOSED = 0.4  # the rest hides behind the reading of the weights
# Assumed.
_LAUNCH_LAYER_SECONDS = 150e-6
_COLLECTIVE_SECONDS = 25e-6
_NODE_RANKS, _NODE_BYTES_PER_SECOND = 8, 200e9


class Estimated:
    source = "estimated"
    start_seconds = ASSUMED_START_SECONDS
    link_bytes_per_second = ASSUMED_LINK_BYTES_PER_SECOND

    def __init__(self, deployment: Deployment, gpu: Gpu) -> None:
        self.description = (
            f"estimated from the shape of {deployment.model} and the roofline of the {gpu.name}"
        )
        self._deployment = deployment.model_copy(update={"device": "auto", "engine": "native"})
        self._gpu, self._profiles = gpu, dict[Layout, LayoutProfile]()
        self._spec = spec = resolve_spec(self._deployment)
        self._checkpoint, self._dtype = spec.checkpoint, spec.dtype
        self._page_size = spec.whole_state.page_size
        state = StateLayout(self._checkpoint.whole_states(self._dtype), self._page_size)
        self.kv_bytes_per_token = state.page_bytes / state.page_size
        self._has_rings, self._states = state.ring_bytes > 0, len(state.states)
        self._embedding = self._routed = self._dense = 0  # numbers of weights
        for name, shape in self._checkpoint.tensor_shapes().items():
            if "embed" in name:
                self._embedding += math.prod(shape)
            elif len(shape) == 3 or re.search(r"experts\.\d+\.", name):
                self._routed += math.prod(shape)
            else:
                self._dense += math.prod(shape)

    def profile(self, layout: Layout) -> LayoutProfile:
        if layout not in self._profiles:
            memory = self._estimate_memory(layout)
            rank = memory.roles[-1].each_rank
            if not rank.kv_tokens:
                raise SetupError(f"a group of {describe(layout)} does not fit: {rank.problem}")
            pages = rank.kv_tokens // self._page_size
            size = ReplicaSize(
                memory.max_running, CUDA.default_max_step_tokens, memory.max_context, self._page_size, pages
            )  # a simulated group gets its role's limits
            costs = self._costs(layout, rank.weight_bytes, (rank.kv_bytes or 0) / rank.kv_tokens)
            self._profiles[layout] = LayoutProfile.of(layout, size, costs, steps_together=self._routed > 0)
        return self._profiles[layout]

    def alternatives(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Layouts of half and of twice as many replicas. Only a model with experts gains from a wider one."""
        fitting: list[Layout] = []
        for layout in layouts:
            for replicas in (layout.dp_size // 2, layout.dp_size * 2 * (self._routed > 0)):
                other = layout._replace(dp_size=replicas)
                if replicas and other not in (*layouts, *fitting):
                    with suppress(SetupError):
                        fitting.append(self.profile(other).layout)
        return fitting

    def caveats(self, layouts: Sequence[Layout]) -> list[str]:
        notes = []
        if any(layout.ranks > 1 for layout in layouts):
            notes.append("the cost of collectives between GPUs is assumed, and has not been checked")
        if self._has_rings or any("index" in name or "sparse" in name for name, _ in self._checkpoint.config):
            notes.append("attention is costed as dense, which overstates this model's cost for long contexts")
        return notes

    def _estimate_memory(self, layout: Layout) -> MemoryEstimate:
        """Sizes a layout as a decode group if that is decode's layout alone, and otherwise for prompts too."""
        deployment = self._deployment
        only_decodes = layout == deployment.decode.layout != deployment.prefill.layout
        role = Role.DECODE if only_decodes or deployment.is_colocated else Role.PREFILL
        limits = self._spec.scheduler_limits(role, CUDA, layout)
        section = GroupLayout(max_step_tokens=limits.max_step_tokens).with_layout(layout)
        alone = deployment.model_copy(update={"prefill": GroupLayout(groups=0), "decode": section})
        return estimate_memory(resolve_spec(alone), self._gpu)

    def _costs(self, layout: Layout, stage_bytes: int, stage_kv_bytes_per_token: float) -> StepModel:
        """The step costs of one rank, through all PP stages in turn, while the group's other replicas are as busy."""
        config, (terabytes, teraflops) = self._checkpoint.config, CEILINGS[self._gpu.name]
        item, layers = ITEM_BYTES[self._dtype], config.num_hidden_layers
        byte = 1 / (terabytes * 1e12 * _MEMORY_EFFICIENCY)
        operation = (1 if item == 2 else 16) / (teraflops * 1e12)  # float32 does without the tensor cores
        top_k = config.num_experts_per_tok if isinstance(config, ExpertsConfig) else 0
        active = top_k / config.experts if isinstance(config, ExpertsConfig) else 0

        head = config.vocab_size * config.hidden_size
        body = self._dense - head * (not config.tie_word_embeddings)
        held = (self._dense + self._embedding) / layout.tp_size + self._routed / layout.ep_size
        weight = stage_bytes * layout.pp_size / held * byte
        sharing = layout.tp_size * layout.cp_size  # the ranks that divide a step's work
        gemms = 2 * (body + self._routed * active) / sharing * operation / _GEMM_EFFICIENCY
        head_dim = (
            getattr(config, "head_size", 0) or getattr(config, "head_dim", 0) or 160
        )  # MLA: 192 and 128
        attention = 4 * config.num_attention_heads * head_dim * layers / sharing * operation

        all_to_alls = 2 * layers * (layout.ep_size > 1 and top_k > 0)
        all_reduces = 2 * layers * (layout.tp_size > 1)
        wire = _NODE_BYTES_PER_SECOND if layout.ep_size <= _NODE_RANKS else ASSUMED_LINK_BYTES_PER_SECOND
        rows = all_to_alls * min(top_k, layout.ep_size - 1) / sharing + 2 * all_reduces / layout.cp_size
        moving = config.hidden_size * item * (_ACTIVATION_ROWS * layers * byte / sharing + rows / wire)
        all_gathers = (layers * self._states + layout.pp_size) * (layout.cp_size > 1)
        gathered = self.kv_bytes_per_token + layout.pp_size * config.hidden_size * item
        moving += gathered * (1 - 1 / layout.cp_size) / wire
        reading_experts = self._routed / layout.ep_size * weight
        return StepModel(
            per_step=layers * _LAYER_SECONDS
            + (all_to_alls + all_reduces + all_gathers) * _COLLECTIVE_SECONDS
            + (body + head) / layout.tp_size * weight,
            per_prompt_step=layers * _LAUNCH_LAYER_SECONDS,
            per_prompt_token=gemms + moving,
            per_prompt_pair=attention / _ATTENTION_EFFICIENCY,
            per_decode=gemms * _DECODE_GEMM_EXPOSED + moving,
            per_context_token=stage_kv_bytes_per_token * layout.pp_size / layout.cp_size * byte,
            ramps=((-1 / math.log1p(-min(active, 0.999)) / layout.dp_size, reading_experts),)
            if active
            else (),
        )
