"""The profile file: a model's step costs on some hardware. The fields are its keys, and so are public."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from crossfeed.cluster.autoscaler.costs import CostFit, StepModel
from crossfeed.cluster.autoscaler.members import ReplicaSize
from crossfeed.core.layout import Layout

_Amount = Annotated[float, Field(ge=0)]
_Positive = Annotated[float, Field(gt=0)]


class _ProfileSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class StepSeconds(_ProfileSection):
    per_step: _Amount = 0
    per_prompt_step: _Amount = 0
    per_prompt_token: _Amount = 0
    per_prompt_pair: _Amount = 0
    per_decode: _Amount = 0
    per_context_token: _Amount = 0
    ramps: tuple[tuple[_Positive, _Amount], ...] = ()

    @model_validator(mode="after")
    def _takes_time(self) -> Self:
        costs = StepModel(**dict(self))
        if not (costs.seconds(1, 1, 0, 0) or costs.seconds(0, 0, 1, 1)):
            raise ValueError("a step must take some time")
        return self


class LayoutProfile(_ProfileSection):
    ranks: PositiveInt
    tensor_parallel: PositiveInt = 1
    pipeline_parallel: PositiveInt = 1
    context_parallel: PositiveInt = 1
    max_running: PositiveInt
    max_step_tokens: PositiveInt
    max_context: PositiveInt
    page_size: PositiveInt
    pages: PositiveInt
    steps_together: bool = False  # its DP replicas share experts by EP, and so step in sync
    step_seconds: StepSeconds
    # What the costs were fitted to. The defaults are for costs that hold for any step.
    measured_prompts: bool = True
    largest_batch: NonNegativeInt | None = None

    @classmethod
    def of(
        cls,
        layout: Layout,
        size: ReplicaSize,
        costs: StepModel,
        steps_together: bool,
        fit: CostFit | None = None,
    ) -> Self:
        return cls(
            ranks=layout.ranks,
            tensor_parallel=layout.tp_size,
            pipeline_parallel=layout.pp_size,
            context_parallel=layout.cp_size,
            **size._asdict(),
            steps_together=steps_together,
            step_seconds=StepSeconds(**costs._asdict()),
            measured_prompts=fit.saw_prompts if fit else True,
            largest_batch=fit.largest_batch if fit else None,
        )

    @property
    def layout(self) -> Layout:
        replica = Layout(1, self.tensor_parallel, self.pipeline_parallel, self.context_parallel)
        return replica._replace(dp_size=self.ranks // replica.ranks)

    @property
    def size(self) -> ReplicaSize:
        return ReplicaSize(
            self.max_running, self.max_step_tokens, self.max_context, self.page_size, self.pages
        )

    @property
    def costs(self) -> StepModel:
        return StepModel(**dict(self.step_seconds))


class Profile(_ProfileSection):
    version: Literal[1] = 1
    model: str
    start_seconds: _Positive | None = None
    kv_bytes_per_token: _Amount
    link_bytes_per_second: _Positive | None = None
    layouts: list[LayoutProfile] = Field(min_length=1)
