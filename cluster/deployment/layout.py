"""The `prefill`, `decode` and `experts` sections."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, model_validator

from crossfeed.cluster.deployment.section import ANY_CASE, Section, SectionConflict
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import AllToAllBackend, ExpertOptions


class Experts(Section):
    redundant: NonNegativeInt = Field(
        default=0, description="Extra copies of experts in each layer, over all of a group's ranks."
    )
    rebalance_every: PositiveInt | None = Field(
        default=None, description="Move experts between ranks every this many steps."
    )


class GroupLayout(Section):
    groups: NonNegativeInt = Field(default=1, description="How many groups have this role.")
    ranks: PositiveInt = Field(
        default=1, description="In each group: data parallel x the three degrees below."
    )
    tensor_parallel: PositiveInt = Field(default=1, description="Ranks that split each layer.")
    pipeline_parallel: PositiveInt = Field(default=1, description="Stages that split the layers.")
    context_parallel: PositiveInt = Field(
        default=1, description="Ranks that split a prompt's tokens. For prefill only."
    )
    all_to_all: Annotated[AllToAllBackend, ANY_CASE] = Field(
        default="auto", description="How tokens reach their experts."
    )
    fp8_dispatch: bool = Field(default=False, description="Send tokens to the experts in FP8.")
    two_batch_overlap: bool = Field(
        default=False, description="One half of a step computes while the other's tokens travel."
    )

    @model_validator(mode="after")
    def _whole_replicas(self) -> "GroupLayout":
        if self.ranks % (replica := self.layout.replica_ranks):
            degrees = "tensor_parallel x pipeline_parallel" + " x context_parallel" * (
                self.context_parallel > 1
            )
            raise SectionConflict("ranks", f"must be a multiple of {degrees} ({replica}), not {self.ranks}")
        return self

    @model_validator(mode="after")
    def _tokens_travel(self) -> "GroupLayout":
        needs_peers = {
            "all_to_all": self.all_to_all not in ("auto", "torch"),
            "fp8_dispatch": self.fp8_dispatch,
            "two_batch_overlap": self.two_batch_overlap,
        }
        for key, is_set in needs_peers.items():
            if is_set and self.groups and self.layout.ep_size == 1:
                raise SectionConflict(
                    key, "needs ranks that share experts: raise ranks above pipeline_parallel"
                )
        return self

    @property
    def layout(self) -> Layout:
        replica = Layout(1, self.tensor_parallel, self.pipeline_parallel, self.context_parallel)
        return replica._replace(dp_size=self.ranks // replica.ranks)

    @classmethod
    def of(cls, layout: Layout, groups: int = 1) -> "GroupLayout":
        return cls(
            groups=groups,
            ranks=layout.ranks,
            tensor_parallel=layout.tp_size,
            pipeline_parallel=layout.pp_size,
            context_parallel=layout.cp_size,
        )

    def expert_settings(self, experts: Experts) -> ExpertOptions:
        """A rank that holds every expert has nothing to balance."""
        if self.layout.ep_size == 1:
            return ExpertOptions()
        return ExpertOptions(
            self.all_to_all,
            self.fp8_dispatch,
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


def check_something_to_balance(experts: Experts, info: ValidationInfo) -> Experts:
    roles: list[GroupLayout | None] = [
        info.data.get(role) for role in ("prefill", "decode")
    ]  # None if invalid
    if all(role and (not role.groups or role.layout.ep_size == 1) for role in roles):
        for key, value in experts:
            if value:
                raise SectionConflict(key, "needs a group whose ranks share experts, such as decode.ranks: 2")
    return experts
