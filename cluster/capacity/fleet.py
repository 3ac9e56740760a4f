"""A fleet: candidates for the roles, with their numbers of groups, and the deployment that they make."""

from typing import NamedTuple

from crossfeed.cluster.capacity.candidates import Candidate
from crossfeed.cluster.deployment import Deployment, GroupLayout
from crossfeed.cluster.deployment.layout import ExpertsSection
from crossfeed.cluster.deployment.operations import DEFAULT_PREFILL_BACKLOG
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.core.protocol.roles import Role


class Fleet(NamedTuple):
    decode: Candidate  # or colocated
    prefill: Candidate | None = None

    @property
    def roles(self) -> dict[Role, Candidate]:
        return (
            {Role.PREFILL: self.prefill, Role.DECODE: self.decode}
            if self.prefill
            else {Role.DECODE: self.decode}
        )

    @property
    def gpus(self) -> int:
        return sum(each.gpus for each in self.roles.values())

    @property
    def score(self) -> float:
        return max(each.score for each in self.roles.values())

    @property
    def hardware(self) -> Estimated:
        return self.decode.hardware

    def resized(self, role: Role, groups: int) -> "Fleet":
        resized = self.roles[role]._replace(groups=groups)
        return self._replace(prefill=resized) if role is Role.PREFILL else self._replace(decode=resized)

    @property
    def deployment(self) -> Deployment:
        """It names the all-to-all library that was costed, so that a cluster without it fails to start."""
        base = self.decode.base
        keys: dict[str, object] = {"prefill": GroupLayout(groups=0)}
        keys |= {
            role.value: each.section.model_copy(update={"groups": each.groups})
            for role, each in self.roles.items()
        }
        if all(each.section.layout.ep_size == 1 for each in self.roles.values()):
            keys["experts"] = ExpertsSection()
        if self.prefill and (ttft := base.autoscaling.targets.ttft_p95):
            # In trials, which have no policy to set this, prompts spill only once prefill would miss the target.
            model = self.prefill.model
            budget = model.size.max_step_tokens
            tokens = (
                ttft * budget / model.step_seconds([(budget, budget * budget, 0, 0)] * model.layout.dp_size)
            )
            keys["router"] = base.router.with_default_backlog(max(int(tokens), DEFAULT_PREFILL_BACKLOG))
        deployment = base.model_copy(update=keys)
        for role in self.roles:
            if all_to_all := self.hardware.step_estimator(deployment, role).all_to_all:
                named = deployment.section(role).model_copy(update={"all_to_all": all_to_all.backend})
                deployment = deployment.model_copy(update={role.value: named})
        return deployment

    def __str__(self) -> str:
        base, parts = self.decode.base, []
        for each in self.roles.values():
            section = each.section
            degrees = zip(("TP", "PP", "CP"), section.layout[1:], strict=True)
            options = [f"{name} {degree}" for name, degree in degrees if degree > 1]
            options += [f"{section.max_step_tokens:,} tokens a step"] if section.max_step_tokens else []
            options += [f"{section.max_running} running"] * bool(section.max_running)
            options += ["two-batch overlap"] * section.two_batch_overlap
            parts.append(
                f"{each.duty} {each.groups}x{section.ranks}" + f" ({', '.join(options)})" * bool(options)
            )
        parts += [f"{base.experts.redundant} redundant experts"] * bool(base.experts.redundant)
        return ", ".join(parts + [base.speculation.method] * (base.speculation.method != "none"))
