"""The engine spec: a deployment resolved against its model's config, before any rank starts."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import BaseModel

from crossfeed.core.protocol.roles import Capability, Role
from crossfeed.workers.worker import WorkerSettings


class DraftFacts(BaseModel, frozen=True):
    """A draft model that has a checkpoint of its own. It changes no output token."""

    model: str
    commit: str | None
    folder: Path


class ModelFacts(BaseModel, frozen=True):
    """What routers must know about a model. The first four fields determine its outputs."""

    engine: str
    model: str  # a hub name, or an absolute folder
    commit: str | None  # None for a folder
    dtype: str
    folder: Path
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_context: int  # a small KV cache may lower it
    capabilities: tuple[Capability, ...]
    draft: DraftFacts | None = None
    has_ring_buffers: bool = False


class Sharing(NamedTuple):
    """The ranks that start together on one device."""

    device: str
    kind: str  # cpu or cuda
    free_bytes: int  # before they load
    weight_bytes: tuple[int, ...]  # of each rank
    roles: tuple[Role, ...]  # whose layout each rank has


class EngineSpec(Protocol):
    """What the controller needs to start an engine's ranks. Any method may raise SetupError."""

    @property
    def facts(self) -> ModelFacts: ...

    @property
    def has_experts(self) -> bool: ...

    def fetch(self) -> None:
        """Downloads the weights to this machine, and checks them against the config."""

    def worker_settings(self, role: Role, kind: str) -> WorkerSettings:
        """Returns the workers' settings for a group with that role's layout, on cpu or cuda."""

    def rank_weight_bytes(self, role: Role) -> int:
        """Returns the largest rank's weight bytes, or 0 if unknown."""

    def check_fit(self, sharing: Sharing) -> None:
        """Refuses weights that cannot fit, before any is read."""

    def size_pool(
        self, sharing: Sharing, free_when_loaded: int, free_under_ulimit: int | None = None
    ) -> int | None:
        """Returns each rank's number of KV pages, or None if the engine sizes its own cache."""


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
