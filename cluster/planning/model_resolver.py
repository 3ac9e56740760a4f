"""Turns deployments into releases, and releases into blueprints whose weights are at hand."""

import asyncio
import functools
from collections import defaultdict

import ray

from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.controller.threads import in_thread
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.devices import choose_devices
from crossfeed.cluster.planning.engine_spec import EngineSpec, resolve_spec
from crossfeed.cluster.router.frontend.input_processor import generation_defaults
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.protocol.roles import Role


class ModelResolver:
    def __init__(self, can_grow: bool, fetches: bool) -> None:
        """Unless it `fetches`, the weights are left to each node."""
        self._can_grow, self._fetches = can_grow, fetches
        self._blueprints: dict[tuple[str, ...], EngineSpec] = {}
        self._busy: dict[tuple[str, ...], asyncio.Lock] = defaultdict(
            asyncio.Lock
        )  # groups that start together share one download

    async def resolve(
        self, deployment: Deployment, fetched: EngineSpec | None = None, kind_so_far: str = ""
    ) -> Release:
        """Raises SetupError for what the config and the tokenizer show cannot work. It fetches no weights."""

        def resolve() -> Release:
            facts = (fetched or resolve_spec(deployment)).facts
            if not fetched:
                Tokenizer(facts.folder)
            generation_defaults(facts.folder)
            gpus = int(ray.cluster_resources().get("GPU", 0))
            # GPU nodes that have been scaled away must not turn `auto` to the CPU.
            stays = deployment.device == "auto" and kind_so_far == "cuda"
            asked = deployment.model_copy(update={"device": "cuda"}) if stays else deployment
            return Release.resolve(deployment, facts, *choose_devices(asked, gpus, self._can_grow))

        release = await in_thread(resolve)
        if fetched:
            self._blueprints[_key(release)] = fetched
        return release

    def has(self, release: Release) -> bool:
        return _key(release) in self._blueprints

    async def blueprint(self, release: Release) -> EngineSpec:
        async with self._busy[_key(release)]:
            if _key(release) not in self._blueprints:
                self._blueprints[_key(release)] = await in_thread(functools.partial(self._draw_up, release))
        await in_thread(release.check_files_unchanged)
        return self._blueprints[_key(release)]

    def _draw_up(self, release: Release) -> EngineSpec:
        blueprint = resolve_spec(release.pinned)
        if self._fetches:
            blueprint.fetch()
        return blueprint


def _key(release: Release) -> tuple[str, ...]:
    return tuple(release.builds[role] for role in Role)
