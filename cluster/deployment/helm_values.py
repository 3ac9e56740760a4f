"""Reads a file that is either a deployment or the Helm chart's values, which hold one under `deployment`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from crossfeed.cluster.deployment.loading import load_deployment
from crossfeed.cluster.deployment.schema import Deployment
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text

DEFAULT_GPUS_PER_NODE = 8  # the chart's workers.gpus


class HelmValues(NamedTuple):
    deployment: Deployment  # with the command line's changes
    others: dict[str, Any]  # the other values, as written. A deployment file has none

    @property
    def gpus_per_node(self) -> int:
        return int((self.others.get("workers") or {}).get("gpus") or DEFAULT_GPUS_PER_NODE)


def load_values(file: Path | None, assignments: Sequence[str] = (), **flags: str | None) -> HelmValues:
    """Takes the arguments of `load_deployment`. Like the chart, it puts workers without GPUs on the CPU."""
    deployment = load_deployment(file, assignments, section="deployment", **flags)
    try:
        values = yaml.safe_load(read_text(file).replace("\t", " ")) if file else None
    except (yaml.YAMLError, ValueError):
        values = (
            None  # a deployment may hold what only `load_deployment` reads, such as a revision 2024-13-45
        )
    if not isinstance(values, dict) or "deployment" not in values:
        return HelmValues(deployment, {})
    workers = values.get("workers") or {}
    gpus = workers.get("gpus", DEFAULT_GPUS_PER_NODE) if isinstance(workers, dict) else None
    if type(gpus) is not int or gpus < 0:
        raise SetupError(f"{file}: workers.gpus: should be a whole number of GPUs, such as 8")
    if not gpus and deployment.device == "auto":
        deployment = deployment.model_copy(update={"device": "cpu"})
    return HelmValues(deployment, {key: value for key, value in values.items() if key != "deployment"})
