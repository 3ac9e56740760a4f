"""One router's requests and replicas. Tell it what happened and when; take from it what to send and whom to wake."""

from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from crossfeed.cluster.deployment.routing import Router
from crossfeed.cluster.routing.attempts import Attempts
from crossfeed.cluster.routing.blame import blame
from crossfeed.cluster.routing.draining import Mover
from crossfeed.cluster.routing.fleet import Fleet, Group, GroupSpec, Replica
from crossfeed.cluster.routing.flight import Attempt, Flight
from crossfeed.cluster.routing.order import Order
from crossfeed.cluster.routing.placement import Placer
from crossfeed.cluster.routing.queue import Queue
from crossfeed.cluster.routing.tally import Tally
from crossfeed.core.capabilities import Capability
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.request import (
    Admitted,
    Bulletin,
    Command,
    Failed,
    Finished,
    FinishReason,
    Handoff,
    Notice,
    PromptLogprobs,
    ResendCache,
    Token,
    Transferred,
)
from crossfeed.core.roles import GroupState, Role
from crossfeed.core.traffic import Traffic

_MOST_SETBACKS = 5
# Engines give up on a stalled read sooner. This is for a handoff that stalls in any other way.
_STALLED_HANDOFF_SECONDS = 60.0
_RETRY_SECONDS = (1.0, 30.0)  # the least and the most
_MODEL_GONE = "the weights that this request was given to are no longer served"


class Failover(NamedTuple):
    request_id: str
    kind: str  # "replica" or "transfer"
    cause: str


class Switchboard:
    def __init__(self, now: float = 0.0, first_id: int = 1) -> None:
        """Routers that share replicas need first ids that are far apart."""
        self.fleet = Fleet()
        self.queue = Queue()
        self.flights: dict[Flight, None] = {}  # unfinished
        self._models: Mapping[str, Set[Capability]] = {}
        self._placer = Placer(self.fleet)
        self._attempts = Attempts(self._placer, first_id)
        self._mover = Mover(self.fleet, self._placer, self._attempts)
        self._tally = Tally(now)
        self._changed: dict[Flight, None] = {}
        self._failovers: list[Failover] = []
        self._opened = 0
        self._aged_at = now

    # What to do next.

    def take_commands(self) -> list[tuple[Replica, Command]]:
        commands, self._attempts.commands = self._attempts.commands, []
        return commands

    def take_changed(self) -> Iterable[Flight]:
        """The flights that have new tokens, or have ended."""
        changed, self._changed = self._changed, {}
        return changed

    def take_failovers(self) -> list[Failover]:
        failovers, self._failovers = self._failovers, []
        return failovers

    def take_traffic(self, now: float) -> Traffic:
        return self._tally.take(len(self.flights), self.queue, now)

    # From the controller and the clock.

    def configure(
        self, settings: Router, models: Mapping[str, Set[Capability]], groups: Iterable[GroupSpec], now: float
    ) -> None:
        """`models` are by id, newest first. A new replica gets nothing until its whole group has been heard."""
        self._models, specs = models, list(groups)
        self._placer.settings, self._placer.newest_model = settings, next(iter(models), "")
        failed = {spec.name for spec in specs if spec.state is GroupState.FAILED}
        for group in self.fleet.update(specs):
            name = group.spec.name
            self._evacuate(
                group, f"group {name} {'failed' if name in failed else 'left'}", name in failed, now
            )
            for replica in group.replicas:
                replica.forget()
        for flight in [flight for flight in self.flights if flight.order.model_id not in models]:
            self._end(flight, RequestError(_MODEL_GONE, ErrorCode.UNAVAILABLE))
        self._dispatch()
        self._mover.move_some()

    def tick(self, now: float) -> None:
        """Deadlines and draining are as punctual as the calls to this."""
        for flight in list(self.flights):
            if flight.order.deadline is not None and now >= flight.order.deadline:
                self._end(flight, RequestError("the request's deadline passed", ErrorCode.DEADLINE_EXCEEDED))
            elif flight.held_since is not None:
                self._limit_wait(flight, now - flight.held_since, now)
            elif flight.attempt and flight.attempt.handed_over_at is not None:
                self._limit_handoff(flight, flight.attempt, now - flight.attempt.handed_over_at, now)
        if now - self._aged_at >= 1:
            for replica in self.fleet.replicas.values():
                replica.age(now - self._aged_at)
            self._aged_at = now
        self._dispatch()
        self._mover.move_some()

    # From clients.

    def open(self, order: Order, now: float) -> Flight:
        """Raises RequestError."""
        if (capabilities := self._models.get(order.model_id)) is None:
            raise RequestError(_MODEL_GONE, ErrorCode.UNAVAILABLE)
        needs = order.needs_to_resume if order.answer else set()
        if lacks := ", ".join(sorted((order.needs_to_start | needs) - capabilities)):
            message = f"this request needs what the model's engine lacks: {lacks}"
            raise RequestError(message, ErrorCode.FAILED_PRECONDITION)
        if order.deadline is not None and now >= order.deadline:
            raise RequestError("the request's deadline passed", ErrorCode.DEADLINE_EXCEEDED)
        self._opened += 1
        flight = Flight(order, self._opened, order.needs_to_resume <= capabilities, now)
        self.flights[flight] = None
        self._tally.arrived(flight)
        self._hold(flight, now)
        self._dispatch()
        if flight.held_since is not None and len(self.queue) > self._placer.settings.max_queued:
            self._refuse(self.queue.least_deserving() or flight, "the router's queue is full", now)
        if isinstance(flight.ending, RequestError):
            del self._changed[flight]
            raise flight.ending
        return flight

    def close(self, flight: Flight) -> None:
        """The client wants no more."""
        if flight.ending is None:
            self._end(flight, FinishReason.STOP)
            self._dispatch()
        self._changed.pop(flight, None)

    def pause(self, flight: Flight) -> bool:
        """Frees its place until `resume`. False if it could not be resumed."""
        if flight.attempt is None or not flight.can_restart:
            return False
        self._attempts.withdraw(flight)
        self._dispatch()
        return True

    def resume(self, flight: Flight, now: float) -> None:
        if flight.ending is None:
            self._hold(flight, now)
            self._dispatch()

    # From replicas.

    def hear(self, replica: Replica, bulletin: Bulletin, now: float) -> None:
        if not replica.connected:
            self.fleet.regroup()
        if not replica.connected or bulletin.others != replica.others:
            self._attempts.made_room = True
        replica.hear(bulletin.load, bulletin.others)
        if bulletin.cache and not replica.cache.apply(bulletin.cache):
            self._attempts.commands.append((replica, ResendCache()))
        flights, changed = self._attempts.flights, self._changed
        for event in bulletin.events:
            if (flight := flights.get(event[0])) is None or (attempt := flight.attempt) is None:
                continue
            if not isinstance(event, Token):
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
                    self._tally.began(flight, now)
        if self._attempts.made_room:
            self._dispatch()

    def lose(self, replica: Replica, cause: str, now: float, its_fault: bool = True) -> None:
        """The stream to it has ended, which frees all that this router had there."""
        replica.forget()
        self.fleet.regroup()
        self._evacuate(replica.group, f"lost replica {replica.name}: {cause}", its_fault, now)
        self._dispatch()

    def _on_notice(
        self, flight: Flight, attempt: Attempt, sender: Replica, notice: Notice, now: float
    ) -> None:
        match notice:
            case Admitted(_, cached_tokens):
                self._attempts.on_admitted(flight, attempt, cached_tokens, now)
            case PromptLogprobs(_, logprobs):
                flight.prompt_logprobs = logprobs
            case Handoff():
                if not self._attempts.relay(flight, attempt, sender, notice, now):
                    self._fail_over(flight, "replica", "no decode replica is left to take it", now)
            case Transferred():
                self._attempts.on_transferred(flight, attempt, notice, now)
            case Finished(_, reason):
                self._attempts.withdraw(flight, ended_on=sender)
                self._end(flight, reason)
            case Failed(_, ErrorCode.UNAVAILABLE, message):
                self._set_back(flight, attempt, message, now)
            case Failed(_, code, message):
                self._end(flight, RequestError(message, code))

    def _evacuate(self, group: Group, cause: str, its_fault: bool, now: float) -> None:
        there = [
            (f, f.attempt) for f in self._attempts.flights.values() if f.attempt and f.attempt.is_on(group)
        ]
        computed = {
            f: None for f, attempt in there if (leg := attempt.computing) and leg.replica.group is group
        }
        for flight in blame(group, list(computed)) if its_fault else ():
            message = f"not tried again, since {flight.losses} groups were lost while running it ({cause})"
            self._end(flight, flight.complete or RequestError(message, ErrorCode.INTERNAL))
        for flight, _ in there:
            if flight.ending is None:
                flight.setbacks += its_fault and flight not in computed
                self._fail_over(flight, "replica", cause, now)

    def _set_back(self, flight: Flight, attempt: Attempt, cause: str, now: float) -> None:
        flight.setbacks += 1
        if flight.setbacks >= _MOST_SETBACKS:
            return self._end(flight, RequestError(cause, ErrorCode.UNAVAILABLE))
        if attempt.prefill:
            flight.failed_source = attempt.prefill.replica.group.spec.name
        self._fail_over(flight, "transfer" if attempt.prefill else "replica", cause, now)

    def _fail_over(self, flight: Flight, kind: str, cause: str, now: float) -> None:
        if flight.cached_tokens is None and flight.attempt:  # what it would have found, undisturbed
            flight.cached_tokens = min(flight.attempt.expected_cached, len(flight.order.prompt))
        self._attempts.withdraw(flight)
        if not (flight.can_restart or flight.complete):
            lacks = ", ".join(
                sorted(flight.order.needs_to_resume - self._models.get(flight.order.model_id, set()))
            )
            message = f"{cause}; the answer cannot go on elsewhere, since the engine lacks: {lacks}"
            return self._end(flight, RequestError(message, ErrorCode.UNAVAILABLE))
        flight.failovers += 1
        self._failovers.append(Failover(flight.order.request_id, kind, cause))
        self._hold(flight, now)

    def _limit_wait(self, flight: Flight, waited: float, now: float) -> None:
        most = self._placer.settings.max_wait
        if flight.order.deadline is not None or waited < most:
            return
        message = f"no replica could take the request within router.max_wait ({most:g} s)"
        if not flight.attempts and self.fleet.pool(flight.order.model_id, Role.DECODE):
            self._refuse(flight, message, now)
        else:
            self._end(flight, RequestError(message, ErrorCode.UNAVAILABLE))

    def _limit_handoff(self, flight: Flight, attempt: Attempt, waited: float, now: float) -> None:
        # While decode has a queue, it may only be waiting for pages.
        patience = 5 if attempt.decode and attempt.decode.replica.load.waiting else 1
        if waited >= patience * _STALLED_HANDOFF_SECONDS:
            self._set_back(flight, attempt, "the handoff stalled", now)

    def _refuse(self, flight: Flight, cause: str, now: float) -> None:
        least, most = _RETRY_SECONDS
        retry_seconds = min(max(self.queue.longest_wait(now), least), most)
        self._tally.rejected()
        self._end(flight, RequestError(f"overloaded: {cause}", ErrorCode.RESOURCE_EXHAUSTED, retry_seconds))

    def _hold(self, flight: Flight, now: float) -> None:
        if reason := flight.complete:
            self._end(flight, reason)
        else:
            self.queue.add(flight, now)

    def _dispatch(self) -> None:
        self._attempts.made_room = False
        self.queue.serve(self._start)

    def _start(self, flight: Flight) -> bool:
        if placement := self._placer.place(flight):
            self._attempts.start(flight, placement)
        return placement is not None

    def _end(self, flight: Flight, ending: FinishReason | RequestError) -> None:
        self._attempts.withdraw(flight)
        self.queue.remove(flight)
        del self.flights[flight]
        flight.ending = ending
        self._changed[flight] = None
        self._tally.ended(flight)
