"""The `prefill` and `decode` sections."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from crossfeed.cluster.deployment.section import ANY_CASE, Section
from crossfeed.core.layout import Layout


class GroupLayout(Section):
    groups: int = Field(default=1, ge=0)
    ranks: PositiveInt = 1
    tensor_parallel: PositiveInt = 1
    pipeline_parallel: PositiveInt = 1
    all_to_all: Annotated[Literal["auto", "torch"], ANY_CASE] = "auto"

    @field_validator("tensor_parallel", "pipeline_parallel")
    @classmethod
    def _one_rank_per_replica(cls, degree: int) -> int:
        if degree > 1:
            raise ValueError("values above 1 are not supported by this release")
        return degree

    @property
    def layout(self) -> Layout:
        replicas = self.ranks // (self.tensor_parallel * self.pipeline_parallel)
        return Layout(replicas, self.tensor_parallel, self.pipeline_parallel)
