"""A deployment's Backend in a real cluster: a RouterCore, with gRPC streams to the replicas and a clock."""

import asyncio
import logging
import random
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from crossfeed.cluster.router.dispatch.output_coalescer import OutputCoalescer
from crossfeed.cluster.router.dispatch.replica_client import ReplicaClient, ReplicaLostError
from crossfeed.cluster.router.dispatch.view import group_statuses, read_groups, read_model, read_settings
from crossfeed.cluster.router.metrics import DEFAULT, DeploymentMetrics
from crossfeed.cluster.router.policy.replica_registry import (
    ReplicaEntry,
    ReplicaRegistry,
    ServedModel,
    matching_models,
)
from crossfeed.cluster.router.policy.request import ChildRequest, TokenDelta
from crossfeed.cluster.router.policy.router_core import RouterCore
from crossfeed.cluster.traces.recorder import TraceRecorder
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.heartbeat import TICK_SECONDS, TrafficReport
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.proto.admin_pb2 import GetStatusResponse
from crossfeed.proto.control_pb2 import ClusterView

log = logging.getLogger(__name__)

# Back-pressure: a request whose reader is this far behind is paused until the reader has caught up.
MAX_UNREAD_TOKENS = 2048


class Dispatcher:
    def __init__(self, recorder: TraceRecorder | None = None, metrics: DeploymentMetrics = DEFAULT) -> None:
        self._recorder, self._metrics = recorder, metrics
        self._failure_seconds = 5.0
        self._view = ClusterView()
        self._registry = ReplicaRegistry()
        self._core = RouterCore(self._registry, time.monotonic(), first_id=secrets.randbits(63))
        self._clients: dict[ReplicaEntry, ReplicaClient] = {}
        self._readers: dict[ReplicaEntry, asyncio.Task[None]] = {}
        self._coalescer = OutputCoalescer()
        self._ticker: asyncio.Task[None] | None = None
        self._replicas_changed = asyncio.Event()
        self._metrics.queued.set_function(lambda: self._core.num_queued)

    # The cluster.

    def update(self, view: ClusterView) -> None:
        self._view, self._failure_seconds = view, view.failure_seconds or self._failure_seconds
        self._core.configure(
            read_settings(view), map(read_model, view.models), read_groups(view), time.monotonic()
        )
        replicas = self._registry.replicas.values()
        for departed in self._clients.keys() - replicas:
            self._readers.pop(departed).cancel()
            self._clients.pop(departed).close()
        for replica in replicas:
            if replica not in self._clients:
                client = self._clients[replica] = ReplicaClient(replica, self._failure_seconds, self._metrics)
                self._readers[replica] = asyncio.create_task(self._read_replica(replica, client))
        self._ticker = self._ticker or asyncio.create_task(self._tick())
        self._replicas_changed.set()
        self._flush()

    async def close(self) -> None:
        """Disconnects from the replicas. Open requests end with an error."""
        readers = list(self._readers.values())
        self.update(ClusterView())
        ticker, self._ticker = self._ticker, None
        assert ticker
        ticker.cancel()
        await asyncio.wait([ticker, *readers])

    @property
    def models(self) -> list[ServedModel]:
        return [model for model in self._registry.models.values() if model.max_context]

    @property
    def ready(self) -> bool:
        """Whether a request would be served now, or would make a cluster that has scaled to zero grow."""
        status, registry = self._view.status, self._registry
        wanted = {
            Role.PREFILL: status.controller.prefill_groups,
            Role.DECODE: status.controller.decode_groups,
        }
        at_zero = status.HasField("controller") and not all(map(wanted.get, registry.settings.required_roles))
        return any(at_zero or registry.capacity(model.id) for model in self.models)

    async def wait_for_cluster(self) -> None:
        """Waits until this router is ready, and has heard from every replica of the ready groups."""
        while not self.ready or any(
            group.spec.state is GroupState.READY and not group.connected
            for group in self._registry.groups.values()
        ):
            self._replicas_changed.clear()
            await self._replicas_changed.wait()

    def status(self) -> GetStatusResponse:
        status = GetStatusResponse()
        status.CopyFrom(self._view.status)
        status.ready = self.ready
        status.served_names[:] = self._view.models[0].names if self._view.models else []
        status.max_context = self.models[0].max_context if self.models else 0
        status.groups.extend(group_statuses(self._view, self._registry))
        status.warnings.extend(
            f"this router cannot reach {replica.name}: {client.error}"
            for replica, client in self._clients.items()
            if client.error
        )
        return status

    def take_traffic(self) -> TrafficReport:
        return self._core.take_traffic(time.monotonic())

    def requests_by_model(self) -> dict[str, int]:
        return Counter(request.model_id for request in self._core.requests)

    # Requests.

    def choose_model(self, name: str = "", model_id: str = "") -> ServedModel:
        models = matching_models(self.models, name, model_id)
        if len(models) > 1 and any(capacities := [self._registry.capacity(model.id) for model in models]):
            return random.choices(models, capacities)[0]
        return models[0]

    @contextmanager
    def open(self, requests: Sequence[ChildRequest]) -> Iterator[AsyncIterator[TokenDelta]]:
        readable: dict[ChildRequest, None] = {}
        has_readable = asyncio.Event()

        def wake(request: ChildRequest) -> None:
            readable[request] = None
            has_readable.set()

        try:
            for request in requests:
                request.wake_reader = partial(wake, request)
                self._core.add_request(request, time.monotonic())
            self._flush()
            for request in requests:
                if isinstance(request.outcome, RequestError):
                    raise request.outcome
            yield self._deltas(requests, readable, has_readable)
        finally:
            # From the last, so that none of them is started in the place that an earlier one leaves.
            for request in reversed(requests):
                self.abort(request)

    def abort(self, request: ChildRequest) -> None:
        if not request.is_open:
            return
        request.wake_reader = None
        self._core.abort(request)
        self._flush()
        outcome = request.outcome
        if rejected := isinstance(outcome, RequestError) and outcome.code is ErrorCode.RESOURCE_EXHAUSTED:
            self._metrics.rejections.inc()
        if request.first_token_at is not None:
            self._metrics.observe_ttft(request.ttft)
        if self._recorder:
            arrived = time.time() - (time.monotonic() - request.added_at)
            output_tokens = request.sampling.max_tokens if rejected else request.num_generated
            self._recorder.record(arrived, request.prompt, output_tokens, request.cache_salt)

    async def _deltas(
        self,
        requests: Sequence[ChildRequest],
        readable: dict[ChildRequest, None],
        has_readable: asyncio.Event,
    ) -> AsyncIterator[TokenDelta]:
        last_token_at: dict[ChildRequest, float] = {}  # as of each request's last delta
        while any(request.is_open for request in requests):
            await has_readable.wait()
            has_readable.clear()
            for request in list(readable):
                del readable[request]
                if not request.is_open:
                    continue
                outcome, delta = request.outcome, request.take_delta()
                if delta.token_ids:
                    if (previous := last_token_at.get(request)) is not None:
                        self._metrics.inter_token.observe(
                            (request.last_token_at - previous) / len(delta.token_ids)
                        )
                    last_token_at[request] = request.last_token_at
                if delta.finish:
                    self.abort(request)
                if delta.token_ids or delta.finish:
                    yield delta
                if isinstance(outcome, RequestError) and request.is_open:
                    raise outcome
                if request.is_paused and not request.num_unread:
                    self._core.resume(request, time.monotonic())
                    self._flush()

    # I/O.

    def _flush(self) -> None:
        """Carries out what the core has decided: sends commands, wakes readers and logs failovers."""
        core, urgent, coalesced = self._core, [], []
        for request in core.take_changed():
            if (wake := request.wake_reader) is None:
                continue
            if request.outcome or request.num_read == request.num_resumed:
                urgent.append(wake)  # first and last tokens are never held back
            else:
                coalesced.append(wake)
            if request.num_unread > MAX_UNREAD_TOKENS and core.pause(request):
                self._metrics.pauses.inc()
        # Commands go first, so that decode reads the KV while the first token goes to the client.
        for replica, command in core.take_commands():
            if replica.connected:
                self._clients[replica].send(command)
        for wake in urgent:
            wake()
        self._coalescer.wake_soon(coalesced)
        for request_id, kind, cause in core.take_failovers():
            self._metrics.failovers.labels(kind).inc()
            # A lost replica has had one line for all its requests.
            level = logging.WARNING if kind == "transfer" else logging.INFO
            log.log(level, "request %s starts again from its tokens so far: %s", request_id, cause)

    async def _read_replica(self, replica: ReplicaEntry, client: ReplicaClient) -> None:
        while True:
            try:
                async with client.connect() as updates:
                    async for update, delay in updates:
                        self._coalescer.note_delay(replica, delay)
                        if not replica.connected:
                            self._replicas_changed.set()
                        self._core.on_update(replica, update, time.monotonic())
                        self._flush()
            except ReplicaLostError as lost:
                if replica.connected:
                    self._core.on_disconnect(replica, str(lost), time.monotonic(), lost.kind)
                    self._flush()

    async def _tick(self) -> None:
        now = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            before, now = now, time.monotonic()
            self._core.tick(now)
            self._flush()
            for client in self._clients.values():
                client.tick(now - before, self._failure_seconds)
