"""The backend that a real cluster gives the request path: the switchboard, with streams and a clock."""

import asyncio
import logging
import random
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from crossfeed.cluster.router import metrics
from crossfeed.cluster.router.dispatch.output_coalescer import OutputCoalescer
from crossfeed.cluster.router.dispatch.replica_client import ReplicaClient
from crossfeed.cluster.router.dispatch.stream import Stream
from crossfeed.cluster.router.dispatch.view import group_statuses, read_groups, read_models, read_settings
from crossfeed.cluster.router.frontend.backend import ChildRequest, ServedModel, TokenStream, matching_models
from crossfeed.cluster.router.policy.flight import Flight
from crossfeed.cluster.router.policy.recovery import Disconnect
from crossfeed.cluster.router.policy.replica_registry import ReplicaEntry
from crossfeed.cluster.router.policy.router_core import RouterCore
from crossfeed.cluster.traces.recorder import TraceRecorder
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.events import ReplicaUpdate
from crossfeed.core.protocol.heartbeat import TICK_SECONDS, TrafficReport
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.proto.admin_pb2 import GetStatusResponse
from crossfeed.proto.control_pb2 import ClusterView

log = logging.getLogger(__name__)

# A request whose reader is this far behind gives up its place until the reader has caught up.
MAX_UNREAD_TOKENS = 2048


class Dispatcher:
    def __init__(self, recorder: TraceRecorder | None = None) -> None:
        self._recorder = recorder
        self.models: list[ServedModel] = []
        self.failure_seconds = 5.0
        self._view = ClusterView()
        self._settings = read_settings(self._view)
        self._board = RouterCore(time.monotonic(), first_id=secrets.randbits(63))
        self._links: dict[ReplicaEntry, ReplicaClient] = {}
        self._streams: dict[Flight, Stream] = {}
        self._pacer = OutputCoalescer()
        self._clock: asyncio.Task[None] | None = None
        self._fleet_changed = asyncio.Event()
        metrics.QUEUED.set_function(self._board.queue.__len__)

    def update(self, view: ClusterView) -> None:
        models = read_models(view)
        self._view, self._settings = view, read_settings(view)
        self.models = [model for model in models if model.max_context]
        self.failure_seconds = view.failure_seconds or self.failure_seconds
        capabilities = {model.id: model.capabilities for model in models}
        contexts = {model.id: model.max_context for model in models}
        self._board.configure(self._settings, capabilities, read_groups(view), time.monotonic(), contexts)
        replicas = self._board.fleet.replicas.values()
        for departed in self._links.keys() - replicas:
            self._links.pop(departed).close()
        for replica in replicas:
            if replica not in self._links:
                self._links[replica] = ReplicaClient(replica, self)
        self._clock = self._clock or asyncio.create_task(self._keep_time())
        self._fleet_changed.set()
        self._act()

    async def close(self) -> None:
        """Open streams end with an error."""
        links = list(self._links.values())
        self.update(ClusterView())
        clock, self._clock = self._clock, None
        assert clock
        clock.cancel()
        await asyncio.wait([clock, *(link.task for link in links)])

    @property
    def ready(self) -> bool:
        """Whether a request would be served now, or would make a cluster that has no groups grow."""
        wanted, splits = self._view.status.controller, self._settings.remote_prefill == "always"
        asleep = self._view.status.HasField("controller") and (
            not wanted.decode_groups or (splits and not wanted.prefill_groups)
        )
        return any(asleep or self._capacity(model) for model in self.models)

    async def wait_for_cluster(self) -> None:
        """Until it is ready, and has heard from every replica of the ready groups."""
        fleet = self._board.fleet
        while not (
            self.ready and all(g.whole for g in fleet.groups.values() if g.spec.state is GroupState.READY)
        ):
            self._fleet_changed.clear()
            await self._fleet_changed.wait()

    def status(self) -> GetStatusResponse:
        status = GetStatusResponse()
        status.CopyFrom(self._view.status)
        status.ready = self.ready
        status.served_names[:] = self._view.models[0].names if self._view.models else []
        status.max_context = self.models[0].max_context if self.models else 0
        status.groups.extend(group_statuses(self._view, self._board.fleet))
        status.warnings.extend(
            f"this router cannot reach {replica.name}: {link.trouble}"
            for replica, link in self._links.items()
            if link.trouble
        )
        return status

    def take_traffic(self) -> TrafficReport:
        return self._board.take_traffic(time.monotonic())

    def requests_by_model(self) -> dict[str, int]:
        return Counter(flight.order.model_id for flight in self._board.flights)

    def choose_model(self, name: str = "", model_id: str = "") -> ServedModel:
        models = matching_models(self.models, name, model_id)
        if len(models) > 1 and any(capacities := [self._capacity(model) for model in models]):
            return random.choices(models, capacities)[0]
        return models[0]

    @contextmanager
    def open(self, order: ChildRequest) -> Iterator[TokenStream]:
        arrived = time.time()
        try:
            flight = self._board.open(order, time.monotonic())
        except RequestError as error:
            self._note_end(order, arrived, error, 0)
            self._act()
            raise
        stream = self._streams[flight] = Stream(flight, self._resume)
        try:
            self._act()
            yield stream
        finally:
            del self._streams[flight]
            self._board.close(flight)
            self._act()
            self._note_end(order, arrived, flight.ending, flight.generated)
            if flight.first_token_at is not None:
                metrics.observe_first_token(flight.first_token)

    def on_update(self, replica: ReplicaEntry, update: ReplicaUpdate, delay: float) -> None:
        self._pacer.note_delay(replica, delay)
        if not replica.connected:
            self._fleet_changed.set()
        self._board.hear(replica, update, time.monotonic())
        self._act()

    def on_loss(self, replica: ReplicaEntry, cause: str, loss: Disconnect) -> None:
        self._board.lose(replica, cause, time.monotonic(), loss)
        self._act()

    def _capacity(self, model: ServedModel) -> int:
        fleet = self._board.fleet
        if self._settings.remote_prefill == "always" and not fleet.count(model.id, Role.PREFILL):
            return 0
        return fleet.count(model.id, Role.DECODE)

    def _note_end(self, order: ChildRequest, arrived: float, ending: object, generated: int) -> None:
        refused = isinstance(ending, RequestError) and ending.code is ErrorCode.RESOURCE_EXHAUSTED
        if refused:
            metrics.REJECTIONS.inc()
        if self._recorder:
            wanted = order.sampling.max_tokens if refused else generated
            self._recorder.record(arrived, order.prompt, wanted, order.cache_salt)

    def _resume(self, flight: Flight) -> None:
        self._board.resume(flight, time.monotonic())
        self._act()

    def _act(self) -> None:
        """Does what the switchboard has decided."""
        board, streams, due = self._board, self._streams, []
        for flight in board.take_changed():
            stream = streams[flight]
            if flight.ending or not stream.begun:
                stream.news.set()  # first and last tokens are never held back
            else:
                due.append(stream.news)
            if len(flight.answer) - stream.read > MAX_UNREAD_TOKENS and board.pause(flight):
                stream.paused = True
                metrics.PAUSES.inc()
        self._pacer.wake_soon(due)
        for replica, command in board.take_commands():
            if replica.connected:
                self._links[replica].send(command)
        for request_id, kind, cause in board.take_failovers():
            metrics.FAILOVERS.labels(kind).inc()
            # A lost replica has had one line for all its requests.
            level = logging.WARNING if kind == "transfer" else logging.INFO
            log.log(level, "request %s starts again from its tokens so far: %s", request_id, cause)

    async def _keep_time(self) -> None:
        now = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            before, now = now, time.monotonic()
            self._board.tick(now)
            self._act()
            for link in self._links.values():
                link.tick(now - before)
