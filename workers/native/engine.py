"""The step loop."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from llguidance import LLTokenizer

from crossfeed.core.errors import RequestError
from crossfeed.core.kv_cache.cpu_offload import Copy
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.request import (
    DisaggMode,
    EngineOutputs,
    EngineRequest,
    Failed,
    NonFiniteLogits,
    ReplicaLoad,
)
from crossfeed.core.scheduler.sequence import REJECTED, ScheduledBatch
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.core.scheduler.tiered_scheduler import TieredScheduler
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.engine import OutputCallback
from crossfeed.workers.native.dp_sync import DPSync
from crossfeed.workers.native.grammars import Grammars
from crossfeed.workers.native.inbox import Inbox
from crossfeed.workers.native.kv.cpu_offload import HostCopy, HostMemory
from crossfeed.workers.native.kv.handoff import KVReceiver, KVSender
from crossfeed.workers.native.kv.peer_prefix import Loans
from crossfeed.workers.native.kv.pulls import Pulls
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.model_runner import Predictions
from crossfeed.workers.native.runner.sampler import NotFiniteError, Sampled
from crossfeed.workers.native.runner.step import Step
from crossfeed.workers.native.step_broadcast import FollowerChannels
from crossfeed.workers.native.step_meter import StepMeter
from crossfeed.workers.transfer.puller import Puller
from crossfeed.workers.transfer.reads import OnEnd, Read, ReadResult, after_all

_READ_BYTES = 128 * 2**20  # on each rank


@dataclass(slots=True)
class _Launched:
    plan: ScheduledBatch
    step: Step
    predictions: Predictions | None
    sampled: Sampled | None = None


class NativeEngine:
    """One thread owns the scheduler and the device. Other threads leave it functions to run between steps."""

    def __init__(
        self,
        runner: DriverRunner,
        experts: ExpertGroup,
        lockstep: DPSync,
        followers: FollowerChannels,
        puller: Puller,
        host_memory: HostMemory,
        *,
        transfer_format: Mapping[str, str],
        transfer_timeout: float,
        tokenizer: LLTokenizer | str,
        overlap: bool,
    ) -> None:
        """With `overlap`, a step is launched before the one ahead of it has ended. A pipeline always does that."""
        self._runner = runner
        self._experts = experts
        self._lockstep = lockstep
        self._followers = followers
        self.puller = puller
        self._host_memory = host_memory
        self._overlap = overlap and runner.limits.pp_size == 1
        self._inbox = Inbox()
        self._scheduler = TieredScheduler(runner.limits, runner.pool.pages, host_memory.size)
        self._grammars = Grammars(
            tokenizer,
            self._scheduler.enqueue,
            self._fail,
            self._inbox.put,
            runner.limits.speculation.tokens > 0,
        )
        origin = pb.Origin(ranks=[puller.source, *followers.sources], format=transfer_format)
        self._exports = KVSender(self._scheduler, origin)
        pages_per_read = max(_READ_BYTES // runner.pool.layout.page_bytes, 1)
        self._pulls = Pulls(self._scheduler, self._read, transfer_timeout, pages_per_read)
        self._imports = KVReceiver(self._scheduler, transfer_format, self._pulls)
        self._loans = Loans(self._scheduler, origin, self._pulls)
        self._in_flight: deque[_Launched] = deque()
        self._meter = StepMeter()
        self._report: OutputCallback = lambda news: None
        self._reported_load = ReplicaLoad()
        self._stopping = False

    def run(self, report: OutputCallback) -> None:
        self._report = report
        self._followers.listen(self._inbox.put)
        while not self._stopping:
            self._inbox.run_waiting()
            self._pulls.expire(now := time.monotonic())
            self._loans.before_plan()
            plan = self._scheduler.plan()
            self._imports.advance(now)
            self._loans.after_plan(now)
            for copy in self._scheduler.take_copies():
                self._copy(copy)
            self._flush()
            self._meter.wait_for_peers()
            shape = self._lockstep.agree(plan.dp_metadata, bool(self._in_flight))
            self._meter.begin()
            if shape:
                self._step(plan, shape)
            elif self._in_flight:
                self._commit_oldest()
            else:
                self._sleep()
        self._grammars.stop()
        self.puller.reader.stop()
        self._host_memory.stop()

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(lambda: None)

    def submit(self, request: EngineRequest) -> None:
        self._inbox.put(partial(self._add, request))

    def cancel(self, request_id: int) -> None:
        self._inbox.put(partial(self._close, request_id))

    def wake(self, round_number: int) -> None:
        self._inbox.put(partial(self._lockstep.call_to, round_number))

    def deliver(self, request_id: int, message: bytes) -> None:
        handoff = pb.Handoff.FromString(message)
        match handoff.WhichOneof("kind"):
            case "offer":
                self._inbox.put(partial(self._imports.on_offer, request_id, handoff.offer))
            case "release":
                self._report(EngineOutputs([self._exports.confirm_release(request_id)]))
                self.cancel(request_id)
            case "held":
                self._inbox.put(partial(self._imports.on_confirmation, request_id, handoff.held))
            case _:
                if reply := self._loans.hear(request_id, handoff, self._inbox.put):
                    self._report(EngineOutputs([reply]))

    def connect(self, peer_addresses: Sequence[str]) -> None:
        self._lockstep.connect(peer_addresses)

    def pulse(self) -> Heartbeat:
        load, waiting_tokens = self._reported_load, self._scheduler.waiting_tokens()
        return self._meter.pulse()._replace(load=load, waiting_tokens=waiting_tokens)

    def _step(self, plan: ScheduledBatch, shape: StepShape) -> None:
        step = self._runner.describe(plan, shape)
        self._followers.send_step(step)
        self._in_flight.append(launched := _Launched(plan, step, self._runner.forward(step)))
        # A grammar's mask needs the token of the step before, which ends while this one's forward pass runs.
        if self._overlap and not self._grammars.constrains(plan):
            self._sample(launched)
        if len(self._in_flight) >= self._runner.limits.pp_size + self._overlap:
            self._commit_oldest()
        if self._overlap:
            self._sample(launched)
        self._experts.after_step()

    def _sample(self, launched: _Launched) -> Sampled:
        if launched.sampled is None:
            plan, predictions, launched.predictions = launched.plan, launched.predictions, None
            launched.sampled = self._runner.sample(
                plan, launched.step, predictions, self._grammars.masks(plan)
            )
        return launched.sampled

    def _commit_oldest(self) -> None:
        launched = self._in_flight.popleft()
        plan, decodes = launched.plan, launched.step.decodes
        sampled = self._sample(launched)
        try:
            token_ids, logprobs, prompt_logprobs = sampled.wait()
        except NotFiniteError as error:
            self._scheduler.events += map(NonFiniteLogits, error.request_ids(plan))
            self._flush()
            raise
        self._scheduler.commit(plan, token_ids, logprobs, prompt_logprobs)
        if sampled.drafts:
            self._grammars.note_drafts(plan, sampled.drafts)
        for work in plan.work:
            if work.sequence.request.disagg_mode is DisaggMode.PREFILL:
                self._exports.offer_computed_pages(work.sequence)
        self._meter.record(
            prefill_tokens=plan.tokens - decodes,
            decodes=len(plan.decodes),
            context_tokens=sum(work.position + 1 for work in plan.decodes),
            prefill_pairs=sum(work.length * (work.position + work.length // 2) for work in plan.chunks),
            busiest=launched.step.packed.shape[1] == max(launched.step.shape.num_tokens_across_dp),
            drafts=plan.drafts,
            accepted=plan.drafts and plan.drafts - token_ids.count(REJECTED),
        )

    def _sleep(self) -> None:
        self._meter.rest()
        waiting_tokens, limits = self._scheduler.waiting_tokens, self._runner.limits
        before = waiting_tokens()
        self._inbox.run_next(self._pulls.deadline())
        # Launching a step with a prompt takes as long for one as for many, so a burst's first waits for the rest.
        self._inbox.run_burst(lambda: 0 < waiting_tokens() - before < limits.max_step_tokens)

    def _add(self, request: EngineRequest) -> None:
        try:
            request.check_vocabulary(self._runner.model.vocab_size)
            self._grammars.check(request)
            sequence = self._scheduler.add(request, prepared=not request.sampling.grammar)
        except RequestError as error:
            self._scheduler.events.append(Failed(request.id, error.code, str(error)))
            return
        if request.sampling.grammar:
            self._grammars.prepare(sequence)
        if request.disagg_mode is DisaggMode.PREFILL:
            self._exports.add(sequence)
        elif request.disagg_mode is DisaggMode.DECODE:
            self._imports.add(sequence)

    def _close(self, request_id: int) -> None:
        self._exports.forget(request_id)
        self._imports.forget(request_id)
        self._loans.forget(request_id)
        self._scheduler.close(request_id)

    def _fail(self, request_id: int, error: RequestError) -> None:
        self._close(request_id)
        self._scheduler.fail(request_id, error)

    def _read(self, read: Read) -> None:
        """Every rank of the replica pulls its own share."""
        read = read._replace(on_end=self._after_every_rank(read.on_end))
        self._followers.pull(read)
        self.puller.pull(read)

    def _copy(self, copy: Copy) -> None:
        def end(result: ReadResult) -> None:
            if result.error:
                raise RuntimeError(f"a copy between the device and host memory failed: {result.error}")
            copy.on_end()

        order = HostCopy(copy.to_host, copy.pages, copy.rings, self._after_every_rank(end))
        self._followers.copy(order)
        self._host_memory.copy(order)

    def _after_every_rank(self, on_end: OnEnd) -> OnEnd:
        """What each rank calls, on any thread."""
        on_rank_end = after_all(1 + len(self._followers.sources), on_end)
        return lambda result: self._inbox.put(partial(on_rank_end, result))

    def _flush(self) -> None:
        events, load, cache_changes = self._scheduler.take_outputs()
        assert load is not None
        load = load._replace(
            kv_transfer_bytes=self._pulls.total_bytes,
            tokens_from_peers=self._loans.total_tokens,
            prefill_tokens_per_second=self._meter.prefill_tokens_per_second,
        )
        if events or cache_changes or load != self._reported_load:
            self._reported_load = load
            self._report(EngineOutputs(events, load, cache_changes))
