"""An attempt's way through the replicas, and the commands that take it there."""

from dataclasses import replace

from crossfeed.cluster.router.policy.flight import Attempt, Flight, Leg
from crossfeed.cluster.router.policy.order import TTFTBreakdown
from crossfeed.cluster.router.policy.replica_registry import ReplicaEntry
from crossfeed.cluster.router.policy.routing_policy import RoutingDecision, RoutingPolicy
from crossfeed.core.protocol.events import KVTransferMessage, Transferred
from crossfeed.core.protocol.request import Cancel, Command, DisaggMode, EngineRequest


class Attempts:
    """Keeps each replica's own share equal to the sum of the legs on it."""

    def __init__(self, placer: RoutingPolicy, first_id: int) -> None:
        self._placer = placer
        self._next_id = first_id
        self.flights: dict[int, Flight] = {}  # by their attempt's id. An earlier attempt's events find none
        self.commands: list[tuple[ReplicaEntry, Command]] = []
        self.made_room = False

    def start(self, flight: Flight, placement: RoutingDecision) -> None:
        (replica, cached), part = placement
        attempt = flight.attempt = Attempt(self._next_id, flight.prefix(), cached, flight.max_tokens)
        self._next_id += 1
        self.flights[attempt.id] = flight
        flight.attempts += 1
        flight.prefill_replica = replica.name
        attempt.prefix_peer, peer_fetch_below = self._placer.place_peer_fetch(flight, placement.pick) or (
            None,
            0,
        )
        leg = self._submit(
            flight, attempt, replica, part, len(attempt.prefix.tokens) - cached, peer_fetch_below
        )
        if part is DisaggMode.PREFILL:
            attempt.prefill, flight.decode_replica = leg, ""
            self._placer.undecided[flight.order.model_id] += 1
        else:
            attempt.decode, flight.decode_replica = leg, replica.name

    def withdraw(self, flight: Flight, ended_on: ReplicaEntry | None = None) -> None:
        """Frees whatever the flight holds on replicas."""
        if (attempt := flight.attempt) is None:
            return
        if attempt.decode is None:
            self._placer.undecided[flight.order.model_id] -= 1
        self._end_peer_fetch(attempt)
        for leg in attempt.legs:
            self._drop(attempt, leg, cancel=leg.replica is not ended_on)
        del self.flights[attempt.id]
        flight.attempt = None

    def on_admitted(self, flight: Flight, attempt: Attempt, cached_tokens: int, now: float) -> None:
        self._end_peer_fetch(attempt)
        if attempt.admitted_at is None and not attempt.tokens:
            attempt.admitted_at = now
            self._count_prompt(attempt.legs[0], len(attempt.prefix.tokens) - cached_tokens)
            if flight.cached_tokens is None:  # a later attempt may find what an earlier one computed
                flight.cached_tokens = min(cached_tokens, len(flight.order.prompt))

    def on_early_token(self, flight: Flight, attempt: Attempt, now: float) -> None:
        attempt.tokens += 1
        if attempt.tokens == 1:
            self._count_prompt(attempt.legs[0], 0)
            attempt.handed_over_at = now if attempt.prefill else None
            if flight.first_token_at is None:
                began = now if attempt.admitted_at is None else attempt.admitted_at
                transfer = flight.first_token.transfer
                flight.first_token_at = now
                flight.first_token = TTFTBreakdown(
                    began - flight.opened_at, max(now - began - transfer, 0), transfer
                )
            return
        for leg in attempt.legs:
            self._clear_suspicion(leg)
        flight.losses, flight.isolated, flight.setbacks, flight.failed_source = 0, False, 0, ""

    def relay(
        self, flight: Flight, attempt: Attempt, sender: ReplicaEntry, message: KVTransferMessage, now: float
    ) -> bool:
        """Passes a message to the other end of the attempt's KV transfer. False if no decode replica is left.

        The replica that computes the prompt talks to its prefix peer until it admits the prompt, and to decode after.
        Decode is chosen at the first message for it, so that it reserves no pages for a prompt in a queue.
        """
        if attempt.prefill and sender is attempt.prefill.replica and not attempt.prefix_peer:
            attempt.offered_at = now
            if attempt.decode is None:
                if (chosen := self._placer.place_decode(sender, attempt.prefix)) is None:
                    return False
                self._placer.undecided[flight.order.model_id] -= 1
                attempt.decode = self._submit(flight, attempt, chosen.replica, DisaggMode.DECODE, 0)
        ends = [leg.replica for leg in attempt.legs] + ([attempt.prefix_peer] if attempt.prefix_peer else [])
        if sender in ends:  # a former prefix peer's late message must not pass for prefill's
            self.commands += [(end, message) for end in ends if end is not sender]
        return True

    def on_transferred(self, flight: Flight, attempt: Attempt, event: Transferred, now: float) -> None:
        if attempt.prefill is None or attempt.decode is None:
            return
        flight.decode_replica = attempt.decode.replica.name
        flight.transfer_bytes += event.byte_count
        flight.transfer_seconds += event.seconds
        if not flight.first_token.transfer:
            since = attempt.offered_at if attempt.handed_over_at is None else attempt.handed_over_at
            flight.first_token = flight.first_token._replace(transfer=now - since)
        self._drop(attempt, attempt.prefill)
        attempt.prefill = attempt.handed_over_at = None

    def _submit(
        self,
        flight: Flight,
        attempt: Attempt,
        replica: ReplicaEntry,
        part: DisaggMode,
        uncached: int,
        peer_fetch_below: int = 0,
    ) -> Leg:
        order, sampling = flight.order, flight.order.sampling
        if sampling.prompt_logprobs is not None and (
            part is DisaggMode.DECODE or not flight.awaits_prompt_logprobs
        ):
            sampling = replace(sampling, prompt_logprobs=None)
        if attempt.max_tokens < sampling.max_tokens:
            sampling = replace(sampling, max_tokens=attempt.max_tokens)
        tokens = attempt.prefix.tokens
        request = EngineRequest(
            attempt.id,
            tokens,
            len(order.prompt),
            sampling,
            part,
            order.priority,
            order.cache_salt,
            peer_fetch_below,
        )
        self.commands.append((replica, request))
        suspect = flight.losses > 0 and part is not DisaggMode.DECODE  # by then it is past where it was lost
        leg = Leg(replica, part, uncached, suspect, isolated=suspect and flight.isolated)
        replica.add(1, uncached, leg.suspect)
        replica.isolated += leg.isolated
        return leg

    def _drop(self, attempt: Attempt, leg: Leg, cancel: bool = True) -> None:
        self._clear_suspicion(leg)
        leg.replica.add(-1, -leg.prompt_tokens)
        self.made_room = True
        if cancel and leg.replica.connected:
            self.commands.append((leg.replica, Cancel(attempt.id)))

    def _end_peer_fetch(self, attempt: Attempt) -> None:
        """The prefix peer may go on to decode this same attempt, so its cancel must come first."""
        if attempt.prefix_peer and attempt.prefix_peer.connected:
            self.commands.append((attempt.prefix_peer, Cancel(attempt.id)))
        attempt.prefix_peer = None

    def _clear_suspicion(self, leg: Leg) -> None:
        if leg.suspect:
            leg.replica.add(poison_candidates=-1)
            leg.replica.isolated -= leg.isolated
            leg.suspect, self.made_room = False, True

    @staticmethod
    def _count_prompt(leg: Leg, tokens: int) -> None:
        leg.replica.add(prompt_tokens=tokens - leg.prompt_tokens)
        leg.prompt_tokens = tokens
