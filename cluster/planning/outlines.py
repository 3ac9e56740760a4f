"""Weightless models for many layouts. A narrow group's is slow to build, so it is extrapolated from two wide ones."""

from dataclasses import replace
from typing import NamedTuple

from crossfeed.core.eplb import slots_per_rank
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.model import LoadedModel


class BareStage(NamedTuple):
    model: LoadedModel  # whose weight bytes leave out the routed experts
    slot_bytes: int  # of one expert in each of its MoE layers


class Outlines:
    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        self.checkpoint, self._dtype = checkpoint, dtype
        config = checkpoint.config
        self._experts = config.experts if isinstance(config, ExpertsConfig) else 0
        self._bare: dict[Layout, list[BareStage]] = {}

    def stages(self, layout: Layout, experts: ExpertOptions) -> list[LoadedModel]:
        """As `Checkpoint.outline_stages`, in weight bytes and states."""
        slots = self._experts and slots_per_rank(self._experts, experts.redundant, layout.ep_size)
        return [
            replace(model, weight_bytes=model.weight_bytes + slots * slot_bytes)
            for model, slot_bytes in self.without_experts(layout)
        ]

    def without_experts(self, layout: Layout) -> list[BareStage]:
        replica = layout._replace(dp_size=1)
        if replica not in self._bare:
            self._bare[replica] = self._build(replica)
        return self._bare[replica]

    def _build(self, replica: Layout) -> list[BareStage]:
        if not self._experts:
            return [BareStage(stage, 0) for stage in self.checkpoint.outline_stages(self._dtype, replica)]
        wide = replica._replace(dp_size=max(self._experts, 2))
        one, two = (
            self.checkpoint.outline_stages(
                self._dtype, wide, ExpertOptions(redundant=slots * wide.ep_size - self._experts)
            )
            for slots in (1, 2)
        )
        return [
            BareStage(
                replace(first, weight_bytes=2 * first.weight_bytes - second.weight_bytes),
                second.weight_bytes - first.weight_bytes,
            )
            for first, second in zip(one, two, strict=True)
        ]
