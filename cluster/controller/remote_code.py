"""Keeps an admin call from choosing code for the ranks to run. Only the controller's own file or flags may."""

import re

from crossfeed.cluster.deployment import Deployment
from crossfeed.core.errors import ErrorCode, RequestError

# vLLM's arguments that say where a model, a draft model, a tokenizer or their code comes from.
_CODE_SOURCE = re.compile(
    r"model(?!_len)|tokenizer|revision|^hf_|^spec|config_format|download_dir|generation_config"
)


def check_remote_code(current: Deployment, new: Deployment) -> None:
    """Raises RequestError if `new` would run any checkpoint's code that `current` does not."""
    if (sources := _trusted_sources(new)) and sources != _trusted_sources(current):
        raise RequestError(
            "a call may keep trust_remote_code, but may not turn it on, or change the model or its revision under it: "
            "change the controller's own deployment file",
            ErrorCode.PERMISSION_DENIED,
        )


def _trusted_sources(deployment: Deployment) -> dict[str, object]:
    """Empty without `trust_remote_code`, which vLLM also reads inside other arguments."""
    arguments = {name.lstrip("-").replace("-", "_"): value for name, value in deployment.engine_args.items()}
    if not (trusting := {name: value for name, value in arguments.items() if _trusts(name, value)}):
        return {}
    sources = {name: value for name, value in arguments.items() if _CODE_SOURCE.search(name)}
    return {**trusting, **sources, "checkpoint": (deployment.model, deployment.revision)}


def _trusts(name: str, value: object) -> bool:
    if "trust_remote_code" in name.replace("-", "_"):
        return bool(value)
    if isinstance(value, dict):
        return any(_trusts(*item) for item in value.items())
    return "trust_remote_code" in str(value)
