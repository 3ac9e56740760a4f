"""A deployment with everything resolved, so that a group started next week matches one started now."""

from functools import cached_property
from typing import Self

from pydantic import BaseModel

from crossfeed.cluster.deployment import Deployment, GroupLayout
from crossfeed.cluster.planning.engine_spec import ModelFacts, digest, weights_revision
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role

# Changing these restarts no worker. The roles' sections, the model and the device are compared apart.
_OUTSIDE_THE_WORKERS = {
    *("version", "served_names", "router", "autoscaling", "rollout", "placement", "failures"),
    *("prefill", "decode", "model", "revision", "dtype", "device"),
}


class Release(BaseModel, frozen=True):
    deployment: Deployment
    facts: ModelFacts
    revision: str
    kind: str  # cpu or cuda
    share: float  # of that kind of device, for each rank
    draft_revision: str | None = None

    @classmethod
    def resolve(cls, deployment: Deployment, facts: ModelFacts, kind: str, share: float) -> Self:
        return cls(
            deployment=deployment,
            facts=facts,
            revision=weights_revision(facts),
            kind=kind,
            share=share,
            draft_revision=weights_revision(facts.draft) if facts.draft else None,
        )

    @cached_property
    def model_id(self) -> str:
        return digest([self.facts.engine, self.facts.model, self.revision, self.facts.dtype])

    @cached_property
    def builds(self) -> dict[Role, str]:
        """For each role's layout, a name that is equal between releases whose groups are interchangeable."""
        shared = self.deployment.model_dump(mode="json", exclude=_OUTSIDE_THE_WORKERS)
        fixed = [
            self.model_id,
            self.draft_revision,
            self.kind,
            self.deployment.failures.transfer_timeout,
            shared,
        ]
        return {
            role: digest([fixed, self.section(role).model_dump(mode="json", exclude={"groups"})])
            for role in Role
        }

    @property
    def pinned(self) -> Deployment:
        speculation = self.deployment.speculation
        if draft := self.facts.draft:
            speculation = speculation.model_copy(update={"model": draft.model, "revision": draft.commit})
        return self.deployment.model_copy(
            update={"model": self.facts.model, "revision": self.facts.commit, "speculation": speculation}
        )

    def check_files_unchanged(self) -> None:
        for facts, revision in ((self.facts, self.revision), (self.facts.draft, self.draft_revision)):
            if facts and weights_revision(facts) != revision:
                raise SetupError(
                    f"the files in {facts.folder} have changed; `crossfeed apply` rolls over to them"
                )

    @property
    def autoscales(self) -> bool:
        return self.deployment.autoscaling.acts

    @property
    def essential_roles(self) -> tuple[Role, ...]:
        return tuple(Role) if self.deployment.router.remote_prefill == "always" else (Role.DECODE,)

    def section(self, role: Role) -> GroupLayout:
        return self.deployment.prefill if role is Role.PREFILL else self.deployment.decode
