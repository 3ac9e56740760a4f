"""Resolves deployments into releases, and releases into engine specs whose weights are on disk."""

import asyncio
from collections import defaultdict

import ray

from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.devices import choose_devices
from crossfeed.cluster.planning.engine_spec import DraftFacts, EngineSpec, ModelFacts, digest
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.cluster.ray_utils import in_thread
from crossfeed.cluster.tokenizer.generation_config import generation_defaults
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role


class ModelResolver:
    def __init__(self, can_grow: bool, fetches: bool) -> None:
        """Without `fetches`, each node downloads the weights itself."""
        self.can_grow, self._fetches = can_grow, fetches
        self._specs: dict[tuple[str, ...], EngineSpec] = {}
        # Groups that start together share one download.
        self._locks: dict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def resolve(
        self, deployment: Deployment, fetched: EngineSpec | None = None, current_kind: str = ""
    ) -> Release:
        """Pins a deployment as a release, without fetching weights. Raises SetupError for a bad config or tokenizer."""

        def resolve() -> Release:
            facts = (fetched or resolve_spec(deployment)).facts
            if not fetched:
                Tokenizer(facts.folder)
            generation_defaults(facts.folder)
            gpus = int(ray.cluster_resources().get("GPU", 0))
            # GPU nodes that have been scaled away must not turn `auto` to the CPU.
            keeps_cuda = deployment.device == "auto" and current_kind == "cuda"
            asked = deployment.model_copy(update={"device": "cuda"}) if keeps_cuda else deployment
            return make_release(deployment, facts, *choose_devices(asked, gpus, self.can_grow))

        release = await in_thread(resolve)
        if fetched:
            self._specs[_key(release)] = fetched
        return release

    def has(self, release: Release) -> bool:
        return _key(release) in self._specs

    async def engine_spec(self, release: Release) -> EngineSpec:
        async with self._locks[_key(release)]:
            if _key(release) not in self._specs:
                self._specs[_key(release)] = await in_thread(lambda: self._fetch(release))
        await in_thread(lambda: check_files_unchanged(release))
        return self._specs[_key(release)]

    def _fetch(self, release: Release) -> EngineSpec:
        spec = resolve_spec(release.pinned)
        if self._fetches:
            spec.fetch()
        return spec


def make_release(deployment: Deployment, facts: ModelFacts, kind: str, devices_per_rank: float) -> Release:
    return Release(
        deployment=deployment,
        facts=facts,
        revision=_weights_revision(facts),
        kind=kind,
        devices_per_rank=devices_per_rank,
        draft_revision=_weights_revision(facts.draft) if facts.draft else None,
    )


def check_files_unchanged(release: Release) -> None:
    for facts, revision in ((release.facts, release.revision), (release.facts.draft, release.draft_revision)):
        if facts and _weights_revision(facts) != revision:
            raise SetupError(
                f"the files in {facts.folder} have changed; `crossfeed apply` rolls over to them"
            )


def _weights_revision(facts: ModelFacts | DraftFacts) -> str:
    """Returns the hub commit or, for a local folder, a digest of its files' sizes and modification times."""
    if facts.commit:
        return facts.commit
    files = sorted(
        file for pattern in ("*.safetensors", "*.json", "*.jinja") for file in facts.folder.glob(pattern)
    )
    return digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def _key(release: Release) -> tuple[str, ...]:
    return tuple(release.builds[role] for role in Role)
