"""Reads a file that is either a deployment or the Helm chart's values, which hold one under `deployment`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from crossfeed.cluster.deployment.fields import Size
from crossfeed.cluster.deployment.keys import dotted
from crossfeed.cluster.deployment.loading import load_deployment
from crossfeed.cluster.deployment.schema import Deployment
from crossfeed.cluster.deployment.sources import read_chart_values
from crossfeed.core.errors import SetupError, format_bytes
from crossfeed.core.files import read_text
from crossfeed.core.protocol.roles import Role

log = logging.getLogger(__name__)

DEFAULT_GPUS_PER_NODE = 8  # the chart's workers.gpus

_Count = Annotated[int, Field(strict=True, ge=0)]
_EXPECTED = {"int_type": "a whole number", "model_type": "a mapping", "dict_type": "a mapping"}


class Workers(BaseModel):
    """The keys that are read here. Helm checks the others. One that is null may be set by another values file."""

    min: _Count | None = None
    max: _Count | None = None
    gpus: _Count | None = None
    memory: Size | None = None
    gpu_resource: str | None = Field(default=None, alias="gpuResource")


class _Chart(BaseModel):
    workers: Workers | None = None
    weights: dict[str, Any] | None = None


class HelmValues(NamedTuple):
    deployment: Deployment  # with the command line's changes
    others: dict[str, Any]  # the other values, as written. A deployment file has none

    @property
    def workers(self) -> Workers:
        return _Chart.model_validate(self.others).workers or Workers()

    @property
    def gpus_per_node(self) -> int:
        return self.workers.gpus or DEFAULT_GPUS_PER_NODE

    def warn_of_unfit_workers(self, architecture: str | None) -> None:
        """These are not errors: the command line may be trying what the file does not yet provide for."""
        workers, per_node = self.workers, self.gpus_per_node
        needed = max_ranks(self.deployment) * (self.deployment.placement.devices_per_rank or 1)
        if workers.max is not None and workers.gpus != 0 and needed > workers.max * per_node:
            log.warning(
                f"workers.max is {workers.max}, with {per_node} GPUs each, but the groups need up to {needed:g}. "
                "The chart refuses that"
            )
        offload = self.deployment.cache.host_memory * per_node
        if workers.memory and workers.gpus != 0 and workers.memory <= offload:
            log.warning(
                f"workers.memory is {format_bytes(workers.memory)}, but cache.host_memory alone takes "
                f"{format_bytes(offload)} for {per_node} ranks"
            )
        vendor, other = ("amd", "nvidia") if (architecture or "").startswith("gfx") else ("nvidia", "amd")
        if architecture and (workers.gpu_resource or "").startswith(other):
            log.warning(f"workers.gpuResource is {workers.gpu_resource}, but --gpu needs {vendor}.com/gpu")


def max_ranks(deployment: Deployment) -> int:
    """The most that run at once, without a rollout's surge."""
    policy, sections = deployment.autoscaling, {role: deployment.section(role) for role in Role}
    if not policy.acts:
        return sum(each.groups * each.ranks for each in sections.values())
    ranks = sum(policy.bounds(role, each.groups)[-1] * each.ranks for role, each in sections.items())
    return min(ranks, policy.max_gpus or ranks)


def load_values(file: Path | None, assignments: Sequence[str] = (), **flags: str | None) -> HelmValues:
    """Takes the arguments of `load_deployment`. Like the chart, it puts workers without GPUs on the CPU."""
    try:
        others = read_chart_values(read_text(file), str(file)) if file else {}
        _Chart.model_validate(others)
    except RecursionError:
        raise SetupError(f"{file}: the YAML is nested too deeply, or includes itself") from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        if expected := _EXPECTED.get(first["type"]):
            cause = f"should be {expected}, not {first['input']!r}"
        raise SetupError(f"{file}: {dotted(first['loc'])}: {cause}") from None
    values = HelmValues(load_deployment(file, assignments, section="deployment", **flags), others)
    if values.workers.gpus == 0 and values.deployment.device == "auto":
        return values._replace(deployment=values.deployment.model_copy(update={"device": "cpu"}))
    return values
