"""The native engine's step loop: commands, scheduling, KV transfers and the steps in flight.

It has no thread and no tensor of its own. `engine.py` runs it on a replica's devices, and the chaos tests on fakes.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Generic, Protocol, TypeVar

from crossfeed.core.errors import RequestError
from crossfeed.core.kv_cache.cpu_offload import Copy
from crossfeed.core.protocol.events import (
    EngineOutputs,
    Failed,
    Finished,
    KVTransferMessage,
    Logprobs,
    ReplicaLoad,
    TokenOutput,
)
from crossfeed.core.protocol.request import DisaggMode, EngineRequest
from crossfeed.core.scheduler.sequence import ScheduledBatch, Sequence
from crossfeed.core.scheduler.tiered_scheduler import TieredScheduler
from crossfeed.proto.handoff_pb2 import Origin
from crossfeed.workers.engine import OutputCallback
from crossfeed.workers.inbox import Inbox
from crossfeed.workers.native.kv.transfer_protocol import KVReceiver, KVSender, dispatch_message
from crossfeed.workers.transfer.guards import GuardRead, GuardTable
from crossfeed.workers.transfer.reads import OnEnd, Read, ReadResult, after_all

S = TypeVar("S")  # an executor's handle for a step in flight

_FOR_CLIENTS = (TokenOutput, Finished, Failed)


class Executor(Protocol[S]):
    """Runs the model on every rank of a replica. Only `wait` waits for the device."""

    @property
    def prefill_tokens_per_second(self) -> int: ...

    def validate(self, request: EngineRequest) -> None:
        """Raises RequestError if the model cannot serve the request."""

    def compile_grammar(self, sequence: Sequence) -> None:
        """Compiles in the background, and then enqueues the sequence or fails it."""

    def has_grammar(self, batch: ScheduledBatch) -> bool: ...

    def forward(self, batch: ScheduledBatch, steps_in_flight: bool) -> S | None:
        """Syncs with the DP peers, and launches the forward pass. None if no replica of the group has work."""

    def sample(self, step: S) -> None:
        """Launches the step's sampling, unless that was done already."""

    def wait(self, step: S) -> tuple[list[int], dict[int, Logprobs], list[bytes]]:
        """Samples if need be, and returns what `Scheduler.commit` takes."""

    def after_commit(self, step: S, token_ids: list[int]) -> None: ...

    def after_step(self) -> None:
        """Called once for each step launched, when its collectives have all been queued."""


class KVTransport(Protocol):
    """Moves KV on every rank of a replica. Each rank calls `on_end` once, on any thread."""

    origin: Origin
    pages_per_read: int

    @property
    def guards(self) -> GuardTable: ...

    def read(self, read: Read) -> None: ...

    def read_guard(self, read: GuardRead) -> None:
        """Runs on the driver alone. Safe on any thread."""

    def copy(self, copy: Copy, on_end: OnEnd) -> None: ...


class EngineCore(Generic[S]):
    """One thread calls `step`. Any thread may call `submit`, `cancel`, `deliver` and `defer`."""

    def __init__(
        self,
        scheduler: TieredScheduler,
        executor: Executor[S],
        transport: KVTransport,
        clock: Callable[[], float],
        *,
        transfer_timeout: float,
        overlap: bool,
    ) -> None:
        """With `overlap`, a step is launched before the one ahead of it has ended. PP always does that."""
        self.report: OutputCallback = lambda outputs: None
        self._scheduler = scheduler
        self._executor = executor
        self._transport = transport
        self._clock = clock
        self._overlap = overlap and scheduler.limits.pp_size == 1
        self._inbox = Inbox()
        self._sender = KVSender(scheduler, transport.origin, transport.guards)
        self._receiver = KVReceiver(
            scheduler, transport.origin.format, self._read, transfer_timeout, transport.pages_per_read
        )
        self._in_flight: deque[tuple[ScheduledBatch, S]] = deque()
        self._reported_load = ReplicaLoad()

    def submit(self, request: EngineRequest) -> None:
        self.defer(partial(self._add, request))

    def cancel(self, request_id: int) -> None:
        self.defer(partial(self._close, request_id))

    def deliver(self, message: KVTransferMessage) -> None:
        self.defer(partial(dispatch_message, message, self._sender, self._receiver))

    def defer(self, call: Callable[[], None]) -> None:
        self._inbox.put(call)

    def step(self) -> bool:
        """Runs one iteration. False if there is nothing to do until a deferred call or a transfer's deadline."""
        self._inbox.run_waiting()
        self._receiver.expire(now := self._clock())
        self._sender.offer_cached_prefixes()
        batch = self._scheduler.plan()
        self._receiver.advance(now)
        for copy in self._scheduler.take_copies():
            self._copy(copy)
        has_work = batch.tokens > 0 or self._receiver.is_reading
        self._flush(starts_device=self._overlap and has_work and not self._in_flight)
        if (step := self._executor.forward(batch, bool(self._in_flight))) is not None:
            self._track(batch, step)
        elif self._in_flight:
            self._commit_oldest()
        else:
            return False
        return True

    def _track(self, batch: ScheduledBatch, step: S) -> None:
        """Adds a launched step to those in flight, and commits the oldest if that makes too many."""
        self._in_flight.append((batch, step))
        # A grammar's mask needs the token of the step before, which ends while this one's forward pass runs.
        if self._overlap and not self._executor.has_grammar(batch):
            self._executor.sample(step)
        if len(self._in_flight) >= self._scheduler.limits.pp_size + self._overlap:
            self._commit_oldest()
        if self._overlap:
            self._executor.sample(step)
        self._executor.after_step()

    def _commit_oldest(self) -> None:
        batch, step = self._in_flight[0]
        token_ids, logprobs, prompt_logprobs = self._executor.wait(step)
        self._in_flight.popleft()
        self._scheduler.commit(batch, token_ids, logprobs, prompt_logprobs)
        for scheduled in batch.work:
            if scheduled.sequence.request.disagg_mode is DisaggMode.PREFILL:
                self._sender.offer_computed_pages(scheduled.sequence)
        self._executor.after_commit(step, token_ids)

    def _add(self, request: EngineRequest) -> None:
        try:
            self._executor.validate(request)
            sequence = self._scheduler.add(request, prepared=not request.sampling.needs_bitmask)
        except RequestError as error:
            self._scheduler.events.append(Failed(request.id, error.code, str(error)))
            return
        if request.sampling.needs_bitmask:
            self._executor.compile_grammar(sequence)
        if request.disagg_mode is DisaggMode.PREFILL:
            self._sender.add_handoff(sequence)
        elif request.disagg_mode is DisaggMode.DECODE:
            self._receiver.add_handoff(sequence)

    def _close(self, request_id: int) -> None:
        self._receiver.free(request_id)
        self._sender.free(request_id)
        self._scheduler.close(request_id)

    def _fail(self, request_id: int, error: RequestError) -> None:
        self._close(request_id)
        self._scheduler.fail(request_id, error)

    def _read(self, read: Read) -> None:
        """Reads the pages on every rank, and then their guard word, without waiting for a step in between."""
        on_end = self._between_steps(read.on_end)

        def check_guard(result: ReadResult) -> None:
            if result.error:
                return on_end(result)
            self._transport.read_guard(GuardRead(read.origin.guards, read.guard, result, on_end))

        self._transport.read(read._replace(on_end=self._after_every_rank(check_guard)))

    def _copy(self, copy: Copy) -> None:
        def on_end(result: ReadResult) -> None:
            if result.error:
                raise RuntimeError(f"a copy between the device and host memory failed: {result.error}")
            copy.on_end()

        self._transport.copy(copy, self._after_every_rank(self._between_steps(on_end)))

    def _after_every_rank(self, on_end: OnEnd) -> OnEnd:
        return after_all(len(self._transport.origin.ranks), on_end)

    def _between_steps(self, on_end: OnEnd) -> OnEnd:
        return lambda result: self.defer(partial(on_end, result))

    def _flush(self, starts_device: bool = False) -> None:
        events, load, kv_events, _ = self._scheduler.take_outputs()
        assert load is not None
        load = load._replace(
            kv_transfer_bytes=self._receiver.total_bytes,
            tokens_from_peers=self._receiver.tokens_from_peers,
            prefill_tokens_per_second=self._executor.prefill_tokens_per_second,
        )
        if events or kv_events or load != self._reported_load:
            self._reported_load = load
            can_wait = starts_device and not any(isinstance(event, _FOR_CLIENTS) for event in events)
            self.report(EngineOutputs(events, load, kv_events, can_wait))
