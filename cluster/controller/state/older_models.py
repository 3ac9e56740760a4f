"""Models that the deployment no longer names, kept while streams that began on them go on. Pure."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from crossfeed.cluster.controller.state.release import Release


class RouterModels(Protocol):
    def all_have_seen(self, version: int) -> bool: ...

    def is_in_use(self, model: str) -> bool: ...


@dataclass
class _Older:
    release: Release
    ready_at: float  # when it last had a ready group
    version: int  # the first view in which it had none, so that routers gave it nothing new


class OlderModels:
    def __init__(self, releases: Iterable[Release], routers: RouterModels, now: float) -> None:
        self._models = {release.model_id: _Older(release, now, 0) for release in releases}
        self._routers = routers

    @property
    def releases(self) -> list[Release]:
        return [older.release for older in self._models.values()]

    def succeed(self, old: Release, new: Release, now: float, next_version: int) -> None:
        self._models[old.model_id] = _Older(old, now, next_version)
        self._models.pop(new.model_id, None)

    def in_use(self, now: float, patience: float) -> list[str]:
        """A reader that never reads must not hold a rollout up for good."""
        return [
            model
            for model, older in self._models.items()
            if now - older.ready_at < patience and self._routers.is_in_use(model)
        ]

    def update(
        self, ready: Collection[str], living: Collection[str], now: float, patience: float, next_version: int
    ) -> None:
        """`ready` and `living` are the models that have such a group."""
        in_use = self.in_use(now, patience)
        for model, older in list(self._models.items()):
            if model in ready:
                older.ready_at, older.version = now, next_version
            elif model not in living and model not in in_use and self._routers.all_have_seen(older.version):
                del self._models[model]
