"""Everything that can be settled about a deployment before a process is started for it, whatever its engine."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import BaseModel

from crossfeed.cluster.deployment import Deployment
from crossfeed.core.protocol.roles import Capability, Role
from crossfeed.workers.worker import WorkerSettings


class DraftFacts(BaseModel, frozen=True):
    """Of a draft model that has a checkpoint of its own. It changes no token."""

    model: str
    commit: str | None
    folder: Path


class ModelFacts(BaseModel, frozen=True):
    """What routers must know. The first four say which tokens the model computes."""

    engine: str
    model: str  # a hub name, or an absolute folder
    commit: str | None  # None for a folder
    dtype: str
    folder: Path
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_context: int  # a small pool may lower it
    capabilities: tuple[Capability, ...]
    draft: DraftFacts | None = None


class Sharing(NamedTuple):
    """The ranks that start together on one device."""

    device: str
    kind: str  # cpu or cuda
    free_bytes: int  # before they load
    weight_bytes: tuple[int, ...]  # of each
    roles: tuple[Role, ...]  # whose layout each has


class EngineSpec(Protocol):
    """Any method may raise SetupError."""

    @property
    def facts(self) -> ModelFacts: ...

    def fetch(self) -> None:
        """Brings the weights to this machine, and checks them against the config."""

    def host_settings(self, role: Role, kind: str) -> WorkerSettings:
        """For a group with that role's layout, on cpu or cuda."""

    def rank_weight_bytes(self, role: Role) -> int:
        """Of the rank that has most. 0 if unknown."""

    def check_fit(self, sharing: Sharing) -> None:
        """Refuses weights that cannot fit, before any is read."""

    def size_pool(self, sharing: Sharing, free_when_loaded: int) -> int | None:
        """Each rank's number of pages, or None if the engine sizes its own pool."""


def resolve_spec(deployment: Deployment) -> EngineSpec:
    """From the config alone, so that what cannot work is refused before the weights are fetched."""
    # These import torch, which takes seconds.
    from crossfeed.cluster.planning import native_spec, vllm_spec

    return (
        vllm_spec.resolve_spec(deployment)
        if deployment.engine == "vllm"
        else native_spec.resolve_spec(deployment)
    )


def weights_revision(facts: ModelFacts | DraftFacts) -> str:
    """A folder has no commit. Its files' sizes and times stand in, so that a change in place is noticed."""
    if facts.commit:
        return facts.commit
    files = sorted(
        file for pattern in ("*.safetensors", "*.json", "*.jinja") for file in facts.folder.glob(pattern)
    )
    return digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
