"""The `speculation` section."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from crossfeed.cluster.deployment.layout import GroupLayout
from crossfeed.cluster.deployment.section import ANY_CASE, Section, SectionConflict
from crossfeed.core.scheduler.speculation import NO_SPECULATION, Method, SpeculativeConfig

_Name = Annotated[str, Field(min_length=1)]


class SpeculationSection(Section):
    method: Annotated[Method, ANY_CASE] = Field(default="none", description="Where drafts come from.")
    model: _Name | None = Field(
        default=None, description="EAGLE-3's checkpoint: a Hugging Face name, or a folder."
    )
    revision: _Name | None = Field(default=None, description="A branch, tag or commit of that checkpoint.")
    tokens: int = Field(
        default=3, ge=1, le=16, description="The most drafts that a step verifies for one request."
    )
    max_batch: PositiveInt = Field(
        default=32, description="A replica that runs more requests than this verifies no drafts."
    )
    min_acceptance: float = Field(
        default=0.3,
        ge=0,
        le=1,
        description="A draft is left out if, by the request's recent ones, it is less likely than this to be accepted.",
    )

    @model_validator(mode="after")
    def _has_its_model(self) -> Self:
        if self.method == "eagle3" and not self.model:
            raise SectionConflict("method", "eagle3 needs speculation.model, the draft's checkpoint")
        for key in ("model", "revision"):
            if getattr(self, key) and self.method != "eagle3":
                raise SectionConflict(key, "needs speculation.method: eagle3")
        return self

    def check_fits(self, role: str, group: GroupLayout) -> None:
        """Even if the role has no group yet, since one may be started later."""
        if self.settings.has_model and group.pipeline_parallel > 1:
            raise SectionConflict(
                f"{role}.pipeline_parallel",
                f"cannot be used with speculation.method: {self.method}, whose draft model needs both ends of "
                "the model. Use ngram",
            )
        if self.method == "eagle3" and group.context_parallel > 1:
            raise SectionConflict(
                f"{role}.context_parallel",
                "cannot be used with speculation.method: eagle3, whose draft model has no latent attention. "
                "Use mtp or ngram",
            )

    @property
    def settings(self) -> SpeculativeConfig:
        if self.method == "none":
            return NO_SPECULATION
        return SpeculativeConfig(self.method, self.tokens, self.max_batch, self.min_acceptance)
