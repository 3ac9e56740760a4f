"""Counts what vLLM's steps compute."""

from collections import deque
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import SchedulerStats

from crossfeed.workers.step_meter import StepMeter


class _StepWork(NamedTuple):
    prefill_tokens: int
    decodes: int
    context_tokens: int
    prefill_pairs: int
    busiest: bool = True


class StepStats:
    def __init__(self, scheduler: Scheduler, meter: StepMeter) -> None:
        self._scheduler, self._meter = scheduler, meter
        self._in_flight: deque[_StepWork] = deque()
        self.prompts: dict[str, int] = {}  # the tokens left of each prompt that has yet to be computed
        self.last_step_tokens = 0
        self.prefill_tokens = 0
        self.generated_tokens = 0
        self.preemptions = 0
        self.draft_tokens = 0
        self.accepted_draft_tokens = 0

    def record_launch(self, batch: SchedulerOutput) -> None:
        prefill_tokens = pairs = decodes = context = 0
        for vllm_id, tokens in batch.num_scheduled_tokens.items():
            request = self._scheduler.requests[vllm_id]
            end = request.num_computed_tokens  # which already counts this step
            left = request.num_prompt_tokens - end
            if vllm_id in self.prompts or left + tokens > 1:  # decode repeats a pulled prompt's last token
                prefill_tokens += tokens
                pairs += tokens * (2 * end - tokens + 1) // 2
                self.prompts[vllm_id] = left
                if left <= 0:
                    del self.prompts[vllm_id]
            else:
                decodes += 1
                context += end
        self.last_step_tokens = prefill_tokens + decodes
        self.prefill_tokens += prefill_tokens
        self.preemptions += len(batch.preempted_req_ids or ())
        self._in_flight.append(_StepWork(prefill_tokens, decodes, context, pairs))

    def count_drafts(self, stats: SchedulerStats | None) -> None:
        if stats and (drafts := stats.spec_decoding_stats):
            self.draft_tokens += drafts.num_draft_tokens
            self.accepted_draft_tokens += drafts.num_accepted_tokens

    def record_ended(self, still_in_flight: int, max_tokens: int) -> None:
        """Records the steps that have ended. `max_tokens` is the last step's largest batch on any DP rank."""
        if self._in_flight and max_tokens > self.last_step_tokens:
            self._in_flight[-1] = self._in_flight[-1]._replace(busiest=False)
        while len(self._in_flight) > still_in_flight:
            self._meter.record(*self._in_flight.popleft())
