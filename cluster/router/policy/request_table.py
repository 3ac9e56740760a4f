"""A router's live requests, the changes of their state, and the commands that these send to replicas."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from crossfeed.cluster.router.policy.replica_registry import ReplicaEntry
from crossfeed.cluster.router.policy.request import Attempt, AttemptStatus, ChildRequest, TTFTBreakdown
from crossfeed.cluster.router.policy.request_queue import RequestQueue
from crossfeed.cluster.router.policy.routing_policy import RoutingDecision
from crossfeed.cluster.router.policy.traffic_counter import TrafficCounter
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.events import FinishReason, KVTransferMessage, TokenOutput, Transferred
from crossfeed.core.protocol.request import Cancel, Command, DisaggMode, EngineRequest
from crossfeed.core.scheduler.fair_queue import TenantAccount


class RequestTable:
    """Ends each request exactly once, and keeps each replica's load equal to the sum of the attempts on it."""

    def __init__(self, first_id: int, now: float) -> None:
        # A request gets a new id whenever an attempt is withdrawn, so that attempt's late events find nothing.
        self._requests: dict[int, ChildRequest] = {}
        self._ids = count(first_id)
        self.get = self._requests.get
        self.queue = RequestQueue()
        self.traffic = TrafficCounter(now)
        self.awaiting_decode: Counter[str] = Counter()  # attempts without a decode replica yet, by model
        # The attempts that do not decode yet, by tenant and priority.
        self._starting: dict[TenantAccount, Counter[int]] = {}
        self._commands: list[tuple[ReplicaEntry, Command]] = []
        self._changed: dict[ChildRequest, None] = {}
        self._freed_room = False

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[ChildRequest]:
        """Iterates over a copy, so requests may end meanwhile."""
        return iter(list(self._requests.values()))

    def send(self, replica: ReplicaEntry, command: Command) -> None:
        self._commands.append((replica, command))

    def take_commands(self) -> list[tuple[ReplicaEntry, Command]]:
        commands, self._commands = self._commands, []
        return commands

    def take_changed(self) -> dict[ChildRequest, None]:
        changed, self._changed = self._changed, {}
        return changed

    def take_freed_room(self) -> bool:
        """Whether a replica's load has fallen since the last call, so that a queued request might start."""
        freed, self._freed_room = self._freed_room, False
        return freed

    def starting_ahead_of(self, request: ChildRequest) -> int:
        """Counts its tenant's attempts that do not decode yet, and that a replica would admit before it."""
        counts = self._starting.get(request.account)
        return sum(n for priority, n in counts.items() if priority >= request.priority) if counts else 0

    # A request's life.

    def add(self, request: ChildRequest) -> None:
        request.id = next(self._ids)
        request.sort_key = (-request.priority, request.id)
        self._requests[request.id] = request
        self.queue.open_account(request)
        self.traffic.on_arrival(request)

    def enqueue(self, request: ChildRequest, now: float) -> None:
        if reason := request.check_stop():
            self.end(request, reason)
        else:
            self.queue.add(request, now)

    def start(self, request: ChildRequest, decision: RoutingDecision) -> None:
        """Begins an attempt. The request must have none."""
        (replica, cached_tokens), mode, peer = decision
        self.queue.remove(request)
        attempt = request.attempt = Attempt(request.id, request.prefix(), request.max_tokens)
        request.num_attempts += 1
        request.prefill_replica = replica.name
        if mode is DisaggMode.PREFILL:
            attempt.prefill, request.decode_replica = replica, ""
            self.awaiting_decode[request.model_id] += 1
        else:
            attempt.decode, request.decode_replica = replica, replica.name
        attempt.prefix_peer, peer_fetch_below = peer or (None, 0)
        attempt.pending_tokens = len(attempt.prefix.tokens) - cached_tokens
        request.account.charge(attempt.pending_tokens)
        self._starting.setdefault(request.account, Counter())[request.priority] += 1
        attempt.poison_candidate, attempt.isolated = request.lost_groups > 0, request.needs_isolation
        replica.add_load(1, attempt.pending_tokens, attempt.poison_candidate, attempt.isolated)
        self._submit(request, attempt, replica, mode, peer_fetch_below)

    def start_decode(self, request: ChildRequest, attempt: Attempt, replica: ReplicaEntry) -> None:
        attempt.decode = replica
        self.awaiting_decode[request.model_id] -= 1
        replica.add_load(1)
        self._submit(request, attempt, replica, DisaggMode.DECODE)

    def withdraw(self, request: ChildRequest, finished_on: ReplicaEntry | None = None) -> None:
        """Ends the request's attempt, if any, and frees what it holds on replicas."""
        if (attempt := request.attempt) is None:
            return
        if attempt.decode is None:
            self.awaiting_decode[request.model_id] -= 1
        if attempt.status < AttemptStatus.DECODING:
            self._end_start(request)
        request.charge_output()
        self._release_peer(attempt)
        self._set_pending_tokens(attempt, 0)
        self._clear_poison_candidate(attempt)
        for replica in attempt.replicas:
            self._release(attempt, replica, cancel=replica is not finished_on)
        del self._requests[request.id]
        request.attempt, request.id = None, next(self._ids)
        self._requests[request.id] = request

    def end(self, request: ChildRequest, outcome: FinishReason | RequestError) -> None:
        """Also ends a request that is refused before it is added."""
        self.withdraw(request)
        self.queue.remove(request)
        if self._requests.pop(request.id, None):
            self.queue.close_account(request)
        request.outcome, request.siblings = outcome, ()  # the siblings were a reference cycle
        self._changed[request] = None
        self.traffic.on_end(request)

    # An attempt's events.

    def on_admitted(self, request: ChildRequest, attempt: Attempt, cached_tokens: int, now: float) -> None:
        self._release_peer(attempt)
        if attempt.status is AttemptStatus.SUBMITTED:
            attempt.status, attempt.admitted_at = AttemptStatus.PREFILLING, now
            self._set_pending_tokens(attempt, len(attempt.prefix.tokens) - cached_tokens)
            if request.cached_tokens is None:
                request.cached_tokens = min(cached_tokens, len(request.prompt))

    def on_token(self, request: ChildRequest, attempt: Attempt, token: TokenOutput, now: float) -> None:
        request.output_ids.append(token.token_id)
        request.last_token_at = now
        if token.logprobs is not None:
            request.logprobs.append(token.logprobs)
        self._changed[request] = None
        if attempt.status is AttemptStatus.DECODING:
            return
        if attempt.status is AttemptStatus.PREFILLED:
            attempt.status = AttemptStatus.DECODING
            self._end_start(request)
            self._clear_poison_candidate(attempt)
            request.retries, request.failed_prefill, request.lost_groups = 0, "", 0
            request.needs_isolation = request.needs_colocation = False
            return
        attempt.status, attempt.handoff_at = AttemptStatus.PREFILLED, now if attempt.prefill else None
        self._set_pending_tokens(attempt, 0)
        if request.first_token_at is None:
            admitted_at = now if attempt.admitted_at is None else attempt.admitted_at
            queue, transfer = admitted_at - request.added_at, request.ttft.transfer
            request.first_token_at = now
            request.ttft = TTFTBreakdown(queue, max(now - admitted_at - transfer, 0), transfer)
            self.traffic.on_first_token(request, now)

    def relay(self, attempt: Attempt, sender: ReplicaEntry, message: KVTransferMessage) -> None:
        """Passes a message to the other end of the attempt's KV transfer.

        The first replica talks to its prefix peer until it admits the prompt, and to decode after that.
        """
        ends = attempt.replicas + ([attempt.prefix_peer] if attempt.prefix_peer else [])
        if sender in ends:  # a former prefix peer's late message must not pass for prefill's
            self._commands += [(end, message) for end in ends if end is not sender]

    def on_transferred(self, request: ChildRequest, attempt: Attempt, event: Transferred, now: float) -> None:
        if attempt.prefill is None or attempt.decode is None:
            return
        request.decode_replica = attempt.decode.name
        request.transfer_bytes += event.byte_count
        request.transfer_seconds += event.seconds
        if not request.ttft.transfer:
            since = attempt.offered_at if attempt.handoff_at is None else attempt.handoff_at
            request.ttft = request.ttft._replace(transfer=now - since)
        self._set_pending_tokens(attempt, 0)
        self._clear_poison_candidate(attempt)  # it is past the prefill on which it was lost
        self._release(attempt, attempt.prefill)
        attempt.prefill = attempt.handoff_at = None

    def _submit(
        self,
        request: ChildRequest,
        attempt: Attempt,
        replica: ReplicaEntry,
        mode: DisaggMode,
        peer_fetch_below: int = 0,
    ) -> None:
        sampling = request.sampling
        if sampling.prompt_logprobs is not None and (mode is DisaggMode.DECODE or request.has_token):
            sampling = replace(sampling, prompt_logprobs=None)
        if attempt.max_tokens < sampling.max_tokens:
            sampling = replace(sampling, max_tokens=attempt.max_tokens)
        engine_request = EngineRequest(
            attempt.id,
            attempt.prefix.tokens,
            len(request.prompt),
            sampling,
            mode,
            request.priority,
            request.cache_salt,
            peer_fetch_below,
            request.tenant,
        )
        self.send(replica, engine_request)

    def _end_start(self, request: ChildRequest) -> None:
        counts = self._starting[request.account]
        counts[request.priority] -= 1
        if not counts[request.priority]:
            del counts[request.priority]
        if not counts:
            del self._starting[request.account]
        self._freed_room |= bool(request.account.waiting)  # its tenant's next request may overfill

    def _release(self, attempt: Attempt, replica: ReplicaEntry, cancel: bool = True) -> None:
        replica.add_load(-1)
        self._freed_room = True
        if cancel and replica.connected:
            self.send(replica, Cancel(attempt.id))

    def _release_peer(self, attempt: Attempt) -> None:
        """Cancels the prefix fetch. The peer may go on to decode this same attempt, so this must come first."""
        if attempt.prefix_peer and attempt.prefix_peer.connected:
            self.send(attempt.prefix_peer, Cancel(attempt.id))
        attempt.prefix_peer = None

    def _clear_poison_candidate(self, attempt: Attempt) -> None:
        if attempt.poison_candidate:
            attempt.first_replica.add_load(poison_candidates=-1, isolated=-attempt.isolated)
            attempt.poison_candidate, self._freed_room = False, True

    @staticmethod
    def _set_pending_tokens(attempt: Attempt, tokens: int) -> None:
        attempt.first_replica.add_load(prompt_tokens=tokens - attempt.pending_tokens)
        attempt.pending_tokens = tokens
