"""One router's requests and replicas. Tell it what happened and when; take from it what to send and whom to wake."""

from collections.abc import Iterable, Mapping, Set

from crossfeed.cluster.deployment.routing import RouterSection
from crossfeed.cluster.router.policy.attempts import Attempts
from crossfeed.cluster.router.policy.flight import Attempt, Flight
from crossfeed.cluster.router.policy.migration import Migrator
from crossfeed.cluster.router.policy.order import ChildRequest
from crossfeed.cluster.router.policy.poison_requests import Hesitation
from crossfeed.cluster.router.policy.recovery import Disconnect, Failover, Recovery
from crossfeed.cluster.router.policy.replica_registry import GroupSpec, ReplicaEntry, ReplicaRegistry
from crossfeed.cluster.router.policy.roster import Roster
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
from crossfeed.core.protocol.roles import Capability, GroupState, Role

_MODEL_GONE = "the weights that this request was given to are no longer served"


class RouterCore:
    def __init__(self, now: float = 0.0, first_id: int = 1) -> None:
        """Routers that share replicas need first ids that are far apart."""
        self.fleet = ReplicaRegistry()
        self._models: Mapping[str, Set[Capability]] = {}
        self._placer = RoutingPolicy(self.fleet)
        self._attempts = Attempts(self._placer, first_id)
        self._roster = Roster(self._attempts, now)
        self._hesitation = Hesitation(self.fleet, first_id)
        self._recovery = Recovery(self._roster, self._attempts, self._hesitation)
        self._mover = Migrator(self.fleet, self._placer, self._attempts)
        self.flights, self.queue = self._roster.flights, self._roster.queue
        self._aged_at = now

    # What to do next.

    def take_commands(self) -> list[tuple[ReplicaEntry, Command]]:
        commands, self._attempts.commands = self._attempts.commands, []
        return commands

    def take_changed(self) -> Iterable[Flight]:
        """The flights that have new tokens, or have ended."""
        changed, self._roster.changed = self._roster.changed, {}
        return changed

    def take_failovers(self) -> list[Failover]:
        failovers, self._recovery.failovers = self._recovery.failovers, []
        return failovers

    def take_traffic(self, now: float) -> TrafficReport:
        return self._roster.tally.take(len(self.flights), self.queue, now)

    # From the controller and the clock.

    def configure(
        self,
        settings: RouterSection,
        models: Mapping[str, Set[Capability]],
        groups: Iterable[GroupSpec],
        now: float,
        contexts: Mapping[str, int] | None = None,
    ) -> None:
        """`models` and their `contexts` are by id, newest first.

        A new replica gets nothing until its whole group has been heard."""
        self._models, specs = models, list(groups)
        self._placer.settings, self._placer.newest_model = settings, next(iter(models), "")
        failed = {spec.name for spec in specs if spec.state is GroupState.FAILED}
        for group in self.fleet.update(specs):
            if (name := group.spec.name) in failed:
                self._recovery.evacuate(group, Disconnect.CRASH, group.replicas, f"group {name} failed", now)
            else:
                self._recovery.evacuate(group, Disconnect.PARTING, group.replicas, f"group {name} left", now)
            for replica in group.replicas:
                replica.forget()
        present = {(group.spec.model_id, group.spec.role) for group in self.fleet.groups.values()}
        needed = tuple(Role) if settings.remote_prefill == "always" else (Role.DECODE,)
        served = {model for model in models if all((model, role) in present for role in needed)}
        served.add(self._placer.newest_model)
        for flight in list(self.flights):
            self._review(flight, flight.order.model_id in served, (contexts or {}).get(flight.order.model_id))
        self._dispatch()
        self._mover.move_some()

    def tick(self, now: float) -> None:
        """Deadlines and draining are as punctual as the calls to this."""
        for flight in list(self.flights):
            if self._roster.expire(flight, now):
                continue
            if flight.attempt:
                self._recovery.check_handoff(flight, flight.attempt, now)
            elif flight.held_since is not None:
                self._limit_wait(flight, now - flight.held_since, now)
        if now - self._aged_at >= 1:
            for replica in self.fleet.replicas.values():
                replica.age(now - self._aged_at)
            self._aged_at = now
        self._hesitation.tick()
        self._dispatch()
        self._mover.move_some()

    # From clients.

    def open(self, order: ChildRequest, now: float) -> Flight:
        """Raises RequestError."""
        if (capabilities := self._models.get(order.model_id)) is None:
            bound = order.bound or order.answer
            raise RequestError(_MODEL_GONE, ErrorCode.UNAVAILABLE) if bound else ModelReplaced()
        flight = self._roster.add(order, capabilities, now)
        self._dispatch()
        if flight.held_since is not None and len(self.queue) > self._placer.settings.max_queued:
            self._roster.refuse(self.queue.least_deserving() or flight, "the router's queue is full", now)
        if isinstance(flight.ending, RequestError):
            del self._roster.changed[flight]
            raise flight.ending
        return flight

    def close(self, flight: Flight) -> None:
        """The client wants no more."""
        if flight.ending is None:
            self._roster.end(flight, FinishReason.STOP)
            self._dispatch()
        self._roster.changed.pop(flight, None)

    def pause(self, flight: Flight) -> bool:
        """Frees its place until `resume`. False if it could not be resumed."""
        if flight.attempt is None or not flight.can_restart:
            return False
        self._attempts.withdraw(flight)
        self._dispatch()
        return True

    def resume(self, flight: Flight, now: float) -> None:
        if flight.ending is None:
            self._roster.hold(flight, now)
            self._dispatch()

    # From replicas.

    def hear(self, replica: ReplicaEntry, update: ReplicaUpdate, now: float) -> None:
        if not replica.connected:
            self.fleet.regroup()
        if not replica.connected or update.other_routers != replica.others:
            self._attempts.made_room = True
        if not replica.connected or update.other_routers.poison_candidates < replica.others.poison_candidates:
            self._hesitation.begin(replica.group)
        replica.hear(update.load, update.other_routers)
        if update.kv_events and not replica.cache.apply(update.kv_events):
            self._attempts.commands.append((replica, ResendCache()))
        flights, changed = self._attempts.flights, self._roster.changed
        for event in update.events:
            if (flight := flights.get(event[0])) is None or (attempt := flight.attempt) is None:
                continue
            if not isinstance(event, TokenOutput):
                self._on_notice(flight, attempt, replica, event, now)
                continue
            flight.answer.append(event.token_id)
            flight.last_token_at = now
            changed[flight] = None
            if event.logprobs is not None:
                flight.logprobs.append(event.logprobs)
            if attempt.tokens < 2:
                self._attempts.on_early_token(flight, attempt, now)
                if flight.generated == 1:
                    self._roster.tally.began(flight, now)
        if self._attempts.made_room:
            self._dispatch()

    def lose(
        self, replica: ReplicaEntry, cause: str, now: float, loss: Disconnect = Disconnect.CRASH
    ) -> None:
        """The stream to it has ended, which frees all that this router had there."""
        self._recovery.evacuate(replica.group, loss, [replica], f"lost replica {replica.name}: {cause}", now)
        replica.forget()  # only now, since blame asks what other routers had there
        self.fleet.regroup()
        self._dispatch()

    def _on_notice(
        self, flight: Flight, attempt: Attempt, sender: ReplicaEntry, notice: Notice, now: float
    ) -> None:
        match notice:
            case Admitted(_, cached_tokens):
                self._attempts.on_admitted(flight, attempt, cached_tokens, now)
            case PromptLogprobs(_, logprobs):
                flight.prompt_logprobs = logprobs
            case KVTransferMessage():
                if not self._attempts.relay(flight, attempt, sender, notice, now):
                    self._recovery.fail_over(flight, "replica", "no decode replica is left to take it", now)
            case Transferred():
                self._attempts.on_transferred(flight, attempt, notice, now)
            case NonFiniteLogits():
                attempt.non_finite_logits = True
            case Finished(_, reason):
                self._attempts.withdraw(flight, ended_on=sender)
                self._roster.end(flight, reason)
            case Failed(_, ErrorCode.UNAVAILABLE, message):
                self._recovery.set_back(flight, attempt, message, now)
            case Failed(_, code, message):
                self._roster.end(flight, RequestError(message, code))

    def _review(self, flight: Flight, served: bool, max_context: int | None) -> None:
        """Only half an answer is worth waiting for weights that are on their way out."""
        if max_context:
            flight.fit(max_context)
        if not (served or flight.answer or flight.order.bound):
            self._roster.end(flight, ModelReplaced())
        elif flight.order.model_id not in self._models:
            self._roster.end(flight, RequestError(_MODEL_GONE, ErrorCode.UNAVAILABLE))
        elif flight.held_since is not None and (reason := flight.complete):
            self._roster.end(flight, reason)

    def _limit_wait(self, flight: Flight, waited: float, now: float) -> None:
        most = self._placer.settings.max_wait
        if flight.order.deadline is not None or waited < most:
            return
        message = f"no replica could take the request within router.max_wait ({most:g} s)"
        if not flight.attempts and self.fleet.pool(flight.order.model_id, Role.DECODE):
            self._roster.refuse(flight, message, now)
        else:
            self._roster.end(flight, RequestError(message, ErrorCode.UNAVAILABLE))

    def _dispatch(self) -> None:
        self._attempts.made_room = False
        self.queue.serve(self._start)

    def _start(self, flight: Flight, ahead: int) -> bool:
        if placement := self._placer.place(flight, ahead=ahead):
            self._attempts.start(flight, placement)
        return placement is not None
