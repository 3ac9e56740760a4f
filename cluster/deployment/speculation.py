"""The `speculation` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from crossfeed.cluster.deployment.fields import ANY_CASE, NonEmptyStr, Section, SectionConflict
from crossfeed.cluster.deployment.layout import GroupLayout
from crossfeed.core.scheduler.speculation import NO_SPECULATION, Method, SpeculativeConfig

_DEFAULT_TOKENS, _MAX_TOKENS = 3, 16


class SpeculationSection(Section):
    method: Annotated[Literal[Method, "auto"], ANY_CASE] = Field(
        default="none",
        description="The speculative decoding method. auto takes speculation.model, or the checkpoint's own drafter.",
    )
    model: NonEmptyStr | None = Field(
        default=None, description="The EAGLE-3 or DFlash checkpoint: a Hugging Face name, or a folder."
    )
    revision: NonEmptyStr | None = Field(
        default=None, description="A branch, tag or commit of that checkpoint."
    )
    tokens: int | None = Field(
        default=None,
        ge=1,
        le=_MAX_TOKENS,
        validate_default=True,
        description="Maximum draft tokens for a request in a step. By default 3, or a block drafter's trained number.",
    )
    max_batch: PositiveInt = Field(
        default=32, description="A replica that runs more requests than this verifies no drafts."
    )
    min_acceptance: float = Field(
        default=0.3,
        ge=0,
        le=1,
        description="A draft token is skipped if the request's recent acceptance rates put its chance below this.",
    )

    @field_validator("tokens")
    @classmethod
    def _default_tokens(cls, tokens: int | None, info: ValidationInfo) -> int | None:
        """Leaves it open where the drafter's checkpoint may decide."""
        return (
            tokens if info.data.get("method") in ("auto", "dspark", "dflash") else tokens or _DEFAULT_TOKENS
        )

    @model_validator(mode="after")
    def _has_its_model(self) -> Self:
        if self.method in ("eagle3", "dflash") and not self.model:
            raise SectionConflict("method", f"{self.method} needs speculation.model, the draft's checkpoint")
        for key in ("model", "revision"):
            if getattr(self, key) and self.method not in ("eagle3", "dflash", "auto"):
                raise SectionConflict(key, "needs speculation.method: eagle3, dflash or auto")
        if self.revision and not self.model:
            raise SectionConflict("revision", "needs speculation.model")
        return self

    def check_fits(self, role: str, group: GroupLayout) -> None:
        """Checks a role's layout, even if it has no group yet, since one may be started later."""
        if self.method not in ("none", "ngram") and group.pipeline_parallel > 1:
            raise SectionConflict(
                f"{role}.pipeline_parallel",
                f"cannot be used with speculation.method: {self.method}, whose draft model needs the embedding "
                "and the LM head. Use ngram",
            )
        if self.model and group.context_parallel > 1:
            raise SectionConflict(
                f"{role}.context_parallel",
                f"cannot be used with speculation.method: {self.method}, since speculation.model has no MLA. "
                "Use mtp or ngram",
            )

    def resolve(self, found: Method = "none", trained_drafts: int | None = None) -> SpeculativeConfig:
        """The engine's settings. `found` is what `auto` stands for, and `trained_drafts` is a block drafter's."""
        method = found if self.method == "auto" else self.method
        if method == "none":
            return NO_SPECULATION
        tokens = self.tokens or min(trained_drafts or _DEFAULT_TOKENS, _MAX_TOKENS)
        return SpeculativeConfig(method, tokens, self.max_batch, self.min_acceptance)
