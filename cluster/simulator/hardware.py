"""Where a simulation's sizes and step costs come from."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from pydantic import ValidationError

from crossfeed.cluster.autoscaler.profile import LayoutProfile, Profile
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text
from crossfeed.core.layout import Layout

ASSUMED_START_SECONDS = 300.0
ASSUMED_LINK_BYTES_PER_SECOND = 40e9  # one 400 Gbit/s port

# A replica's part of a step: prompt tokens, their query-key pairs, decodes, and the decodes' context tokens.
# It is a plain tuple, since a simulation makes millions.
StepWork = tuple[int, int, int, int]
StepTimer = Callable[
    [Sequence[StepWork]], float
]  # a step's seconds, from the work of each replica that has any


class Hardware(Protocol):
    source: str  # "measured" or "estimated"
    description: str
    start_seconds: float
    kv_bytes_per_token: float
    link_bytes_per_second: float

    def profile(self, layout: Layout) -> LayoutProfile:
        """Raises SetupError for a layout that does not fit, or is not known."""

    def alternatives(self, layouts: Sequence[Layout]) -> list[Layout]:
        """The layouts that a search should try, beside these."""

    def caveats(self, layouts: Sequence[Layout]) -> list[str]: ...


class Measured:
    """A profile, with the deployment's own limits in place of those that it was measured under."""

    source = "measured"

    def __init__(self, profile: Profile, name: str, deployment: Deployment) -> None:
        self.description = f"measured on {profile.model} ({name})"
        self.start_seconds = profile.start_seconds or ASSUMED_START_SECONDS
        self.kv_bytes_per_token = profile.kv_bytes_per_token
        self.link_bytes_per_second = profile.link_bytes_per_second or ASSUMED_LINK_BYTES_PER_SECOND
        self._model, self._name, self._deployment = profile.model, name, deployment
        self._layouts = {each.layout: each for each in profile.layouts}

    def profile(self, layout: Layout) -> LayoutProfile:
        if (measured := self._layouts.get(layout)) is None:
            known = "; ".join(map(describe, self._layouts))
            raise SetupError(f"{self._name} has no costs for groups of {describe(layout)}, only for: {known}")
        limits, cache = self._deployment.limits, self._deployment.cache
        page_size = cache.page_size or measured.page_size
        pages = max(min(measured.size.pool_tokens, cache.max_tokens or 2**62) // page_size, 1)
        return measured.model_copy(
            update={
                "max_running": limits.max_running or measured.max_running,
                "max_step_tokens": limits.max_step_tokens or measured.max_step_tokens,
                "max_context": min(limits.max_context or measured.max_context, pages * page_size),
                "page_size": page_size,
                "pages": pages,
            }
        )

    def alternatives(self, layouts: Sequence[Layout]) -> list[Layout]:
        complete = [
            each for each in self._layouts.values() if each.measured_prompts and each.largest_batch != 0
        ]
        return [each.layout for each in complete if each.layout not in layouts]

    def caveats(self, layouts: Sequence[Layout]) -> list[str]:
        notes = []
        if self._model != self._deployment.model:
            notes.append(
                f"the profile is of {self._model}, and the deployment names {self._deployment.model}"
            )
        for layout in layouts:
            measured = self.profile(layout)
            if not measured.measured_prompts or measured.largest_batch == 0:
                work = "decoding" if measured.measured_prompts else "computing prompts"
                notes.append(
                    f"groups of {describe(layout)} were never measured {work}, so that cost is assumed"
                )
        return notes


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
