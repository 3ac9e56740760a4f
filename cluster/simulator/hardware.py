"""Where a simulation's sizes and step costs come from."""

import json
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import ValidationError

from crossfeed.cluster.autoscaler.members import ReplicaSize
from crossfeed.cluster.autoscaler.profile import Profile
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text
from crossfeed.core.kv_cache.cpu_offload import HostSize
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Role

ASSUMED_START_SECONDS = 300.0
ASSUMED_LINK_BYTES_PER_SECOND = 40e9  # one 400 Gbit/s port
HOST_BYTES_PER_SECOND = 47e9  # from pinned memory to one H200, measured
_PROFILED_KEYS = (
    *(
        "dtype",
        "fp8_products",
        "moe_backend",
        "cache.dtype",
        "limits.memory_fraction",
        "experts",
        "speculation",
    ),
    *(f"{role}.{key}" for role in Role for key in ("all_to_all", "fp8_dispatch", "two_batch_overlap")),
)

# A replica's part of a step: prompt tokens, their query-key pairs, decodes, and the decodes' context tokens.
# It is a plain tuple, since a simulation makes millions.
StepWork = tuple[int, int, int, int]
StepTimer = Callable[
    [Sequence[StepWork]], float
]  # a step's seconds, from the work of each replica that has any


Basis = Literal["measured", "published", "scaled", "assumed", "ignored"]


class CostSource(NamedTuple):
    """Where a part of the costs comes from. The fields are keys of the JSON, and so are public."""

    part: str
    basis: Basis
    detail: str

    def __str__(self) -> str:
        return f"{self.part} ({self.basis}): {self.detail}"


class GroupModel(NamedTuple):
    """A role's group on some hardware."""

    layout: Layout
    size: ReplicaSize
    steps_together: bool  # its DP replicas share experts by EP, and so step in sync
    step_seconds: StepTimer
    host: HostSize
    rank_bytes_per_token: float  # of KV
    snapshot_interval: int | None = None
    max_graph_tokens: int | None = None
    async_scheduling: bool = False  # a step is then planned as the one before it begins
    extra_decode_tokens: int = 0  # that drafts add to a full decode batch


class Hardware(Protocol):
    source: str  # "measured" or "estimated"
    description: str
    start_seconds: float
    frontend_seconds: float  # that HTTP and the router add to a first token
    kv_bytes_per_token: float
    link_bytes_per_second: float

    def group(self, deployment: Deployment, role: Role) -> GroupModel:
        """Raises SetupError for a layout that does not fit, or is not known."""

    def alternatives(self, layouts: list[Layout]) -> list[Layout]:
        """The layouts that a search should try, beside these. They need not fit."""

    def sources(self, deployment: Deployment) -> list[CostSource]: ...


class Measured:
    """A profile, with the deployment's own limits in place of those that it was measured under."""

    source = "measured"
    frontend_seconds = 0.0

    def __init__(self, profile: Profile, name: str) -> None:
        self.description = f"measured on {profile.model} ({name})"
        self.start_seconds = profile.start_seconds or ASSUMED_START_SECONDS
        self.kv_bytes_per_token = profile.kv_bytes_per_token
        self.link_bytes_per_second = profile.link_bytes_per_second or ASSUMED_LINK_BYTES_PER_SECOND
        self._profile, self._name = profile, name
        self._layouts = {each.layout: each for each in profile.layouts}

    def group(self, deployment: Deployment, role: Role) -> GroupModel:
        layout, cache = deployment.section(role).layout, deployment.cache
        if (measured := self._layouts.get(layout)) is None:
            known = "; ".join(map(describe, self._layouts))
            raise SetupError(f"{self._name} has no costs for groups of {describe(layout)}, only for: {known}")
        page_size, costs = cache.page_size or measured.page_size, measured.costs
        pages = max(min(measured.size.pool_tokens, cache.max_tokens or 2**62) // page_size, 1)
        size = ReplicaSize(
            deployment.limits_for(role).max_running or measured.max_running,
            deployment.step_tokens(
                role, measured.max_step_tokens, layout.dp_size if measured.steps_together else 1
            ),
            min(deployment.limits.max_context or measured.max_context, pages * page_size),
            page_size,
            pages,
        )
        token_bytes = max(
            self.kv_bytes_per_token / layout.pp_size, 1
        )  # as if TP replicated the KV, as MLA does
        return GroupModel(
            layout,
            size,
            measured.steps_together,
            lambda work: max([costs.seconds(*each) for each in work]),
            HostSize(int(cache.host_memory / token_bytes / page_size)),
            token_bytes,
        )

    def alternatives(self, layouts: list[Layout]) -> list[Layout]:
        complete = [
            each for each in self._layouts.values() if each.measured_prompts and each.largest_batch != 0
        ]
        return [each.layout for each in complete if each.layout not in layouts]

    def sources(self, deployment: Deployment) -> list[CostSource]:
        roles, model = roles_in_use(deployment), self._profile.model
        sources = [CostSource("steps", "measured", f"by {self._name}")]
        if model != deployment.model:
            sources.append(
                CostSource("model", "ignored", f"the profile is of {model}, not {deployment.model}")
            )
        for layout in dict.fromkeys(deployment.section(role).layout for role in roles):
            measured = self._layouts[layout]
            if not measured.measured_prompts or measured.largest_batch == 0:
                work = "decoding" if measured.measured_prompts else "computing prompts"
                detail = f"groups of {describe(layout)} were never measured {work}"
                sources.append(CostSource("steps", "assumed", detail))
        if len(roles) > 1:
            sources.append(link_source(self._profile.link_bytes_per_second, f"by {self._name}"))
        defaults = Deployment(model=model)
        if keys := [
            key for key in _PROFILED_KEYS if attrgetter(key)(deployment) != attrgetter(key)(defaults)
        ]:
            detail = "each counts only as it was when the profile was measured"
            sources.append(CostSource(", ".join(keys), "ignored", detail))
        return sources


def roles_in_use(deployment: Deployment) -> list[Role]:
    policy = deployment.autoscaling
    has_prefill = deployment.prefill.groups or (policy.acts and policy.bounds(Role.PREFILL, 0)[-1])
    return [Role.DECODE, *[Role.PREFILL] * bool(has_prefill)]


def link_source(measured: float | None, by: str) -> CostSource:
    speed = f"{(measured or ASSUMED_LINK_BYTES_PER_SECOND) / 1e9:.3g} GB/s into each replica"
    return (
        CostSource("KV transfer", "measured", f"{speed}, {by}")
        if measured
        else CostSource("KV transfer", "assumed", speed)
    )


def describe(layout: Layout) -> str:
    degrees = (
        ("tensor_parallel", layout.tp_size),
        ("pipeline_parallel", layout.pp_size),
        ("context_parallel", layout.cp_size),
    )
    ranks = f"{layout.ranks} rank{'s' * (layout.ranks > 1)}"
    return ", ".join([ranks, *(f"{name} {degree}" for name, degree in degrees if degree > 1)])


def read_profile(path: Path) -> Profile:
    try:
        content = json.loads(read_text(path, "replace"), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: {error}") from None
    if not isinstance(content, dict) or content.get("version") != 1:
        raise SetupError(f"{path}: not a profile of version 1, as `crossfeed profile` writes")
    try:
        return Profile.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name.lower() in values:
            raise ValueError(f"{name}: repeated key")
        values[name.lower()] = value
    return values
