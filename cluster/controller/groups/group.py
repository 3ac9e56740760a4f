"""A group: its persisted record, and its ranks' Ray actors."""

import asyncio
import logging
import pickle
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import ray
from pydantic import BaseModel, Field

from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.state.failures import (
    GroupFailure,
    Outlook,
    RankFailure,
    Symptom,
    root_cause,
)
from crossfeed.cluster.controller.state.reconcile import Eviction
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.controller.state.stragglers import StepTime, Straggler
from crossfeed.cluster.planning.engine_spec import digest
from crossfeed.cluster.planning.rank_placement import RankResources
from crossfeed.cluster.ray_utils import ONE_VISIBLE_GPU, describe_actor_error, raised_in_actor
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.heartbeat import ExpertReport, Heartbeat
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.workers.rank import RANK_PROTOCOL, Rank, RankError
from crossfeed.workers.worker import DeviceInfo, EngineInfo, WorkerSettings

log = logging.getLogger(__name__)

T = TypeVar("T")

_PEER_ERRORS_SECONDS = 0.5  # after one rank's error, how long to wait for the others' errors
_EARLIER_LOG_FILES = 8  # kept for each rank: a process has two

# All of a rank's work stays on one thread, which then has the warm-up's cuBLAS handles.
_RankActor = ray.remote(concurrency_groups={"progress": 2, "probes": 4})(Rank)  # type: ignore[call-overload]


class RankRecord(BaseModel, populate_by_name=True):
    node: str
    info: Annotated[DeviceInfo, Field(alias="survey")] = DeviceInfo()
    address: str = ""  # of its gRPC server; only a driver rank has one
    role: Role | None = None  # as the rank confirmed it
    actor: str = ""  # its name in Ray
    threads: int = 0
    bundle: int = 0  # of the group's placement group
    earlier_log_files: tuple[str, ...] = ()  # of the processes that it has replaced, on the same node


class GroupRecord(BaseModel, populate_by_name=True):
    """The persisted state from which another controller adopts the group."""

    name: str
    release: Release
    built_for: Role  # the role whose layout it has; a switch changes only `role`
    role: Role
    state: GroupState = GroupState.STARTING
    detail: str = ""
    next_role: Role | None = None
    eviction: Eviction | None = None
    ranks: list[RankRecord] = []
    engine_info: Annotated[EngineInfo | None, Field(alias="started")] = None
    pages: int | None = None
    launched: bool = False  # persisted before the group serves; `state` is persisted only afterwards
    rank_protocol: int = 1  # of the release that started it
    straggler_replaced: bool = False  # on a straggler and on its replacement, since that is tried only once
    updating: bool = False  # it drains for an update of its weights in place, or loads them

    @property
    def layout(self) -> Layout:
        return self.release.deployment.section(self.built_for).layout

    @property
    def must_leave(self) -> bool:
        """Whether it is evicted for good. A straggler stays if its replacement fails."""
        return self.eviction not in (None, Eviction.STRAGGLER)

    @property
    def build(self) -> str:
        return self.release.builds[self.built_for]

    @property
    def rank_weights(self) -> str:
        return self.release.rank_weights[self.built_for]


@dataclass
class Drain:
    since: float
    version: int  # of the first view that showed it
    acked_at: float | None = None  # when every router had acknowledged that view


class Group:
    def __init__(self, record: GroupRecord, cluster: str) -> None:
        self.record = record
        self.name = record.name
        self.pg_name = f"{cluster}/{record.name}"
        self.actors: list[Any] = []
        self.starting_since = time.monotonic()
        self.placing_since: float | None = None
        self.ready_at: float | None = None
        self.heartbeats: dict[int, Heartbeat] = {}  # the latest of each rank
        self.heartbeat_polled_at: dict[int, float] = {}
        self.experts: ExpertReport | None = None
        self.draining: Drain | None = None  # set once the drain has been published
        self.switching = False  # its drain is over, and it is about to take its next role or weights
        self.may_pull = True  # its weights from a peer
        self.has_pulled = False  # or tried to, in the start that is under way
        self.tracing = False
        self.step_times: dict[int, StepTime] = {}  # by rank
        self.stragglers: list[Straggler] = []
        self.replaces: Group | None = None  # a straggler's group
        self.excluded_nodes: Collection[str] = ()  # that straggler's
        # A call to Ray goes on in its thread after its task is cancelled, and must not undo `destroy`.
        self._ray_lock = threading.Lock()
        self._destroyed = False

    @property
    def serves(self) -> bool:
        return self.record.state in (GroupState.READY, GroupState.DRAINING)

    @property
    def requests(self) -> int:
        return sum(heartbeat.load.running + heartbeat.load.waiting for heartbeat in self.heartbeats.values())

    @property
    def resources(self) -> RankResources:
        release = self.record.release
        return RankResources(
            self.record.layout, "CPU" if release.kind == "cpu" else "GPU", release.devices_per_rank
        )

    @property
    def can_replace_ranks(self) -> bool:
        """A group that is on its way out is not worth it."""
        record = self.record
        is_staying = record.state is GroupState.READY and not record.eviction
        return is_staying and record.engine_info is not None and record.engine_info.is_abortable

    @property
    def has_failed(self) -> bool:
        return self.record.state is GroupState.FAILED

    @property
    def transfer_format(self) -> str:
        """A digest that is equal for groups that can transfer KV to each other. Empty until the engines start."""
        info = self.record.engine_info
        return digest([self.record.release.model_id, dict(info.transfer_format)]) if info else ""

    def drain(self, reason: str) -> None:
        log.info("Draining %s: %s", self.name, reason)
        self.record.state, self.record.detail = GroupState.DRAINING, reason

    def begin_switch(self, role: Role) -> None:
        self.record.next_role = role
        self.drain(f"it is switching to {role}")

    def begin_update(self) -> None:
        self.record.updating = True
        self.drain("it is to load new weights in place")

    def begin_restart(self, detail: str) -> None:
        """Takes the group from the routers until its engines have started again. No other controller would adopt it."""
        record = self.record
        log.info("%s: %s", self.name, detail)
        record.state, record.detail = GroupState.STARTING, detail
        record.launched, record.engine_info = False, None
        self.draining, self.heartbeats, self.experts = None, {}, None
        self.starting_since = time.monotonic()

    def resume(self) -> None:
        """Ends a drain, and completes the role switch if there was one."""
        record = self.record
        record.role, record.next_role = record.next_role or record.role, None
        record.state, record.detail, self.draining = GroupState.READY, "", None
        record.updating = False

    def was_empty_after(self, moment: float) -> bool:
        """Whether every rank has sent a heartbeat since `moment`, with no requests and no held pages."""
        asked = [self.heartbeat_polled_at.get(rank, 0) for rank in range(len(self.actors))]
        busy = self.requests or any(heartbeat.load.pages_held for heartbeat in self.heartbeats.values())
        return min(asked, default=0) > moment and not busy

    def unless_destroyed(self, claim: Callable[[], T]) -> T:
        """Runs `claim`, which takes resources from Ray, unless the group has been destroyed. Blocks."""
        with self._ray_lock:
            if self._destroyed:
                raise GroupFailure(f"{self.name} was stopped")
            return claim()

    def create_actors(self, placements: list[placement.RankPlacement], settings: WorkerSettings) -> None:
        """Creates the ranks as named, detached actors, which outlive this controller. Blocks."""
        self.record.ranks = [
            RankRecord(node=place.node, bundle=place.bundle, actor=f"{self.name}/{index}")
            for index, place in enumerate(placements)
        ]
        self.record.rank_protocol = RANK_PROTOCOL
        self.actors = [
            _create_actor(rank.actor, place, settings)
            for rank, place in zip(self.record.ranks, placements, strict=True)
        ]

    def kill_ranks(self, ranks: Iterable[int]) -> None:
        """Blocks."""
        for rank in ranks:
            ray.kill(self.actors[rank])

    def recreate_ranks(self, ranks: Iterable[int], settings: WorkerSettings) -> None:
        """Creates new actors in the places of killed ones. Blocks."""
        for index in ranks:
            rank = self.record.ranks[index]
            place = placement.same_place(self.pg_name, rank.bundle, rank.node, self.resources)
            rank.actor = f"{self.name}/{index}-{secrets.token_hex(4)}"  # Ray may still hold the old name
            rank.earlier_log_files = (*rank.earlier_log_files, *rank.info.log_files)[-_EARLIER_LOG_FILES:]
            rank.info = DeviceInfo(host=rank.info.host)
            self.actors[index] = _create_actor(rank.actor, place, settings)

    def renumber(self, order: Sequence[int]) -> None:
        """Makes the actor at `order[rank]` that rank. Ray does not say beforehand which GPU an actor gets."""
        self.record.ranks = [self.record.ranks[index] for index in order]
        self.actors = [self.actors[index] for index in order]

    def find_actors(self) -> None:
        """Looks up the actors that an earlier controller created. Blocks."""
        for rank, record in enumerate(self.record.ranks):
            try:
                self.actors.append(ray.get_actor(record.actor))
            except ValueError:
                raise self.failure(RankFailure(Symptom.DIED, 0, rank, "its process died")) from None

    def destroy(self) -> None:
        """Kills every rank. Blocks."""
        with self._ray_lock:
            self._destroyed = True
            for actor in self.actors:
                ray.kill(actor)
            placement.release(self.pg_name)

    def rpc(self, rank: int, method: str, *args: object, threads: str | None = None) -> "asyncio.Future[Any]":
        """Calls a rank's method. `threads` names the Ray concurrency group that responds while it loads or serves."""
        call = getattr(self.actors[rank], method)
        reference = (call.options(concurrency_group=threads) if threads else call).remote(*args)
        future: asyncio.Future[Any] = asyncio.wrap_future(reference.future())
        future.add_done_callback(lambda _: future.cancelled() or future.exception())  # it may not be awaited
        return future

    async def collective_rpc(self, method: str, *args: object, threads: str | None = None) -> list[Any]:
        return await self.gather(
            [self.rpc(rank, method, *args, threads=threads) for rank in range(len(self.actors))]
        )

    async def gather(self, futures: Sequence["asyncio.Future[Any]"]) -> list[Any]:
        """Returns each rank's result. Raises soon after the first error, since the other ranks may block forever."""
        _, pending = await asyncio.wait(futures, return_when=asyncio.FIRST_EXCEPTION)
        if pending:
            await asyncio.wait(pending, timeout=_PEER_ERRORS_SECONDS)
        errors = {
            rank: error for rank, each in enumerate(futures) if each.done() and (error := each.exception())
        }
        if errors:
            raise self.failure(root_cause(rank_failure_from(rank, error) for rank, error in errors.items()))
        return [future.result() for future in futures]

    async def trace(self, ranks: Sequence[int], steps: int, seconds: float) -> list[bytes]:
        """Returns each rank's profiler trace of its next steps. Raises GroupFailure, though the group goes on."""
        self.tracing = True
        try:
            calls = [self.rpc(rank, "trace", steps, seconds, threads="probes") for rank in ranks]
            await asyncio.wait(calls)
        finally:
            self.tracing = False
        for rank, call in zip(ranks, calls, strict=True):
            if error := call.exception():
                raise GroupFailure(f"cannot trace rank {rank} of {self.name}: {describe_actor_error(error)}")
        return [call.result() for call in calls]

    def describe_rank(self, index: int) -> str:
        rank = self.record.ranks[index]
        place = f"pid {rank.info.pid} on {rank.info.host}, {rank.info.device}, " if rank.info.pid else ""
        return f"rank {index} of {self.name} ({place}node {rank.node[:8]})"

    def failure(self, cause: RankFailure) -> GroupFailure:
        message = f"{self.describe_rank(cause.rank)} failed: {cause.text}"
        outlook = Outlook.LIKELY if cause.is_refusal else Outlook.UNKNOWN
        return GroupFailure(
            message, self.record.ranks[cause.rank].node, cause.symptom is Symptom.SILENT, outlook
        )


def _create_actor(name: str, place: placement.RankPlacement, settings: WorkerSettings) -> Any:
    runtime = {"env_vars": ONE_VISIBLE_GPU | dict(settings.environment)}
    actor = _RankActor.options(name=name, lifetime="detached", runtime_env=runtime, **place.options)
    return actor.remote(pickle.dumps(settings))


def rank_failure_from(rank: int, error: BaseException) -> RankFailure:
    """Classifies the error of a Ray call to a rank."""
    cause = raised_in_actor(error)
    if isinstance(cause, RankError):
        return RankFailure(Symptom.RAISED, cause.raised_at, rank, cause.text)
    symptom = Symptom.DIED if cause is None else Symptom.RAISED
    # When one rank fails to start, its peers' collectives raise RuntimeError, so those sort last.
    is_refusal = isinstance(cause, SetupError) and not cause.is_transient
    return RankFailure(
        symptom, isinstance(cause, RuntimeError), rank, describe_actor_error(error), is_refusal
    )
