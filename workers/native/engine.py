"""The step loop."""

import queue
from collections.abc import Callable
from functools import partial

from crossfeed.core.errors import RequestError
from crossfeed.core.pulse import Pulse
from crossfeed.core.request import Failed, Load, News, Part, Request
from crossfeed.core.scheduler import Scheduler
from crossfeed.core.sequence import Plan
from crossfeed.core.step_shape import Vote
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.engine import Report
from crossfeed.workers.native.handoff import Exports, Imports
from crossfeed.workers.native.lockstep import Lockstep
from crossfeed.workers.native.meter import StepMeter
from crossfeed.workers.native.runner import Runner
from crossfeed.workers.native.sampler import Sampled
from crossfeed.workers.transfer.reader import Reader


class NativeEngine:
    """One thread owns the scheduler and the device. Other threads leave it functions to run between steps."""

    def __init__(self, runner: Runner, lockstep: Lockstep, reader: Reader, overlap: bool) -> None:
        """With `overlap`, a step is launched before the one ahead of it has ended."""
        self._runner = runner
        self._lockstep = lockstep
        self.reader = reader
        self._overlap = overlap
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._scheduler = Scheduler(runner.limits, runner.pool.pages)
        self._exports = Exports(self._scheduler, reader.own_source)
        self._imports = Imports(
            self._scheduler, reader.own_source, runner.pool.layout, reader.submit, self._inbox.put
        )
        self._report: Report = lambda news: None
        self._reported_load = Load()
        self._meter = StepMeter()
        self._stopping = False

    def run(self, report: Report) -> None:
        self._report = report
        in_flight: tuple[Plan, float, Sampled] | None = None
        while not self._stopping:
            self._empty_inbox()
            plan = self._scheduler.plan()
            self._imports.advance()
            self._flush()
            self._meter.wait_for_peers()
            shape = self._lockstep.agree(Vote(plan.tokens, len(plan.chunks)))
            if shape is None and in_flight is None:
                self._meter.rest()
                self._inbox.get()()
                continue
            began = self._meter.begin()
            launched = (plan, began, self._runner.launch(plan, shape)) if shape else None
            ending, in_flight = (in_flight, launched) if self._overlap else (launched, None)
            if ending:
                self._commit(*ending)
        self.reader.stop()

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(lambda: None)

    def submit(self, request: Request) -> None:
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
                self._report(News([self._exports.confirm_release(request_id)]))
                self.cancel(request_id)
            case "held":
                self._inbox.put(partial(self._imports.on_confirmation, request_id, handoff.held))

    def pulse(self) -> Pulse:
        load, waiting_tokens = self._reported_load, self._scheduler.waiting_tokens()
        return self._meter.pulse()._replace(load=load, waiting_tokens=waiting_tokens)

    def _empty_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _add(self, request: Request) -> None:
        try:
            request.check_vocabulary(self._runner.model.vocab_size)
            sequence = self._scheduler.add(request)
        except RequestError as error:
            self._scheduler.events.append(Failed(request.id, error.code, str(error)))
            return
        if request.part is Part.PREFILL:
            self._exports.add(sequence)
        elif request.part is Part.DECODE:
            self._imports.add(sequence)

    def _close(self, request_id: int) -> None:
        self._exports.forget(request_id)
        self._imports.forget(request_id)
        self._scheduler.close(request_id)

    def _commit(self, plan: Plan, began: float, sampled: Sampled) -> None:
        self._scheduler.commit(plan, *sampled.wait())
        self._meter.record(plan, began)
        for work in plan.work:
            if work.sequence.request.part is Part.PREFILL:
                self._exports.offer_computed_pages(work.sequence)

    def _flush(self) -> None:
        events, load, cache_changes = self._scheduler.take_news()
        assert load is not None
        load = load._replace(kv_transfer_bytes=self._imports.total_bytes)
        if events or cache_changes or load != self._reported_load:
            self._reported_load = load
            self._report(News(events, load, cache_changes))
