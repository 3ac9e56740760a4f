"""Drives vLLM's engine core, one step at a time."""

import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import LogprobsLists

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
from crossfeed.workers.dp_sync import DPSync
from crossfeed.workers.engine import OutputCallback
from crossfeed.workers.inbox import Inbox
from crossfeed.workers.step_meter import StepMeter
from crossfeed.workers.vllm.handoff import REMOTE_DECODE, VllmKVReceiver, VllmKVSender
from crossfeed.workers.vllm.kv_events import KVEventTranslator
from crossfeed.workers.vllm.request import VllmRequest, sample_logprobs
from crossfeed.workers.vllm.step_stats import StepStats
from crossfeed.workers.vllm.structured_output import ConstraintBackend

_POLL_SECONDS = 0.001  # vLLM notices the end of a transfer only in a step


class VllmEngine:
    """The thread that calls `run` owns vLLM. Other threads reach it through the inbox, between steps."""

    def __init__(
        self,
        core: EngineCore,
        dp_sync: DPSync,
        constraints: ConstraintBackend,
        transfer_format: Mapping[str, str],
        transfer_timeout: float,
    ) -> None:
        self._core, self._scheduler, self._config = core, core.scheduler, core.vllm_config
        self._dp_sync, self._constraints = dp_sync, constraints
        self.meter = StepMeter()
        self._stats = StepStats(core.scheduler, self.meter)
        self._kv_events = KVEventTranslator(core)
        self._sender = VllmKVSender(core.scheduler, transfer_format)
        self._receiver = VllmKVReceiver(core.scheduler, transfer_format, transfer_timeout)
        self._inbox = Inbox()
        # vLLM keeps a cancelled request until its transfer ends, so an id is never used twice.
        self._fresh_ids = map(str, count())
        self._vllm_ids: dict[int, str] = {}
        self._requests: dict[str, VllmRequest] = {}
        self._awaiting_offer: set[int] = set()  # decode requests, which vLLM gets only with prefill's offer
        self._closed: list[str] = []
        self._events: list[Event] = []
        self._report: OutputCallback = lambda outputs: None
        self._load, self._waiting_tokens = ReplicaLoad(), 0
        self._stopping = False
        core.model_executor.on_launch = self._on_launch

    def run(self, report: OutputCallback) -> None:
        self._report = report
        while not self._stopping:
            self.meter.begin()
            self._inbox.run_waiting()
            for failure in self._receiver.expire():
                self._fail(failure)
            self._flush()
            group_steps = self._sync_dp()
            computed = self._has_work() and self._step()
            if group_steps and not computed and self._config.parallel_config.data_parallel_size > 1:
                self._core.execute_dummy_batch()  # the others need this replica's experts
                self.meter.record()
            elif not computed:
                self.meter.rest()
                self._inbox.run_next(time.monotonic() + _POLL_SECONDS if self._has_work() else None)

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(lambda: None)

    def submit(self, request: EngineRequest) -> None:
        self._defer(request.id, self._add, request)

    def cancel(self, request_id: int) -> None:
        self._inbox.put(partial(self._close, request_id))

    def wake(self, round_number: int) -> None:
        self._inbox.put(partial(self._dp_sync.call_to, round_number))

    def deliver(self, message: KVTransferMessage) -> None:
        request_id = message.request_id
        match fields := json.loads(message.payload):
            case {"offer": _}:
                self._defer(request_id, self._on_offer, request_id, fields)
            case {"release": _}:
                self._report(EngineOutputs([self._sender.confirm_release(request_id)]))
                self.cancel(request_id)
            case {"held": held}:
                self._defer(request_id, self._on_confirmation, request_id, held)

    def heartbeat(self) -> Heartbeat:
        return self.meter.heartbeat()._replace(load=self._load, waiting_tokens=self._waiting_tokens)

    def _defer(self, request_id: int, action: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            try:
                action(*arguments)
            except RequestError as error:
                self._fail(Failed(request_id, error.code, str(error)))

        self._inbox.put(run)

    def _fail(self, failure: Failed) -> None:
        self._close(failure.request_id)
        self._events.append(failure)

    def _add(self, request: EngineRequest) -> None:
        tracked, model = VllmRequest(request), self._config.model_config
        request.check_vocabulary(model.get_vocab_size())
        if request.id in self._vllm_ids:
            raise RequestError(f"request {request.id} was already submitted")
        if not 0 < len(request.tokens) < tracked.final_length <= model.max_model_len:
            raise RequestError(
                f"{len(request.tokens)} tokens, growing to {tracked.final_length}, "
                f"do not fit this replica's context of {model.max_model_len}"
            )
        if request.disagg_mode is not DisaggMode.WHOLE and self._scheduler.connector is None:
            raise RequestError("this group was started without vLLM's connector", ErrorCode.UNAVAILABLE)
        self._vllm_ids[request.id] = vllm_id = next(self._fresh_ids)
        self._requests[vllm_id] = tracked
        if request.disagg_mode is DisaggMode.DECODE:
            self._awaiting_offer.add(request.id)
        else:
            self._stats.prompts[vllm_id] = len(tracked.prompt)
            self._give_to_vllm(vllm_id, dict(REMOTE_DECODE) if tracked.hands_off else None)

    def _give_to_vllm(self, vllm_id: str, transfer: dict[str, Any] | None) -> None:
        tracked, config = self._requests[vllm_id], self._config
        try:
            core_request = tracked.to_vllm(vllm_id, transfer)
            core_request.sampling_params.verify(config.model_config, config.speculative_config, None, None)
            request, _ = self._core.preprocess_add_request(core_request)
        except (ValueError, VLLMValidationError) as error:
            raise RequestError(f"vLLM refuses the request: {error}") from None
        if tracked.constrained:
            sampling = tracked.request.sampling
            tracked.constraint = self._constraints.start(sampling, tracked.prior_output, tracked.replays)
            request.structured_output_request.grammar = tracked.constraint
        self._core.add_request(request)

    def _on_offer(self, request_id: int, message: dict[str, Any]) -> None:
        if request_id in self._awaiting_offer:
            self._awaiting_offer.remove(request_id)
            vllm_id = self._vllm_ids[request_id]
            self._give_to_vllm(
                vllm_id, self._receiver.accept(self._requests[vllm_id].request, vllm_id, message)
            )

    def _on_confirmation(self, request_id: int, held: bool) -> None:
        if self._receiver.awaits_confirmation(request_id):
            if not held:
                raise RequestError("prefill freed the pages before they were read", ErrorCode.UNAVAILABLE)
            self._end_read(request_id)

    def _end_read(self, request_id: int) -> None:
        if transferred := self._receiver.end(request_id):
            self._events.append(transferred)

    def _close(self, request_id: int) -> None:
        if (vllm_id := self._vllm_ids.pop(request_id, None)) is None:
            return
        del self._requests[vllm_id]
        self._awaiting_offer.discard(request_id)
        self._stats.prompts.pop(vllm_id, None)
        self._sender.forget(request_id)
        self._receiver.end(request_id)
        self._core.abort_requests([vllm_id])
        self._closed.append(vllm_id)

    def _sync_dp(self) -> bool:
        """DP sync: whether the group steps. vLLM has not scheduled yet, so each rank sends its last step's tokens."""
        self.meter.wait_for_peers()
        tokens = max(self._stats.last_step_tokens, 1) if self._scheduler.has_unfinished_requests() else 0
        shape = self._dp_sync.agree(DPMetadata(tokens))
        self.meter.begin()
        self._stats.record_ended(
            len(self._core.batch_queue or ()), max(shape.num_tokens_across_dp) if shape else 0
        )
        return shape is not None

    def _has_work(self) -> bool:
        return bool(self._scheduler.has_requests() or self._core.batch_queue)

    def _step(self) -> bool:
        """Runs a step. False if vLLM had nothing to compute, and only polled its transfers."""
        self._sender.end_leases()
        by_client, computed = self._core.step_fn()
        self._core.post_step(computed)
        for outputs in (by_client or {}).values():
            stats = outputs.scheduler_stats
            self._stats.count_drafts(stats)
            self._events += self._receiver.hold_ended_reads(stats and stats.kv_connector_stats)
            for index, output in enumerate(outputs.outputs):
                self._on_output(output, sample_logprobs(outputs, index))
            while self._closed:
                self._kv_events.forget(self._closed.pop())
        self._flush()
        return bool(computed)

    def _on_launch(self, batch: SchedulerOutput) -> None:
        for new in batch.scheduled_new_reqs:
            tracked = self._requests[new.req_id]
            if not self._scheduler.requests[new.req_id].num_preemptions and new.req_id in self._stats.prompts:
                self._events.append(Admitted(tracked.request.id, new.num_computed_tokens))
        self._stats.record_launch(batch)

    def _on_output(self, output: EngineCoreOutput, logprobs: LogprobsLists | None) -> None:
        if (tracked := self._requests.get(output.request_id)) is None:
            return
        request = tracked.request
        if output.new_token_ids:
            self._end_read(request.id)
        events = list(tracked.events(output, logprobs))
        self._events += events
        self._stats.generated_tokens += sum(isinstance(event, TokenOutput) for event in events)
        if tracked.hands_off and output.kv_transfer_params:
            self._events.append(self._sender.offer(request, output.request_id, output.kv_transfer_params))
        elif output.finished:
            self._close(request.id)

    def _flush(self) -> None:
        running, waiting = self._scheduler.get_request_counts()
        step_stats = self._stats
        load = ReplicaLoad(
            running + len(self._sender),
            waiting + len(self._awaiting_offer),
            *self._kv_events.pages(),
            prefill_tokens=step_stats.prefill_tokens,
            generated_tokens=step_stats.generated_tokens,
            preemptions=step_stats.preemptions,
            kv_transfer_bytes=self._receiver.total_bytes,
            draft_tokens=step_stats.draft_tokens,
            accepted_draft_tokens=step_stats.accepted_draft_tokens,
        )
        self._waiting_tokens = sum(step_stats.prompts.values())
        if self._events or self._kv_events.changes or load != self._load:
            self._report(EngineOutputs(self._events, load, self._kv_events.changes))
            self._events, self._load, self._kv_events.changes = [], load, []
