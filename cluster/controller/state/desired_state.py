"""What the cluster has been asked to be, and how each kind of change alters that. Pure."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

from crossfeed.cluster.controller.state.release import Release
from crossfeed.core.protocol.roles import Role


class DesiredState(BaseModel, frozen=True):
    release: Release
    groups: dict[Role, int]
    change: int = 1
    fallback: "DesiredState | None" = None  # during a rollout, the last one that was reached
    failures: int = 0  # of the rollout's new groups
    reverted: str = ""

    @classmethod
    def first(cls, release: Release) -> Self:
        return cls(release=release, groups={role: release.section(role).groups for role in Role})

    def scaled(self, groups: Mapping[Role, int]) -> Self:
        return self._changed(groups={**self.groups, **groups})

    def applied(self, release: Release) -> Self:
        groups = self.groups if release.autoscales else DesiredState.first(release).groups
        rolls = release.builds != self.release.builds
        fallback = self.fallback or (self if rolls else None)
        return self._changed(release=release, groups=groups, fallback=fallback, failures=0)

    def reached(self) -> Self:
        return self.model_copy(update={"fallback": None, "failures": 0}) if self.fallback else self

    def after_failure(self, build: str, cause: str) -> "DesiredState":
        """A rollout whose new groups keep failing is undone."""
        fallback = self.fallback
        if (
            not fallback
            or build in fallback.release.builds.values()
            or build not in self.release.builds.values()
        ):
            return self
        if self.failures + 1 < self.release.deployment.rollout.max_failures:
            return self.model_copy(update={"failures": self.failures + 1})
        return self.undone(cause)

    def undone(self, cause: str) -> "DesiredState":
        return (
            self.fallback.model_copy(update={"change": self.change, "reverted": cause})
            if self.fallback
            else self
        )

    def _changed(self, **fields: Any) -> Self:
        return self.model_copy(update={**fields, "change": self.change + 1, "reverted": ""})
