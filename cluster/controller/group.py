"""One group's actors, in their placement group."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from crossfeed.cluster.controller.native_blueprint import GroupBlueprint
from crossfeed.core.errors import SetupError
from crossfeed.core.roles import GroupState
from crossfeed.proto.admin_pb2 import GroupStatus, RankStatus
from crossfeed.proto.control_pb2 import GroupView
from crossfeed.workers.host import HostSettings, Survey
from crossfeed.workers.rank import Rank

_PLACEMENT_SECONDS = 300

# All of a rank's work stays on one thread, which then has the warm-up's cuBLAS handles. Progress has another.
_RankActor = ray.remote(concurrency_groups={"progress": 1})(Rank)  # type: ignore[call-overload]


@dataclass(eq=False)
class RankHandle:
    group: "Group"
    index: int
    actor: Any
    survey: Survey = Survey(pid=0, host="", cores=0, device="", free_bytes=0)  # noqa: RUF009 (immutable)
    address: str = ""

    def explain(self, error: RayError) -> str:
        """Names the rank, and gives the cause without Ray's wrapping."""
        cause = error.cause if isinstance(error, RayTaskError) else None
        if cause is None:
            text = "its process died"
        else:
            text = str(cause) if isinstance(cause, SetupError) else f"{type(cause).__name__}: {cause}"
        place = f" (pid {self.survey.pid} on {self.survey.host})" if self.survey.pid else ""
        return f"rank {self.index} of {self.group.blueprint.name}{place} failed: {text}"


class Group:
    def __init__(self, blueprint: GroupBlueprint, resources: dict[str, float]) -> None:
        """`resources` is each rank's share of Ray's."""
        self.blueprint = blueprint
        self.state = GroupState.STARTING
        self.detail = ""
        self.ranks: list[RankHandle] = []
        self._resources = resources
        self._placement = ray.util.placement_group([resources] * blueprint.ranks, strategy="PACK")

    def start_actors(self, settings: HostSettings) -> None:
        name, ranks = self.blueprint.name, self.blueprint.ranks
        if not self._placement.wait(_PLACEMENT_SECONDS):
            raise SetupError(
                f"Ray could not place {name} within {_PLACEMENT_SECONDS} s: each of its {ranks} rank(s) "
                f"needs {self._resources}, and Ray has {ray.available_resources()} available"
            )
        for index in range(ranks):
            actor = _RankActor.options(
                name=f"{name}/{index}",
                runtime_env={"env_vars": dict(settings.environment)},
                num_cpus=self._resources.get("CPU", 0),
                num_gpus=self._resources.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, index),
            ).remote(settings)
            self.ranks.append(RankHandle(self, index, actor))

    def fail(self, cause: str) -> None:
        """Without one rank's experts the others cannot step, so they go too."""
        self.state, self.detail = GroupState.FAILED, cause
        ray.util.remove_placement_group(self._placement)
        for rank in self.ranks:
            ray.kill(rank.actor)

    def view(self, platform: str) -> GroupView:
        ranks = [
            RankStatus(pid=rank.survey.pid, host=rank.survey.host, device=platform) for rank in self.ranks
        ]
        status = GroupStatus(
            name=self.blueprint.name,
            role=self.blueprint.role,
            state=self.state,
            detail=self.detail,
            ranks=ranks,
        )
        return GroupView(status=status, addresses=[rank.address for rank in self.ranks])
