"""Releases: deployments with their revision and device pinned, so that later groups match earlier ones. Pure."""

import math
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, Field

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engine_spec import ModelFacts, digest
from crossfeed.core.protocol.roles import Role

# Changing these restarts no worker. The roles' sections and limits, the model and the device are compared apart.
_NON_WORKER_KEYS = {
    *("version", "served_names", "router", "autoscaling", "rollout", "placement", "failures"),
    *("prefill", "decode", "model", "revision", "dtype", "device", "limits"),
}


class Release(BaseModel, frozen=True, populate_by_name=True):
    deployment: Deployment
    facts: ModelFacts
    revision: str
    kind: str  # cpu or cuda
    devices_per_rank: Annotated[float, Field(alias="share")]
    draft_revision: str | None = None
    small_files: dict[str, str] = {}  # a digest of each file but the weights, and of each key of a config

    @cached_property
    def model_id(self) -> str:
        """A stream moves only between groups with the same id. With `deterministic`, they agree bit for bit."""
        identity: list[object] = [self.facts.engine, self.facts.model, self.revision, self.facts.dtype]
        if (deployment := self.deployment).deterministic:
            fp8 = deployment.cache.dtype, deployment.fp8_products
            identity += [self.kind, deployment.decode.tensor_parallel, *fp8]
        return digest(identity)

    @cached_property
    def builds(self) -> dict[Role, str]:
        """A digest for each role's layout, equal between releases whose groups are interchangeable."""
        shared = self.deployment.model_dump(mode="json", exclude=_NON_WORKER_KEYS)
        timeout = self.deployment.failures.transfer_timeout
        fixed = [self.model_id, self.draft_revision, self.kind, timeout, shared]

        def own(role: Role) -> list[object]:
            limits = self.deployment.limits_for(role).model_dump(mode="json")
            return [
                limits,
                self.deployment.section(role).model_dump(mode="json", exclude={"groups", *limits}),
            ]

        return {role: digest([fixed, own(role)]) for role in Role}

    @cached_property
    def rank_weights(self) -> dict[Role, str]:
        """A digest for each role's layout, equal between groups whose ranks hold the same tensors.

        Empty where they cannot be pulled: with the vLLM engine, and where EPLB moves the experts.
        """
        deployment = self.deployment
        if self.facts.engine != "native" or deployment.experts.rebalance_every is not None:
            return dict.fromkeys(Role, "")
        shared = deployment.model_dump(mode="json", include={"fp8_products", "moe_backend", "speculation"})
        fixed = [self.model_id, self.draft_revision, self.kind, deployment.cache.dtype, shared]

        def own(role: Role) -> list[object]:
            section = deployment.section(role)
            return [section.layout, section.expert_options(deployment.experts).for_weights]

        return {role: digest([fixed, own(role)]) for role in Role}

    @property
    def pinned(self) -> Deployment:
        speculation = self.deployment.speculation
        if draft := self.facts.draft:
            speculation = speculation.model_copy(update={"model": draft.model, "revision": draft.commit})
        return self.deployment.model_copy(
            update={"model": self.facts.model, "revision": self.facts.commit, "speculation": speculation}
        )

    @property
    def autoscales(self) -> bool:
        return self.deployment.autoscaling.acts

    @property
    def essential_roles(self) -> tuple[Role, ...]:
        return tuple(Role) if self.deployment.router.remote_prefill == "always" else (Role.DECODE,)


@dataclass
class _OlderModel:
    release: Release
    ready_at: float  # when it last had a ready group
    version: int  # the first view in which it had none, from which routers send it no new request


class OlderModels:
    """The models that a rollout has replaced, kept while streams that began on them go on."""

    def __init__(self, releases: Iterable[Release], now: float) -> None:
        self._models = {release.model_id: _OlderModel(release, now, 0) for release in releases}

    @property
    def releases(self) -> list[Release]:
        return [older.release for older in self._models.values()]

    def supersede(self, old: Release, new: Release, now: float, next_version: int) -> None:
        self._models[old.model_id] = _OlderModel(old, now, next_version)
        self._models.pop(new.model_id, None)

    def give_up(self, model: str) -> None:
        """Ends the wait of its streams, since no group can start for them."""
        if older := self._models.get(model):
            older.ready_at = -math.inf

    def in_use(self, now: float, timeout: float, busy: Collection[str]) -> list[str]:
        """Returns the `busy` models within their drain timeout, so that a stalled client cannot block a rollout."""
        return [
            model for model, older in self._models.items() if model in busy and now - older.ready_at < timeout
        ]

    def update(self, ready: Set[str], needed: Set[str], now: float, next_version: int, acked: float) -> None:
        """Drops the models that are not `needed` by a group or a stream. `ready` are those with a ready group."""
        for model, older in list(self._models.items()):
            if model in ready:
                older.ready_at, older.version = now, next_version
            elif model not in needed and acked >= older.version:
                del self._models[model]
