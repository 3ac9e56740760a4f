"""The desired state of the cluster, and how scaling, rollouts and rollbacks change it. Pure."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel

from crossfeed.cluster.controller.state.failures import Outlook
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.protocol.roles import Role


class RollbackRecord(BaseModel, frozen=True):
    first_change: int = 0
    last_change: int = 0
    cause: str = ""


class DesiredState(BaseModel, frozen=True):
    release: Release
    groups: dict[Role, int]
    change: int = 1
    fallback: "DesiredState | None" = (
        None  # during a rollout, the last state that was reached: the rollback target
    )
    failures: int = 0  # of the rollout's new groups
    reverted: str = ""  # why the newest change was undone, if it was
    rollback: RollbackRecord = (
        RollbackRecord()
    )  # the latest, for clients that wait for any change that it undid
    scaled_from: dict[Role, int] = {}  # during a change, the numbers of groups before it
    refusals: int = 0  # of that change's groups
    in_place: tuple[str, ...] = ()  # the groups that take the rollout's weights without being replaced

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
        in_place = () if is_rollout else self.in_place
        return self._changed(release=release, groups=groups, fallback=fallback, failures=0, in_place=in_place)

    def applied_in_place(self, release: Release, groups: Iterable[str]) -> Self:
        """`groups` differ from `release` in their weights at most."""
        return self.applied(release).model_copy(update={"groups": self.groups, "in_place": tuple(groups)})

    def reached(self) -> Self:
        if not (self.fallback or self.scaled_from or self.in_place):
            return self
        return self.model_copy(
            update={"fallback": None, "failures": 0, "scaled_from": {}, "refusals": 0, "in_place": ()}
        )

    def after_refusal(self, role: Role, staying: int, cause: str, outlook: Outlook) -> Self:
        """Stops a scale-up at the `staying` groups, if another start is certain to fail, or two were refused."""
        floor = max(self.scaled_from.get(role, self.groups[role]), staying)
        if (
            outlook is Outlook.UNKNOWN
            or self.fallback
            or self.release.autoscales
            or self.groups[role] <= floor
        ):
            return self
        if outlook is Outlook.LIKELY and not self.refusals:
            return self.model_copy(update={"refusals": 1})
        return self.model_copy(update={"groups": {**self.groups, role: floor}, "reverted": cause})

    def after_failure(self, build: str, cause: str, outlook: Outlook = Outlook.UNKNOWN) -> "DesiredState":
        """Counts a failure of the rollout's new groups. Rolls back at rollout.max_failures, or a permanent error."""
        fallback = self.fallback
        new_builds = {*self.release.builds.values()} - {*fallback.release.builds.values()} if fallback else ()
        if build not in new_builds:
            # Weights that are refused in place, with no rollback to follow, may still be pulled by new groups.
            is_refused = outlook is not Outlook.UNKNOWN and build in self.release.builds.values()
            return self.model_copy(update={"in_place": ()}) if is_refused and not new_builds else self
        if (
            outlook is not Outlook.CERTAIN
            and self.failures + 1 < self.release.deployment.rollout.max_failures
        ):
            return self.model_copy(update={"failures": self.failures + 1})
        return self.rolled_back(cause)

    def rolled_back(self, cause: str) -> "DesiredState":
        if not self.fallback:
            return self
        rollback = RollbackRecord(first_change=self.fallback.change + 1, last_change=self.change, cause=cause)
        return self.fallback.model_copy(
            update={"change": self.change, "reverted": cause, "rollback": rollback}
        )

    def _changed(self, **fields: Any) -> Self:
        fields |= {"scaled_from": self.scaled_from or self.groups, "refusals": 0}
        return self.model_copy(update={**fields, "change": self.change + 1, "reverted": ""})
