"""Chooses the engine that resolves a deployment."""

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engine_spec import EngineSpec


def resolve_spec(deployment: Deployment) -> EngineSpec:
    """Resolves a deployment from the config alone, so that a bad one is refused before the download."""
    from crossfeed.cluster.planning import native_spec, vllm_spec  # these import torch, which takes seconds

    resolve = vllm_spec.resolve_spec if deployment.engine == "vllm" else native_spec.resolve_spec
    return resolve(deployment)
