"""The `prefill`, `decode` and `experts` sections."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, model_validator

from crossfeed.cluster.deployment.fields import ANY_CASE, Section, SectionConflict
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import AllToAllBackend, ExpertOptions


class ExpertsSection(Section):
    redundant: NonNegativeInt = Field(
        default=0, description="EPLB: redundant experts in each layer, over all of a group's ranks."
    )
    rebalance_every: PositiveInt | None = Field(
        default=None, description="EPLB: rebalance the experts every this many steps."
    )


class GroupLayout(Section):
    groups: NonNegativeInt = Field(default=1, description="How many groups have this role.")
    ranks: PositiveInt = Field(default=1, description="Ranks in each group: DP x TP x PP x CP.")
    tensor_parallel: PositiveInt = Field(default=1, description="TP size: ranks that split each layer.")
    pipeline_parallel: PositiveInt = Field(default=1, description="PP size: stages that split the layers.")
    context_parallel: PositiveInt = Field(
        default=1, description="CP size: ranks that split a prompt's tokens. For prefill only."
    )
    all_to_all: Annotated[AllToAllBackend, ANY_CASE] = Field(
        default="auto", description="The all-to-all backend for EP dispatch and combine."
    )
    fp8_dispatch: bool | Annotated[Literal["auto"], ANY_CASE] = Field(
        default="auto", description="Quantize the EP dispatch to FP8. `auto`: if the experts run W8A8."
    )
    two_batch_overlap: bool = Field(
        default=False, description="Overlap one microbatch's compute with the other's all-to-all (TBO)."
    )
    max_running: PositiveInt | None = Field(default=None, description="Overrides limits.max_running.")
    max_step_tokens: PositiveInt | None = Field(default=None, description="Overrides limits.max_step_tokens.")

    @model_validator(mode="after")
    def _ranks_divide_into_replicas(self) -> "GroupLayout":
        if self.ranks % (replica := self.layout.replica_ranks):
            degrees = "tensor_parallel x pipeline_parallel" + " x context_parallel" * (
                self.context_parallel > 1
            )
            raise SectionConflict("ranks", f"must be a multiple of {degrees} ({replica}), not {self.ranks}")
        return self

    @model_validator(mode="after")
    def _all_to_all_needs_ep(self) -> "GroupLayout":
        needs_ep = {
            "all_to_all": self.all_to_all not in ("auto", "torch"),
            "fp8_dispatch": self.fp8_dispatch is True,
            "two_batch_overlap": self.two_batch_overlap,
        }
        for key, is_set in needs_ep.items():
            if is_set and self.groups and self.layout.ep_size == 1:
                raise SectionConflict(key, "needs expert parallelism: raise ranks above pipeline_parallel")
        return self

    @property
    def layout(self) -> Layout:
        replica = Layout(1, self.tensor_parallel, self.pipeline_parallel, self.context_parallel)
        return replica._replace(dp_size=self.ranks // replica.ranks)

    def with_layout(self, layout: Layout, groups: int = 1) -> "GroupLayout":
        """A section of another layout, with this one's limits, and its EP options if that layout has EP."""
        kept = (
            self
            if layout.ep_size > 1
            else GroupLayout(max_running=self.max_running, max_step_tokens=self.max_step_tokens)
        )
        return kept.model_copy(
            update={
                "groups": groups,
                "ranks": layout.ranks,
                "tensor_parallel": layout.tp_size,
                "pipeline_parallel": layout.pp_size,
                "context_parallel": layout.cp_size,
            }
        )

    def expert_options(self, experts: ExpertsSection, auto_fp8_dispatch: bool = False) -> ExpertOptions:
        """The group's EP and EPLB options. Without expert parallelism there is nothing to balance."""
        if self.layout.ep_size == 1:
            return ExpertOptions()
        return ExpertOptions(
            self.all_to_all,
            auto_fp8_dispatch if self.fp8_dispatch == "auto" else self.fp8_dispatch,
            self.two_batch_overlap,
            experts.redundant,
            experts.rebalance_every,
        )


def check_decode(decode: GroupLayout) -> GroupLayout:
    if decode.context_parallel > 1:
        raise SectionConflict(
            "context_parallel", "is for prefill only: every rank would hold the whole KV cache"
        )
    return decode


def check_eplb_has_ep(experts: ExpertsSection, info: ValidationInfo) -> ExpertsSection:
    roles = [info.data.get(role) for role in ("prefill", "decode")]  # None if invalid
    if all(role and (not role.groups or role.layout.ep_size == 1) for role in roles):
        for key, value in experts:
            if value:
                raise SectionConflict(key, "needs expert parallelism in some group, such as decode.ranks: 2")
    return experts
