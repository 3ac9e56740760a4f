"""The deployment's keys. They are public: add, but never rename."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue, PositiveInt, field_validator, model_validator

from crossfeed.cluster.deployment.autoscaling import AutoscalingSection
from crossfeed.cluster.deployment.fields import ANY_CASE, NonEmptyStr, Section, SectionConflict, Size
from crossfeed.cluster.deployment.layout import ExpertsSection, GroupLayout, check_decode, check_eplb_has_ep
from crossfeed.cluster.deployment.operations import (
    FailuresSection,
    PlacementSection,
    RolloutSection,
    RouterSection,
)
from crossfeed.cluster.deployment.speculation import SpeculationSection
from crossfeed.core.model_options import MoeBackendName
from crossfeed.core.protocol.roles import Role

VERSION = 1
# A decode group's default token budget: over all its replicas, and the least with which each still prefills well.
_DECODE_GROUP_STEP_TOKENS, _MIN_DECODE_STEP_TOKENS = 65_536, 2048


class LimitsSection(Section):
    """The engine's limits. The ranks choose a null limit from the model and the device."""

    max_context: Annotated[int, Field(ge=2)] | None = None
    max_running: PositiveInt | None = Field(default=None, description="Running requests in a replica.")
    max_step_tokens: PositiveInt | None = Field(default=None, description="Chunked prefill's token budget.")
    memory_fraction: float = Field(default=0.9, gt=0, le=1, allow_inf_nan=False)


class CacheSection(Section):
    page_size: int | None = None
    max_tokens: PositiveInt | None = None
    prefix_caching: bool = True
    host_memory: Size = Field(default=0, description="Each rank's memory for CPU offload of the KV cache.")
    dtype: Annotated[Literal["auto", "fp8"], ANY_CASE] = "auto"

    @field_validator("page_size")
    @classmethod
    def _power_of_two(cls, size: int | None) -> int | None:
        if size is not None and (not 4 <= size <= 256 or size.bit_count() != 1):
            raise ValueError(f"must be a power of two from 4 to 256, not {size}")
        return size


class Deployment(Section):
    version: int = VERSION
    model: NonEmptyStr
    revision: NonEmptyStr | None = None
    served_names: tuple[NonEmptyStr, ...] = ()  # empty: `model` as written
    engine: Annotated[Literal["native", "vllm"], ANY_CASE] = "native"
    engine_args: dict[str, JsonValue] = Field(default={}, description="More arguments for vLLM's engine.")
    device: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], ANY_CASE] = "auto"
    fp8_products: bool | Annotated[Literal["auto"], ANY_CASE] = Field(
        default="auto",
        description="Quantize activations, for FP8 GEMMs (W8A8). `auto`: for FP8 weights in bfloat16 on a GPU.",
    )
    moe_backend: Annotated[MoeBackendName, ANY_CASE] = Field(
        default="auto", description="The kernels for block-FP8 experts. `auto`: DeepGEMM where it is faster."
    )
    deterministic: bool = Field(
        default=False,
        description="Batch invariance: a request's tokens and logprobs are the same bit for bit.",
    )
    limits: LimitsSection = LimitsSection()
    cache: CacheSection = CacheSection()
    prefill: GroupLayout = GroupLayout()
    decode: Annotated[GroupLayout, AfterValidator(check_decode)] = GroupLayout()
    experts: Annotated[ExpertsSection, AfterValidator(check_eplb_has_ep)] = ExpertsSection()
    router: RouterSection = RouterSection()
    speculation: SpeculationSection = SpeculationSection()
    autoscaling: AutoscalingSection = AutoscalingSection()
    failures: FailuresSection = FailuresSection()
    rollout: RolloutSection = RolloutSection()
    placement: PlacementSection = PlacementSection()

    def section(self, role: Role) -> GroupLayout:
        return self.prefill if role == Role.PREFILL else self.decode

    @property
    def has_prefill(self) -> bool:
        """Whether there is a prefill group, now or under any autoscaling."""
        policy, groups = self.autoscaling, self.prefill.groups
        return bool(groups or (policy.acts and policy.bounds(Role.PREFILL, groups)[-1]))

    @property
    def is_colocated(self) -> bool:
        """Whether decode groups compute all prompts, now and under any autoscaling."""
        return self.router.remote_prefill == "never" or not self.has_prefill

    def limits_for(self, role: Role) -> LimitsSection:
        """`limits`, with the role's own in their place. A colocated group falls back on prefill's token budget."""
        own, colocated = self.section(role), self.prefill.max_step_tokens if self.is_colocated else None
        return self.limits.model_copy(
            update={
                "max_running": own.max_running or self.limits.max_running,
                "max_step_tokens": own.max_step_tokens or colocated or self.limits.max_step_tokens,
            }
        )

    def step_tokens(self, role: Role, default: int, replicas_in_step: int) -> int:
        """A replica's token budget. A wide decode group's default is lower, as buffers hold every replica's tokens."""
        if role is Role.DECODE and not self.is_colocated:
            default = min(
                default, max(_DECODE_GROUP_STEP_TOKENS // replicas_in_step, _MIN_DECODE_STEP_TOKENS)
            )
        return self.limits_for(role).max_step_tokens or default

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"this release reads version {VERSION}, not {version}")
        return version

    @model_validator(mode="after")
    def _check_engine_keys(self) -> "Deployment":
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
    def _cache_tiers_need_prefix_caching(self) -> "Deployment":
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
    def _can_be_deterministic(self) -> "Deployment":
        if not self.deterministic:
            return self
        if self.engine != "native":
            raise SectionConflict("deterministic", "needs engine: native")
        if self.moe_backend == "deepgemm":
            raise SectionConflict(
                "moe_backend",
                "must be auto or crossfeed with deterministic: DeepGEMM runs only large batches",
            )
        for role in Role if self.has_prefill else [Role.DECODE]:
            if obstacle := self.why_not_deterministic(role):
                raise SectionConflict(*obstacle)
        return self

    def why_not_deterministic(self, role: Role) -> tuple[str, str] | None:
        """The key, if any, with which the role's groups would not agree bit for bit with all others, and why."""
        group, tp_size = self.section(role), self.decode.tensor_parallel
        if group.tensor_parallel != tp_size:
            why = f"must equal decode.tensor_parallel ({tp_size}) with deterministic: each TP size rounds its own way"
            return f"{role}.tensor_parallel", why
        if group.fp8_dispatch is True:
            return (
                f"{role}.fp8_dispatch",
                "cannot be set with deterministic: a group of one rank does not quantize",
            )
        return None

    @model_validator(mode="after")
    def _can_serve(self) -> "Deployment":
        always_disaggregates = self.router.remote_prefill == "always"
        self.autoscaling.check_fits({"prefill": self.prefill, "decode": self.decode}, always_disaggregates)
        if self.autoscaling.acts:  # it starts groups when requests come
            return self
        if self.decode.groups == 0:
            raise SectionConflict("decode.groups", "must be at least 1, unless autoscaling scales it to zero")
        if always_disaggregates and self.prefill.groups == 0:
            raise SectionConflict(
                "router.remote_prefill", "always needs a prefill group, but prefill.groups is 0"
            )
        return self
