"""Writes a planned deployment as the Helm chart's values."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.helm_values import max_ranks
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.cluster.simulator.hardware import roles_in_use

_CPUS_PER_GPU, _GIB_PER_GPU, _SHARED_GIB_PER_GPU = 4, 32, 2  # as the chart's defaults
_DEFAULT_WEIGHTS_TIB = 1
_WEIGHTS_HEADROOM = 1.5  # for the drafter, compiled kernels and files in flight
_LINE_WIDTH = 116


class _HelmDumper(yaml.SafeDumper):
    """Also quotes the text that only Helm's parser takes for a number or a boolean, such as the tag 1234e56."""


_HelmDumper.add_implicit_resolver(
    "!quoted", re.compile(r"([yYnN]|[-+]?[0-9_]*\.?[0-9_]+([eE][-+]?[0-9]+)?)$"), None
)


def helm_values(deployment: Deployment, hardware: Estimated, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` values stay, but for the number and size of the workers."""
    gpu, roles = hardware.gpu, roles_in_use(deployment)
    widths = [deployment.section(role).ranks for role in roles]
    widest = max(widths)
    # Groups that do not divide a node leave the rest of it idle.
    usable = min(gpu.per_node - gpu.per_node % min(ranks, gpu.per_node) for ranks in widths)
    gpus = max_ranks(deployment) + widest * deployment.rollout.max_surge
    offload_gib = math.ceil(deployment.cache.host_memory / 2**30)
    workers: dict[str, Any] = {
        "max": -(-gpus // usable),
        "gpus": gpu.per_node,
        **({"gpuResource": "amd.com/gpu"} if gpu.architecture.startswith("gfx") else {}),
        "cpus": _CPUS_PER_GPU * gpu.per_node,
        "memory": f"{(_GIB_PER_GPU + offload_gib) * gpu.per_node}Gi",
        "sharedMemory": f"{_SHARED_GIB_PER_GPU * gpu.per_node}Gi",
    }
    own = dict(given.get("workers") or {})
    if widest > gpu.per_node or (len(roles) > 1 and workers["max"] > 1):
        workers["lockMemory"] = True
        if not own.get("hostNetwork"):
            workers["rdma"] = {"resources": {"rdma/ib": gpu.per_node}}
    workers |= {key: value for key, value in own.items() if key not in ("max", "gpus")}
    workers["max"] = max(workers["max"], workers.get("min") or 0)

    values = {"deployment": _written(deployment), "workers": workers}
    values |= {key: value for key, value in given.items() if key != "workers"}
    weights, tib = given.get("weights") or {}, math.ceil(hardware.weight_bytes * _WEIGHTS_HEADROOM / 2**40)
    if tib > _DEFAULT_WEIGHTS_TIB and weights.get("storage") != "node":
        values["weights"] = {"size": f"{tib}Ti", **weights}
    return values


def as_yaml(values: Mapping[str, Any], comments: Sequence[str]) -> str:
    lines = [
        line for comment in comments for line in textwrap.wrap(comment, _LINE_WIDTH, break_on_hyphens=False)
    ]
    body = yaml.dump(
        dict(values),
        Dumper=_HelmDumper,
        sort_keys=False,
        default_flow_style=None,
        width=_LINE_WIDTH,
        allow_unicode=True,
    )
    return "".join(f"# {line}\n" for line in lines) + body


def _written(deployment: Deployment) -> dict[str, Any]:
    """The keys that differ from their defaults, and each role's size."""
    keys = deployment.model_dump(mode="json", exclude_defaults=True)
    for role, section in (("prefill", deployment.prefill), ("decode", deployment.decode)):
        size = {"groups": section.groups, "ranks": section.ranks} if section.groups else {"groups": 0}
        keys[role] = size | keys.get(role, {})
    return {key: keys[key] for key in Deployment.model_fields if key in keys}
