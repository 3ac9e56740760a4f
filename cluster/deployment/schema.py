"""The deployment's keys. They are public: add, but never rename."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PositiveInt,
    field_validator,
    model_validator,
)

from crossfeed.cluster.deployment.autoscaling import Autoscaling
from crossfeed.cluster.deployment.layout import Experts, GroupLayout, check_decode, check_something_to_balance
from crossfeed.cluster.deployment.operations import Failures, PlacementSection, Rollout
from crossfeed.cluster.deployment.routing import RouterSection
from crossfeed.cluster.deployment.section import ANY_CASE, Section, SectionConflict
from crossfeed.cluster.deployment.speculation import SpeculationSection
from crossfeed.cluster.deployment.units import Size

VERSION = 1

_Name = Annotated[str, Field(min_length=1)]


class Limits(Section):
    """Where a limit is None, the ranks choose it from the model and the device."""

    max_context: Annotated[int, Field(ge=2)] | None = None
    max_running: PositiveInt | None = None
    max_step_tokens: PositiveInt | None = None
    memory_fraction: float = Field(default=0.9, gt=0, le=1, allow_inf_nan=False)


class Cache(Section):
    page_size: int | None = None
    max_tokens: PositiveInt | None = None
    prefix_caching: bool = True
    host_memory: Size = Field(default=0, description="For each rank, to keep the pages that leave its device")
    dtype: Annotated[Literal["auto", "fp8"], ANY_CASE] = "auto"

    @field_validator("page_size")
    @classmethod
    def _power_of_two(cls, size: int | None) -> int | None:
        if size is not None and (not 4 <= size <= 256 or size.bit_count() != 1):
            raise ValueError(f"must be a power of two from 4 to 256, not {size}")
        return size


class Deployment(Section):
    version: int = VERSION
    model: _Name
    revision: _Name | None = None
    served_names: tuple[_Name, ...] = ()  # empty: `model` as written
    engine: Annotated[Literal["native", "vllm"], ANY_CASE] = "native"
    engine_args: dict[str, JsonValue] = Field(default={}, description="More arguments for vLLM's engine.")
    device: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], ANY_CASE] = "auto"
    fp8_products: bool = False
    limits: Limits = Limits()
    cache: Cache = Cache()
    prefill: GroupLayout = GroupLayout()
    decode: Annotated[GroupLayout, AfterValidator(check_decode)] = GroupLayout()
    experts: Annotated[Experts, AfterValidator(check_something_to_balance)] = Experts()
    router: RouterSection = RouterSection()
    speculation: SpeculationSection = SpeculationSection()
    autoscaling: Autoscaling = Autoscaling()
    failures: Failures = Failures()
    rollout: Rollout = Rollout()
    placement: PlacementSection = PlacementSection()

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"this release reads version {VERSION}, not {version}")
        return version

    @model_validator(mode="after")
    def _settings_have_an_engine(self) -> "Deployment":
        if self.engine_args and self.engine != "vllm":
            raise SectionConflict("engine_args", "needs engine: vllm")
        if self.prefill.context_parallel > 1 and self.engine != "native":
            raise SectionConflict("prefill.context_parallel", "needs engine: native")
        return self

    @property
    def cache_tiers(self) -> list[str]:
        """The keys that take the prefix cache beyond one device, if they are set."""
        pulls = self.router.peer_pull in ("auto", "always")
        return ["cache.host_memory"] * bool(self.cache.host_memory) + ["router.peer_pull"] * pulls

    @model_validator(mode="after")
    def _tiers_have_a_cache(self) -> "Deployment":
        for key in self.cache_tiers:
            if self.engine != "native":
                raise SectionConflict(key, "needs engine: native")
            if not self.cache.prefix_caching:
                raise SectionConflict(key, "needs cache.prefix_caching: true")
        return self

    @model_validator(mode="after")
    def _can_speculate(self) -> "Deployment":
        if self.speculation.method != "none" and self.engine != "native":
            raise SectionConflict(
                "speculation.method", "needs engine: native; vLLM's own is engine_args.speculative_config"
            )
        self.speculation.check_fits("prefill", self.prefill)
        self.speculation.check_fits("decode", self.decode)
        return self

    @model_validator(mode="after")
    def _can_serve(self) -> "Deployment":
        always_splits = self.router.remote_prefill == "always"
        self.autoscaling.check_fits({"prefill": self.prefill, "decode": self.decode}, always_splits)
        if self.autoscaling.acts:  # it starts groups when requests come
            return self
        if self.decode.groups == 0:
            raise SectionConflict("decode.groups", "must be at least 1, unless autoscaling scales it to zero")
        if always_splits and self.prefill.groups == 0:
            raise SectionConflict(
                "router.remote_prefill", "always needs a prefill group, but prefill.groups is 0"
            )
        return self
