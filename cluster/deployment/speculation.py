"""The `speculation` section."""

from typing import Annotated

from pydantic import Field, PositiveInt

from crossfeed.cluster.deployment.section import ANY_CASE, Section
from crossfeed.core.speculation import NO_SPECULATION, Method, Speculation


class SpeculationSection(Section):
    method: Annotated[Method, ANY_CASE] = Field(default="none", description="Where drafts come from.")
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

    @property
    def settings(self) -> Speculation:
        if self.method == "none":
            return NO_SPECULATION
        return Speculation(self.method, self.tokens, self.max_batch, self.min_acceptance)
