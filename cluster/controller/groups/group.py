"""One group: what is stored about it, and its actors."""

import asyncio
import logging
import pickle
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from pydantic import BaseModel
from ray.exceptions import RayError, RayTaskError

from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.state.failures import GroupFailure, RankFailure, Symptom, first_cause
from crossfeed.cluster.controller.state.reconcile import Eviction
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.planning.engine_spec import digest
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.heartbeat import ExpertReport, Heartbeat
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.workers.rank import Rank, RankError
from crossfeed.workers.worker import DeviceInfo, EngineInfo, WorkerSettings

log = logging.getLogger(__name__)

T = TypeVar("T")

_PEERS_SECONDS = 0.5

# All of a rank's work stays on one thread, which then has the warm-up's cuBLAS handles.
_RankActor = ray.remote(concurrency_groups={"progress": 2, "probes": 4})(Rank)  # type: ignore[call-overload]


class RankRecord(BaseModel):
    node: str
    survey: DeviceInfo = DeviceInfo()
    address: str = ""  # empty on all but a replica's first rank
    role: Role | None = None  # as the rank confirmed it


class GroupRecord(BaseModel):
    """All that another controller needs to adopt the group."""

    name: str
    release: Release
    built_for: Role  # whose layout it has
    role: Role
    state: GroupState = GroupState.STARTING
    detail: str = ""
    next_role: Role | None = None
    eviction: Eviction | None = None
    ranks: list[RankRecord] = []
    started: EngineInfo | None = None
    pages: int | None = None
    launched: bool = False  # stored before the group serves, while `state` is stored only afterwards

    @property
    def layout(self) -> Layout:
        return self.release.section(self.built_for).layout

    @property
    def build(self) -> str:
        return self.release.builds[self.built_for]


@dataclass
class Drain:
    since: float
    version: int  # of the first view that showed it
    heeded_at: float | None = None  # when every router had that view


class Group:
    def __init__(self, record: GroupRecord, cluster: str) -> None:
        self.record = record
        self.name = record.name
        self.reservation_name = f"{cluster}/{record.name}"
        self.actors: list[Any] = []
        self.created_at = time.monotonic()
        self.placing_since: float | None = None
        self.ready_at: float | None = None
        self.pulses: dict[int, Heartbeat] = {}  # the latest of each rank
        self.pulses_asked_at: dict[int, float] = {}
        self.experts: ExpertReport | None = None
        self.draining: Drain | None = None  # once routers have been told
        self.switching = False
        # A call to Ray goes on in its thread after its task is cancelled, and must not undo `destroy`.
        self._in_ray = threading.Lock()
        self._destroyed = False

    @property
    def serves(self) -> bool:
        return self.record.state in (GroupState.READY, GroupState.DRAINING)

    @property
    def requests(self) -> int:
        return sum(pulse.load.running + pulse.load.waiting for pulse in self.pulses.values())

    @property
    def never_served(self) -> bool:
        return self.record.state is GroupState.FAILED and self.ready_at is None

    @property
    def transfer_format(self) -> str:
        """Equal for groups that can hand state to each other. Empty until the ranks listen."""
        started = self.record.started
        return digest([self.record.release.model_id, dict(started.transfer_format)]) if started else ""

    def drain(self, reason: str) -> None:
        log.info("Draining %s: %s", self.name, reason)
        self.record.state, self.record.detail = GroupState.DRAINING, reason

    def begin_switch(self, role: Role) -> None:
        self.record.next_role = role
        self.drain(f"it is switching to {role}")

    def resume(self) -> None:
        """Ends a drain, in the role that the group was switching to if it was."""
        record = self.record
        record.role, record.next_role = record.next_role or record.role, None
        record.state, record.detail, self.draining = GroupState.READY, "", None

    def was_empty_after(self, moment: float) -> bool:
        """Whether each rank, asked since then, held nothing."""
        asked = [self.pulses_asked_at.get(rank, 0) for rank in range(len(self.actors))]
        busy = self.requests or any(pulse.load.pages_held for pulse in self.pulses.values())
        return min(asked, default=0) > moment and not busy

    def unless_destroyed(self, claim: Callable[[], T]) -> T:
        """For whatever claims something from Ray. Blocks."""
        with self._in_ray:
            if self._destroyed:
                raise GroupFailure(f"{self.name} was stopped")
            return claim()

    def create_actors(self, spots: list[placement.Spot], settings: WorkerSettings) -> None:
        """Named and detached, so that they outlive this controller. Blocks."""
        self.record.ranks = [RankRecord(node=spot.node) for spot in spots]
        runtime = {"env_vars": dict(settings.environment)}
        self.actors = [
            _RankActor.options(
                name=f"{self.name}/{rank}", lifetime="detached", runtime_env=runtime, **spot.options
            ).remote(pickle.dumps(settings))
            for rank, spot in enumerate(spots)
        ]

    def find_actors(self) -> None:
        """Those that an earlier controller created. Blocks."""
        for rank in range(len(self.record.ranks)):
            try:
                self.actors.append(ray.get_actor(f"{self.name}/{rank}"))
            except ValueError:
                raise self.failure(RankFailure(Symptom.DIED, 0, rank, "its process died")) from None

    def destroy(self) -> None:
        """Without one rank's experts the others cannot step, so a group only ever goes whole. Blocks."""
        with self._in_ray:
            self._destroyed = True
            for actor in self.actors:
                ray.kill(actor)
            placement.release(self.reservation_name)

    def ask(
        self, rank: int, method: str, *arguments: object, lane: str | None = None
    ) -> "asyncio.Future[Any]":
        """`lane` names the rank's threads that answer while it loads or serves."""
        call = getattr(self.actors[rank], method)
        reference = (call.options(concurrency_group=lane) if lane else call).remote(*arguments)
        answer: asyncio.Future[Any] = asyncio.wrap_future(reference.future())
        answer.add_done_callback(
            lambda _: answer.cancelled() or answer.exception()
        )  # it may never be awaited
        return answer

    async def on_every_rank(
        self, ask: Callable[[int], "asyncio.Future[Any]"], ranks: int | None = None
    ) -> list[Any]:
        """Raises soon after the first failure, since the other ranks may be waiting for that one forever."""
        answers = [ask(rank) for rank in range(ranks or len(self.actors))]
        _, pending = await asyncio.wait(answers, return_when=asyncio.FIRST_EXCEPTION)
        if pending:
            await asyncio.wait(pending, timeout=_PEERS_SECONDS)
        errors = {
            rank: error
            for rank, answer in enumerate(answers)
            if answer.done() and (error := answer.exception())
        }
        if errors:
            raise self.failure(first_cause(complain(rank, error) for rank, error in errors.items()))
        return [answer.result() for answer in answers]

    def failure(self, complaint: RankFailure) -> GroupFailure:
        rank = self.record.ranks[complaint.rank]
        survey = rank.survey
        place = f"pid {survey.pid} on {survey.host}, {survey.device}, " if survey.pid else ""
        who = f"rank {complaint.rank} of {self.name} ({place}node {rank.node[:8]})"
        return GroupFailure(f"{who} failed: {complaint.text}", rank.node, complaint.symptom is Symptom.SILENT)


def complain(rank: int, error: BaseException) -> RankFailure:
    """What a failed call says about a rank, without Ray's wrapping."""
    if not isinstance(error, RayError):
        raise error
    if not isinstance(error, RayTaskError):
        if cause := getattr(error, "cause", None):  # its constructor raised
            return complain(rank, cause)
        return RankFailure(Symptom.DIED, 0, rank, "its process died")
    cause = error.cause
    if isinstance(cause, RankError):
        return RankFailure(Symptom.RAISED, cause.raised_at, rank, cause.text)
    text = str(cause) if isinstance(cause, SetupError) else f"{type(cause).__name__}: {cause}"
    # When one rank fails to start, its peers' collectives raise RuntimeError.
    return RankFailure(Symptom.RAISED, isinstance(cause, RuntimeError), rank, text)
