"""The groups that a plan may use, each with the number of them that the queueing model asks for."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

from crossfeed.cluster.capacity.queueing import Latencies, TrafficSummary, steady_state
from crossfeed.cluster.deployment import Deployment, GroupLayout
from crossfeed.cluster.deployment.fields import SectionConflict
from crossfeed.cluster.deployment.layout import ExpertsSection
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.cluster.simulator.hardware import GroupModel
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Role
from crossfeed.models.config import ExpertsConfig

Duty = Literal["colocated", "prefill", "decode"]

NODES = (1, 2, 3, 4, 6, 8, 12, 16, 18)  # of a group: those that DeepEP has kernels for
_DEGREES = (2, 4, 8)  # of TP and of CP
_STAGES = (2, 4)
_STEP_TOKENS = {
    "colocated": (None, 2048, 1024, 512, 256),
    "prefill": (None, 4096, 2048),
    "decode": (None, 1024),
}
_MORE_RUNNING = 512
_REBALANCE_EVERY = 1000
_MAX_GPUS_SIZED = 4096
_OPTION_PENALTY = 1.1  # a setting must buy this much latency to be preferred to its default


class Candidate(NamedTuple):
    duty: Duty
    base: Deployment  # with the keys that both roles share: `experts` and `speculation`
    hardware: Estimated
    section: GroupLayout
    model: GroupModel
    idle: Latencies
    groups: int  # 0 if no number of them meets the targets
    score: float  # among equally many GPUs, lower is better

    @property
    def gpus(self) -> int:
        return self.groups * self.section.ranks

    def pairs_with(self, other: "Candidate") -> bool:
        """Whether the two can be the roles of one deployment. Each TP size rounds its own way."""
        same_tp = self.section.tensor_parallel == other.section.tensor_parallel
        return self.base is other.base and (same_tp or not self.base.deterministic)

    def latencies(self, groups: float, traffic: TrafficSummary) -> Latencies:
        return steady_state(self.model, groups, traffic, self.duty != "decode", self.duty != "prefill")


class CandidateFinder:
    def __init__(self, traffic: TrafficSummary, longest_request: int, max_gpus: int) -> None:
        self._traffic, self._longest, self._max_gpus = traffic, longest_request, max_gpus
        self.refusals: dict[Layout, str] = {}  # why a layout cannot be used, if no setting of it can
        self._usable: set[Layout] = set()

    def find(self, deployment: Deployment, hardware: Estimated) -> Iterator[Candidate]:
        config = hardware.spec.checkpoint.config
        experts = config.experts if isinstance(config, ExpertsConfig) else 0
        for redundant in dict.fromkeys((0, experts // 8)):
            eplb = ExpertsSection(redundant=redundant, rebalance_every=_REBALANCE_EVERY if experts else None)
            base = deployment.model_copy(update={"experts": eplb})
            for layout in self._layouts(hardware, experts + redundant):
                if layout.ep_size > 1 or not redundant:
                    yield from self._of_layout(base, hardware, layout)

    def _layouts(self, hardware: Estimated, experts: int) -> Iterator[Layout]:
        """Groups fit in a node, or fill whole nodes. PP is for models that one node cannot hold with room to spare."""
        node, checkpoint = hardware.gpu.per_node, hardware.spec.checkpoint
        degrees = [degree for degree in _DEGREES if degree <= node]
        replicas = [Layout(), *(Layout(tp_size=degree) for degree in degrees)]
        if hardware.weight_bytes > node * hardware.gpu.usable_bytes / 2:
            dividing = [degree for degree in degrees if node % degree == 0]
            replicas += [Layout(1, tp, pp) for tp in (1, *dividing[-1:]) for pp in _STAGES]
        replicas += [Layout(cp_size=degree) for degree in degrees if checkpoint.family.supports_cp]
        widths = [ranks for ranks in range(1, node) if node % ranks == 0 or ranks in degrees]
        for ranks, replica in product(widths + [node * count for count in NODES], replicas):
            layout = replica._replace(dp_size=ranks // replica.ranks)
            is_even = ranks == layout.ranks and (
                experts % layout.ep_size == 0 if experts else layout.dp_size == 1
            )
            splits_replica = ranks > node and node % (layout.tp_size * layout.cp_size)
            if is_even and not splits_replica and ranks <= self._max_gpus:
                yield layout

    def _of_layout(self, base: Deployment, hardware: Estimated, layout: Layout) -> Iterator[Candidate]:
        """The best settings of a layout, for each duty."""
        duties: list[Duty] = ["prefill"] if layout.cp_size > 1 else ["colocated", "prefill", "decode"]
        for duty in duties:
            found = []
            for section in self._sections(base, hardware, layout, duty):
                try:
                    found.append(self._size(duty, base, hardware, section))
                except SetupError as error:
                    if layout not in self._usable:
                        self.refusals[layout] = str(error)
            if found:
                self._usable.add(layout)
                self.refusals.pop(layout, None)
                yield min(found, key=lambda each: (each.gpus or math.inf, each.score))

    def _sections(
        self, base: Deployment, hardware: Estimated, layout: Layout, duty: Duty
    ) -> Iterator[GroupLayout]:
        """A limit that the user has set is not searched."""
        has_ep = hardware.spec.has_experts and layout.ep_size > 1
        asked = base.prefill if duty == "prefill" else base.decode
        plain = GroupLayout(
            all_to_all=asked.all_to_all if has_ep else "auto",
            fp8_dispatch=asked.fp8_dispatch if has_ep else "auto",
            groups=0,
        ).with_layout(layout)
        budgets = (None,) if base.limits.max_step_tokens else _STEP_TOKENS[duty]
        running = (None,) if base.limits.max_running or duty == "prefill" else (None, _MORE_RUNNING)
        overlaps = (False, True) if has_ep and layout.ep_size > hardware.gpu.per_node else (False,)
        for tokens, requests, overlap in product(budgets, running, overlaps):
            if not (requests and tokens and tokens <= requests):
                keys = {"max_step_tokens": tokens, "max_running": requests, "two_batch_overlap": overlap}
                yield plain.model_copy(update=keys)

    def _size(self, duty: Duty, base: Deployment, hardware: Estimated, section: GroupLayout) -> Candidate:
        role, targets = Role.PREFILL if duty == "prefill" else Role.DECODE, base.autoscaling.targets
        try:
            base.speculation.check_fits(role, section)
        except SectionConflict as error:
            raise SetupError(f"{error.key} {error}") from None
        sections = {"prefill": GroupLayout(groups=int(duty != "colocated")), role.value: section}
        model = hardware.group(base.model_copy(update=sections), role)
        if model.size.max_context < self._longest:
            raise SetupError(
                f"a replica's KV cache of {model.size.pool_tokens:,} tokens cannot hold the longest request"
            )
        candidate = Candidate(duty, base, hardware, section, model, Latencies(0, 0), 0, 0)

        def over(groups: float) -> float:
            return candidate.latencies(groups, self._traffic).over(targets)

        idle, most, groups = candidate.latencies(1e9, self._traffic), _MAX_GPUS_SIZED // section.ranks, 1
        while idle.over(targets) <= 1 and groups <= most and over(groups) > 1:
            groups *= 2
        if idle.over(targets) > 1 or groups > most:
            return candidate._replace(idle=idle, score=idle.over(targets))
        groups = bisect_left(range(groups), True, groups // 2 + 1, key=lambda count: over(count) <= 1)
        options = [
            section.max_step_tokens,
            section.max_running,
            section.two_batch_overlap,
            base.experts.redundant,
        ]
        options += [degree > 1 for degree in section.layout[1:]]
        return candidate._replace(
            idle=idle, groups=groups, score=over(groups) * _OPTION_PENALTY ** sum(map(bool, options))
        )
