"""The router's state machine. Tell it what happened and when; take from it what to send and whom to wake."""

from collections.abc import Iterable

from crossfeed.cluster.deployment.operations import RouterSection
from crossfeed.cluster.router.policy.failover import Disconnect, Failover, FailoverHandler
from crossfeed.cluster.router.policy.migration import Migrator
from crossfeed.cluster.router.policy.poison_requests import PoisonDetector
from crossfeed.cluster.router.policy.replica_registry import (
    GroupSpec,
    ReplicaEntry,
    ReplicaRegistry,
    ServedModel,
)
from crossfeed.cluster.router.policy.request import Attempt, ChildRequest
from crossfeed.cluster.router.policy.request_queue import StartResult
from crossfeed.cluster.router.policy.request_table import RequestTable
from crossfeed.cluster.router.policy.routing_policy import RoutingPolicy
from crossfeed.core.errors import ErrorCode, ModelReplaced, RequestError
from crossfeed.core.protocol.events import (
    Admitted,
    Failed,
    Finished,
    FinishReason,
    KVTransferMessage,
    NonFiniteLogits,
    Notice,
    PromptLogprobs,
    ReplicaUpdate,
    TokenOutput,
    Transferred,
)
from crossfeed.core.protocol.heartbeat import TrafficReport
from crossfeed.core.protocol.request import Command, ResendCache
from crossfeed.core.protocol.roles import GroupState, Role

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 30.0


class RouterCore:
    def __init__(self, registry: ReplicaRegistry, now: float = 0.0, first_id: int = 1) -> None:
        """Only the core changes `registry`. Routers that share replicas need first ids that are far apart."""
        self._registry = registry
        self._table = RequestTable(first_id, now)
        self._poison = PoisonDetector(registry, seed=first_id)
        self._policy = RoutingPolicy(registry, self._poison)
        self._failover = FailoverHandler(self._table, self._poison)
        self._migrator = Migrator(registry, self._policy, self._table)
        self._aged_at = now

    @property
    def requests(self) -> list[ChildRequest]:
        return list(self._table)

    @property
    def num_queued(self) -> int:
        return len(self._table.queue)

    def find(self, attempt_id: int) -> ChildRequest | None:
        return self._table.get(attempt_id)

    # What to do next.

    def take_commands(self) -> list[tuple[ReplicaEntry, Command]]:
        return self._table.take_commands()

    def take_changed(self) -> Iterable[ChildRequest]:
        """The requests that have new tokens, or have ended."""
        return self._table.take_changed()

    def take_failovers(self) -> list[Failover]:
        return self._failover.take()

    def take_traffic(self, now: float) -> TrafficReport:
        return self._table.traffic.take(len(self._table), self._table.queue, now)

    # From the controller and the clock.

    def configure(
        self, settings: RouterSection, models: Iterable[ServedModel], groups: Iterable[GroupSpec], now: float
    ) -> None:
        """Applies the controller's view. `models` are newest first."""
        specs = list(groups)
        failed = {spec.name for spec in specs if spec.state is GroupState.FAILED}
        for group in self._registry.update(settings, models, specs):
            name = group.spec.name
            kind, verb = (Disconnect.CRASH, "failed") if name in failed else (Disconnect.GRACEFUL, "left")
            self._failover.on_group_lost(group, kind, group.replicas, f"group {name} {verb}", now)
            for replica in group.replicas:
                self._registry.disconnect(replica)
        retiring = self._registry.retiring_models()
        for request in self._table:
            self._apply_model(request, request.model_id in retiring)
        self._schedule()
        self._migrator.step()

    def tick(self, now: float) -> None:
        """Applies timeouts and migrates requests, as punctually as it is called."""
        for request in self._table:
            if self._end_if_late(request, now):
                continue
            if request.attempt:
                self._failover.check_handoff(request, request.attempt, now)
            elif request.queued_at is not None:
                self._limit_wait(request, now - request.queued_at, now)
        if now - self._aged_at >= 1:
            for replica in self._registry.replicas.values():
                replica.age(now - self._aged_at)
            for request in self._table:
                request.charge_output()
            self._aged_at = now
        self._poison.tick()
        self._schedule()
        self._migrator.step()

    # From clients.

    def add_request(self, request: ChildRequest, now: float) -> None:
        """Starts or queues a request. One that is refused has a RequestError as its `outcome` on return."""
        request.added_at = now
        if (model := self._registry.models.get(request.model_id)) is None:
            return self._table.end(request, _model_gone(request))
        request.missing_to_resume = request.needed_to_resume - model.capabilities
        missing = request.needed_to_start - model.capabilities
        if names := ", ".join(
            sorted(missing if request.can_restart else missing | request.missing_to_resume)
        ):
            message = f"this request needs what the model's engine lacks: {names}"
            return self._table.end(request, RequestError(message, ErrorCode.FAILED_PRECONDITION))
        self._table.add(request)
        if not self._end_if_late(request, now):
            self._table.enqueue(request, now)
        self._schedule()
        if request.queued_at is not None and self.num_queued > self._registry.settings.max_queued:
            self._reject(self._table.queue.to_drop() or request, "the router's queue is full", now)

    def abort(self, request: ChildRequest) -> None:
        if request.outcome is None:
            self._table.end(request, FinishReason.STOP)
            self._schedule()

    def pause(self, request: ChildRequest) -> bool:
        """Frees the request's pages and slot until `resume`. Does nothing, and gives False, if it could not resume."""
        if request.attempt is None or not request.can_restart:
            return False
        self._table.withdraw(request)
        self._schedule()
        return True

    def resume(self, request: ChildRequest, now: float) -> None:
        if request.is_paused:
            self._table.enqueue(request, now)
            self._schedule()

    # From replicas.

    def on_update(self, replica: ReplicaEntry, update: ReplicaUpdate, now: float) -> None:
        table = self._table
        may_have_room = not replica.connected or update.other_routers != replica.others
        if not replica.connected or update.other_routers.poison_candidates < replica.others.poison_candidates:
            self._poison.delay_isolation(replica.group)
        self._registry.record(replica, update.load, update.other_routers)
        if update.kv_events and not replica.cache.apply(update.kv_events):
            table.send(replica, ResendCache())
        for event in update.events:
            if (request := table.get(event[0])) is None or (attempt := request.attempt) is None:
                continue
            if isinstance(event, TokenOutput):
                table.on_token(request, attempt, event, now)
            else:
                self._on_notice(request, attempt, replica, event, now)
        if table.take_freed_room() or may_have_room:
            self._schedule()

    def on_disconnect(
        self, replica: ReplicaEntry, cause: str, now: float, kind: Disconnect = Disconnect.CRASH
    ) -> None:
        """The stream to a replica has ended, which frees all that this router had there."""
        self._failover.on_group_lost(
            replica.group, kind, [replica], f"lost replica {replica.name}: {cause}", now
        )
        self._registry.disconnect(replica)  # only now, since the poison rule reads other routers' load there
        self._schedule()

    def _on_notice(
        self, request: ChildRequest, attempt: Attempt, sender: ReplicaEntry, notice: Notice, now: float
    ) -> None:
        table = self._table
        match notice:
            case Admitted(_, cached_tokens):
                table.on_admitted(request, attempt, cached_tokens, now)
            case PromptLogprobs(_, logprobs):
                request.prompt_logprobs = logprobs
            case KVTransferMessage():
                self._on_kv_message(request, attempt, sender, notice, now)
            case Transferred():
                table.on_transferred(request, attempt, notice, now)
            case NonFiniteLogits():
                attempt.non_finite_logits = True
            case Finished(_, reason):
                table.withdraw(request, finished_on=sender)
                table.end(request, reason)
            case Failed(_, ErrorCode.UNAVAILABLE, message):
                self._failover.retry(request, attempt, message, now)
            case Failed(_, code, message):
                table.end(request, RequestError(message, code))

    def _on_kv_message(
        self,
        request: ChildRequest,
        attempt: Attempt,
        sender: ReplicaEntry,
        message: KVTransferMessage,
        now: float,
    ) -> None:
        """Decode is chosen at prefill's first message for it, so that it reserves no pages for a queued prompt."""
        if sender is attempt.prefill and not attempt.prefix_peer:
            attempt.offered_at = now
            if attempt.decode is None:
                if (decode := self._policy.route_decode(sender, attempt.prefix)) is None:
                    return self._failover.fail_over(
                        request, "replica", "no decode replica is left to take it", now
                    )
                self._table.start_decode(request, attempt, decode.replica)
        self._table.relay(attempt, sender, message)

    def _apply_model(self, request: ChildRequest, is_retiring: bool) -> None:
        """Fits a request to its model's new state. Only a call that has tokens waits for a retiring model."""
        model = self._registry.models.get(request.model_id)
        if model is None or (is_retiring and not request.is_bound_to_model):
            return self._table.end(request, _model_gone(request))
        if model.max_context:
            request.fit_context(model.max_context)
        if request.queued_at is not None and (reason := request.check_stop()):
            self._table.end(request, reason)

    def _end_if_late(self, request: ChildRequest, now: float) -> bool:
        if late := request.deadline is not None and now >= request.deadline:
            self._table.end(
                request, RequestError("the request's deadline passed", ErrorCode.DEADLINE_EXCEEDED)
            )
        return late

    def _limit_wait(self, request: ChildRequest, waited: float, now: float) -> None:
        max_wait = self._registry.settings.max_wait
        if request.deadline is not None or waited < max_wait:
            return
        message = f"no replica could take the request within router.max_wait ({max_wait:g} s)"
        if not request.num_attempts and self._registry.pool(request.model_id, Role.DECODE):
            self._reject(request, message, now)
        else:
            self._table.end(request, RequestError(message, ErrorCode.UNAVAILABLE))

    def _reject(self, request: ChildRequest, cause: str, now: float) -> None:
        retry_seconds = min(max(self._table.queue.longest_wait(now), _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
        self._table.traffic.on_rejection()
        self._table.end(
            request, RequestError(f"overloaded: {cause}", ErrorCode.RESOURCE_EXHAUSTED, retry_seconds)
        )

    def _schedule(self) -> None:
        self._table.take_freed_room()
        self._table.queue.schedule(self._try_start)

    def _try_start(self, request: ChildRequest, num_skipped: int) -> StartResult:
        """Starts a request where there is room, or else on a full replica, whose queue it may then pass.

        A tenant keeps about one such request for each replica, however much other tenants or routers have sent.
        Only a replica sees all routers' requests, so it decides whose turn it is and whom to preempt.
        """
        table = self._table
        reserved = table.awaiting_decode[request.model_id] + num_skipped
        if (decision := self._policy.route(request, reserved)) is None:
            replicas = self._registry.count(request.model_id, Role.DECODE)
            if not replicas:
                return StartResult.ALL_MUST_WAIT
            if table.starting_ahead_of(request) >= replicas:
                return StartResult.TENANT_MUST_WAIT
            if (decision := self._policy.route(request, reserved, overfill=True)) is None:
                return StartResult.ALL_MUST_WAIT
        table.start(request, decision)
        return StartResult.STARTED


def _model_gone(request: ChildRequest) -> RequestError:
    if not request.is_bound_to_model:
        return ModelReplaced()
    return RequestError(
        "the weights that this request was given to are no longer served", ErrorCode.UNAVAILABLE
    )
