"""Drives vLLM's engine core, one step at a time."""

import json
import queue
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCore

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.events import (
    Admitted,
    EngineOutputs,
    Event,
    Failed,
    KVTransferMessage,
    ReplicaLoad,
    TokenOutput,
)
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.request import DisaggMode, EngineRequest
from crossfeed.core.scheduler.step_shape import DPMetadata
from crossfeed.workers.engine import OutputCallback
from crossfeed.workers.native.dp_sync import DPSync
from crossfeed.workers.native.step_meter import StepMeter
from crossfeed.workers.vllm.attempt import VllmRequest
from crossfeed.workers.vllm.cache import CacheMirror
from crossfeed.workers.vllm.guide import Guides
from crossfeed.workers.vllm.handoff import EXPORT, VllmKVReceiver, VllmKVSender
from crossfeed.workers.vllm.tally import StepCounter

_POLL_SECONDS = 0.001  # vLLM notices the end of a transfer only in a step


class VllmEngine:
    """One thread owns vLLM. Other threads leave it functions to run between steps."""

    def __init__(
        self,
        core: EngineCore,
        lockstep: DPSync,
        guides: Guides,
        transfer_format: Mapping[str, str],
        transfer_timeout: float,
    ) -> None:
        self._core, self._scheduler, self._config = core, core.scheduler, core.vllm_config
        self._lockstep, self._guides = lockstep, guides
        self._meter = StepMeter()
        self._tally = StepCounter(core.scheduler, self._meter)
        self._cache = CacheMirror(core)
        self._exports = VllmKVSender(core.scheduler, transfer_format)
        self._imports = VllmKVReceiver(core.scheduler, transfer_format, transfer_timeout)
        self._inbox: queue.Queue[Callable[[], None]] = queue.Queue()
        # vLLM keeps a cancelled request until its transfer ends, so a name is never used twice.
        self._fresh_names = map(str, count())
        self._names: dict[int, str] = {}
        self._attempts: dict[str, VllmRequest] = {}
        self._unoffered: set[int] = set()  # decode parts, which vLLM does not have yet
        self._closed: list[str] = []
        self._events: list[Event] = []
        self._report: OutputCallback = lambda news: None
        self._load, self._waiting_tokens = ReplicaLoad(), 0
        self._stopping = False
        core.model_executor.on_launch = self._on_launch

    def run(self, report: OutputCallback) -> None:
        self._report = report
        while not self._stopping:
            self._meter.begin()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            for failure in self._imports.overdue():
                self._fail(failure)
            self._flush()
            agreed = self._agree()
            computed = self._has_work() and self._step()
            if agreed and not computed and self._config.parallel_config.data_parallel_size > 1:
                self._core.execute_dummy_batch()  # the others need this replica's experts
            elif not computed:
                self._meter.rest()
                with suppress(queue.Empty):
                    self._inbox.get(timeout=_POLL_SECONDS if self._has_work() else None)()

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(lambda: None)

    def submit(self, request: EngineRequest) -> None:
        self._defer(request.id, self._add, request)

    def cancel(self, request_id: int) -> None:
        self._inbox.put(partial(self._close, request_id))

    def wake(self, round_number: int) -> None:
        self._inbox.put(partial(self._lockstep.call_to, round_number))

    def deliver(self, message: KVTransferMessage) -> None:
        request_id = message.request_id
        match fields := json.loads(message.payload):
            case {"offer": _}:
                self._defer(request_id, self._on_offer, request_id, fields)
            case {"release": _}:
                self._report(EngineOutputs([self._exports.confirm_release(request_id)]))
                self.cancel(request_id)
            case {"held": held}:
                self._defer(request_id, self._on_confirmation, request_id, held)

    def pulse(self) -> Heartbeat:
        return self._meter.pulse()._replace(load=self._load, waiting_tokens=self._waiting_tokens)

    def _defer(self, request_id: int, action: Callable[..., None], *arguments: object) -> None:
        def attempt() -> None:
            try:
                action(*arguments)
            except RequestError as error:
                self._fail(Failed(request_id, error.code, str(error)))

        self._inbox.put(attempt)

    def _fail(self, failure: Failed) -> None:
        self._close(failure.request_id)
        self._events.append(failure)

    def _add(self, request: EngineRequest) -> None:
        attempt, model = VllmRequest(request), self._config.model_config
        request.check_vocabulary(model.get_vocab_size())
        if request.id in self._names:
            raise RequestError(f"request {request.id} was already submitted")
        if not 0 < len(request.tokens) < attempt.final_length <= model.max_model_len:
            raise RequestError(
                f"{len(request.tokens)} tokens, growing to {attempt.final_length}, "
                f"do not fit this replica's context of {model.max_model_len}"
            )
        if request.disagg_mode is not DisaggMode.WHOLE and self._scheduler.connector is None:
            raise RequestError("this group was started without vLLM's connector", ErrorCode.UNAVAILABLE)
        self._names[request.id] = name = next(self._fresh_names)
        self._attempts[name] = attempt
        if request.disagg_mode is DisaggMode.DECODE:
            self._unoffered.add(request.id)
        else:
            self._tally.prompts[name] = len(attempt.prompt)
            self._give_to_vllm(name, dict(EXPORT) if attempt.exports else None)

    def _give_to_vllm(self, name: str, transfer: dict[str, Any] | None) -> None:
        attempt, config = self._attempts[name], self._config
        try:
            theirs = attempt.for_vllm(name, transfer)
            theirs.sampling_params.verify(config.model_config, config.speculative_config, None, None)
            request, _ = self._core.preprocess_add_request(theirs)
        except (ValueError, VLLMValidationError) as error:
            raise RequestError(f"vLLM refuses the request: {error}") from None
        if attempt.guided:
            grammar = attempt.request.sampling.grammar
            attempt.guide = self._guides.start(grammar, attempt.answer, attempt.replays)
            request.structured_output_request.grammar = attempt.guide
        self._core.add_request(request)

    def _on_offer(self, request_id: int, message: dict[str, Any]) -> None:
        if request_id in self._unoffered:
            self._unoffered.remove(request_id)
            name = self._names[request_id]
            self._give_to_vllm(name, self._imports.accept(self._attempts[name].request, name, message))

    def _on_confirmation(self, request_id: int, held: bool) -> None:
        if self._imports.awaits_confirmation(request_id):
            if not held:
                raise RequestError("prefill freed the pages before they were read", ErrorCode.UNAVAILABLE)
            self._end_import(request_id)

    def _end_import(self, request_id: int) -> None:
        if transferred := self._imports.end(request_id):
            self._events.append(transferred)

    def _close(self, request_id: int) -> None:
        if (name := self._names.pop(request_id, None)) is None:
            return
        del self._attempts[name]
        self._unoffered.discard(request_id)
        self._tally.prompts.pop(name, None)
        self._exports.forget(request_id)
        self._imports.end(request_id)
        self._core.abort_requests([name])
        self._closed.append(name)

    def _agree(self) -> bool:
        """Whether the group steps. vLLM has not planned the step yet, so the votes are the last one's tokens."""
        self._meter.wait_for_peers()
        tokens = max(self._tally.last_step_tokens, 1) if self._scheduler.has_unfinished_requests() else 0
        shape = self._lockstep.agree(DPMetadata(tokens, 0))
        self._meter.begin()
        self._tally.land(len(self._core.batch_queue or ()), max(shape.num_tokens_across_dp) if shape else 0)
        return shape is not None

    def _has_work(self) -> bool:
        return bool(self._scheduler.has_requests() or self._core.batch_queue)

    def _step(self) -> bool:
        """False if vLLM had nothing to compute, and only looked after its transfers."""
        self._exports.end_leases()
        by_client, computed = self._core.step_fn()
        self._core.post_step(computed)
        for outputs in (by_client or {}).values():
            stats = outputs.scheduler_stats
            self._tally.count_drafts(stats)
            self._events += self._imports.hold_ended_reads(stats and stats.kv_connector_stats)
            for output in outputs.outputs:
                self._on_output(output)
            while self._closed:
                self._cache.forget(self._closed.pop())
        self._flush()
        return bool(computed)

    def _on_launch(self, batch: SchedulerOutput) -> None:
        for new in batch.scheduled_new_reqs:
            attempt = self._attempts[new.req_id]
            if not self._scheduler.requests[new.req_id].num_preemptions and new.req_id in self._tally.prompts:
                self._events.append(Admitted(attempt.request.id, new.num_computed_tokens))
        self._tally.launch(batch)

    def _on_output(self, output: EngineCoreOutput) -> None:
        if (attempt := self._attempts.get(output.request_id)) is None:
            return
        request = attempt.request
        if output.new_token_ids:
            self._end_import(request.id)
        events = list(attempt.events(output))
        self._events += events
        self._tally.generated_tokens += sum(isinstance(event, TokenOutput) for event in events)
        if attempt.exports and output.kv_transfer_params:
            self._events.append(self._exports.offer(request, output.request_id, output.kv_transfer_params))
        elif output.finished:
            self._close(request.id)

    def _flush(self) -> None:
        running, waiting = self._scheduler.get_request_counts()
        tally = self._tally
        load = ReplicaLoad(
            running + len(self._exports),
            waiting + len(self._unoffered),
            *self._cache.pages(),
            prefill_tokens=tally.prefill_tokens,
            generated_tokens=tally.generated_tokens,
            preemptions=tally.preemptions,
            kv_transfer_bytes=self._imports.total_bytes,
            draft_tokens=tally.draft_tokens,
            accepted_draft_tokens=tally.accepted_draft_tokens,
        )
        self._waiting_tokens = sum(tally.prompts.values())
        if self._events or self._cache.changes or load != self._load:
            self._report(EngineOutputs(self._events, load, self._cache.changes))
            self._events, self._load, self._cache.changes = [], load, []
