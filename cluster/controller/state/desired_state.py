"""The desired state of the cluster, and how scaling, rollouts and rollbacks change it. Pure."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.protocol.roles import Role


class DesiredState(BaseModel, frozen=True):
    release: Release
    groups: dict[Role, int]
    change: int = 1
    fallback: "DesiredState | None" = (
        None  # during a rollout, the last state that was reached: the rollback target
    )
    failures: int = 0  # of the rollout's new groups
    reverted: str = ""  # the cause of the last rollback

    @classmethod
    def first(cls, release: Release) -> Self:
        return cls(release=release, groups={role: release.deployment.section(role).groups for role in Role})

    @property
    def in_force(self) -> Deployment:
        """The deployment, with the numbers of groups that `scale` has set since."""
        deployment = self.release.deployment
        sections = {
            role.value: deployment.section(role).model_copy(update={"groups": self.groups[role]})
            for role in Role
        }
        return deployment if self.release.autoscales else deployment.model_copy(update=sections)

    def scaled(self, groups: Mapping[Role, int]) -> Self:
        return self._changed(groups={**self.groups, **groups})

    def applied(self, release: Release) -> Self:
        groups = self.groups if release.autoscales else DesiredState.first(release).groups
        is_rollout = release.builds != self.release.builds
        fallback = self.fallback or (self if is_rollout else None)
        return self._changed(release=release, groups=groups, fallback=fallback, failures=0)

    def reached(self) -> Self:
        return self.model_copy(update={"fallback": None, "failures": 0}) if self.fallback else self

    def after_failure(self, build: str, cause: str) -> "DesiredState":
        """Counts a failure of the rollout's new groups, and rolls back at rollout.max_failures."""
        fallback = self.fallback
        new_builds = {*self.release.builds.values()} - {*fallback.release.builds.values()} if fallback else ()
        if build not in new_builds:
            return self
        if self.failures + 1 < self.release.deployment.rollout.max_failures:
            return self.model_copy(update={"failures": self.failures + 1})
        return self.rolled_back(cause)

    def rolled_back(self, cause: str) -> "DesiredState":
        if not self.fallback:
            return self
        return self.fallback.model_copy(update={"change": self.change, "reverted": cause})

    def _changed(self, **fields: Any) -> Self:
        return self.model_copy(update={**fields, "change": self.change + 1, "reverted": ""})
