"""Runs `EngineCore` on a thread, with a replica's real devices."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from llguidance import LLTokenizer

from crossfeed.core.kv_cache.cpu_offload import Copy
from crossfeed.core.protocol.events import Logprobs, NonFiniteLogits
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.scheduler.sequence import REJECTED, ScheduledBatch, Sequence
from crossfeed.core.scheduler.tiered_scheduler import TieredScheduler
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.proto.handoff_pb2 import Origin
from crossfeed.workers.dp_sync import DPSync
from crossfeed.workers.engine import OutputCallback
from crossfeed.workers.native.engine_core import EngineCore
from crossfeed.workers.native.grammars import Grammars
from crossfeed.workers.native.kv.cpu_offload import HostCopy, HostMemory
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.model_runner import Predictions
from crossfeed.workers.native.runner.sampler import NotFiniteError, Sampled
from crossfeed.workers.native.runner.step import Step
from crossfeed.workers.native.step_broadcast import FollowerChannels
from crossfeed.workers.step_meter import StepMeter
from crossfeed.workers.transfer.guards import GuardRead, GuardTable
from crossfeed.workers.transfer.puller import Puller
from crossfeed.workers.transfer.reads import OnEnd, Read

_READ_BYTES = 128 * 2**20  # of one read on each rank. Each read that ends renews the transfer's timeout


@dataclass(slots=True)
class _LaunchedStep:
    batch: ScheduledBatch
    step: Step
    predictions: Predictions | None
    sampled: Sampled | None = None


@dataclass
class _ReplicaExecutor:
    """The `Executor` and the `KVTransport` of a replica: the driver does its own part, and broadcasts the rest."""

    runner: DriverRunner
    experts: ExpertGroup
    dp_sync: DPSync
    followers: FollowerChannels
    puller: Puller
    host_memory: HostMemory
    grammars: Grammars
    meter: StepMeter
    origin: Origin
    pages_per_read: int

    @property
    def prefill_tokens_per_second(self) -> int:
        return self.meter.prefill_tokens_per_second

    def validate(self, request: EngineRequest) -> None:
        request.check_vocabulary(self.runner.model.vocab_size)
        self.grammars.check(request)

    def compile_grammar(self, sequence: Sequence) -> None:
        self.grammars.prepare(sequence)

    def has_grammar(self, batch: ScheduledBatch) -> bool:
        return self.grammars.constrains(batch)

    def forward(self, batch: ScheduledBatch, steps_in_flight: bool) -> _LaunchedStep | None:
        self.meter.wait_for_peers()
        shape = self.dp_sync.agree(batch.dp_metadata, steps_in_flight)
        self.meter.begin()
        if shape is None:
            return None
        batch.in_graph = shape.bucket is not None
        step = self.runner.describe(batch, shape)
        self.followers.send_step(step)
        return _LaunchedStep(batch, step, self.runner.forward(step))

    def sample(self, launched: _LaunchedStep) -> None:
        if launched.sampled is None:
            batch, predictions, launched.predictions = launched.batch, launched.predictions, None
            with self.meter.sampling:
                launched.sampled = self.runner.sample(
                    batch, launched.step, predictions, self.grammars.masks(batch)
                )

    def wait(self, launched: _LaunchedStep) -> tuple[list[int], dict[int, Logprobs], list[bytes]]:
        self.sample(launched)
        assert launched.sampled is not None
        with self.meter.device_wait:
            return launched.sampled.wait()

    def after_commit(self, launched: _LaunchedStep, token_ids: list[int]) -> None:
        batch, step = launched.batch, launched.step
        if launched.sampled and launched.sampled.drafts:
            self.grammars.note_drafts(batch, launched.sampled.drafts)
        self.meter.record(
            prefill_tokens=batch.tokens - step.decodes,
            decodes=len(batch.decodes),
            context_tokens=sum(decode.position + 1 for decode in batch.decodes),
            prefill_pairs=sum(chunk.length * (chunk.position + chunk.length // 2) for chunk in batch.chunks),
            busiest=self._is_busiest(step),
            drafts=batch.drafts,
            accepted=batch.drafts and batch.drafts - token_ids.count(REJECTED),
        )

    def _is_busiest(self, step: Step) -> bool:
        """Whether the step's time says what this replica's own tokens cost."""
        if (bucket := step.shape.bucket) is None:
            return step.tokens == max(step.shape.num_tokens_across_dp)
        return bucket <= self.runner.limits.max_decode_tokens or 2 * step.tokens > bucket

    def after_step(self) -> None:
        self.experts.after_step()

    def read(self, read: Read) -> None:
        self.followers.pull(read)
        self.puller.pull(read)

    @property
    def guards(self) -> GuardTable:
        return self.puller.guards

    def read_guard(self, read: GuardRead) -> None:
        self.puller.read_guard(read)

    def copy(self, copy: Copy, on_end: OnEnd) -> None:
        host_copy = HostCopy(copy.to_host, copy.pages, copy.rings, on_end)
        self.followers.copy(host_copy)
        self.host_memory.copy(host_copy)


class NativeEngine(EngineCore[_LaunchedStep]):
    """The thread that calls `run` owns the scheduler and the device, and sleeps while the group has no work."""

    def __init__(
        self,
        runner: DriverRunner,
        experts: ExpertGroup,
        dp_sync: DPSync,
        followers: FollowerChannels,
        puller: Puller,
        host_memory: HostMemory,
        *,
        transfer_format: Mapping[str, str],
        transfer_timeout: float,
        tokenizer: LLTokenizer | str,
        overlap: bool,
    ) -> None:
        scheduler = TieredScheduler(runner.limits, runner.pool.pages, host_memory.size)
        self._replica = replica = _ReplicaExecutor(
            runner,
            experts,
            dp_sync,
            followers,
            puller,
            host_memory,
            Grammars(tokenizer, scheduler.enqueue, self._fail, self.defer),
            StepMeter(),
            Origin(
                ranks=[puller.source, *followers.sources], format=transfer_format, guards=puller.guard_source
            ),
            pages_per_read=max(_READ_BYTES // runner.pool.layout.page_bytes, 1),
        )
        super().__init__(
            scheduler, replica, replica, time.monotonic, transfer_timeout=transfer_timeout, overlap=overlap
        )
        self.puller, self.meter = puller, replica.meter
        self.connect = dp_sync.connect
        self._stopping = False
        self._idle: threading.Event | None = None  # that another thread waits for

    def run(self, report: OutputCallback) -> None:
        self.report = report
        self._replica.followers.listen(self.defer)
        try:
            while not self._stopping:
                if not self.step():
                    self._sleep()
        except NotFiniteError as error:
            batch, _ = self._in_flight[0]
            self._scheduler.events += map(NonFiniteLogits, error.request_ids(batch))
            self._flush()
            raise
        finally:
            self._replica.grammars.stop()
        self.puller.reader.stop()
        self._replica.host_memory.stop()

    def stop(self) -> None:
        self._stopping = True
        self.defer(lambda: None)

    def interrupt(self) -> None:
        """Has `run` raise between two steps. Unlike `stop`, it leaves the reader and the host tier running.

        Nothing is reported from now on, since an abort may follow, and leave the steps in flight with wrong logits.
        """

        def raise_interrupted() -> None:
            raise InterruptedError("the controller stopped its engine")

        self.report = lambda outputs: None
        self.defer(raise_interrupted)

    def wait_until_idle(self, seconds: float) -> bool:
        """Returns whether the engine ran the calls made so far, and went to sleep with its group, in time."""
        idle = threading.Event()
        self.defer(partial(setattr, self, "_idle", idle))
        return idle.wait(seconds)

    def wake(self, round_number: int) -> None:
        self.defer(partial(self._replica.dp_sync.call_to, round_number))

    def heartbeat(self) -> Heartbeat:
        load, waiting_tokens = self._reported_load, self._scheduler.waiting_tokens()
        return self.meter.heartbeat()._replace(load=load, waiting_tokens=waiting_tokens)

    def _sleep(self) -> None:
        self.meter.rest()
        if self._idle:
            self._idle.set()
        self._inbox.run_next(self._receiver.deadline())
