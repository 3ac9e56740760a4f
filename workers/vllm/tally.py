"""Counts and times what vLLM's steps compute."""

import time
from collections import deque

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from crossfeed.core.pulse import StepCost

_MOST_COSTS = 512  # between two pulses; older ones are dropped


class Tally:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._in_flight: deque[StepCost] = deque()  # with the time of its launch for its seconds
        self._costs: deque[StepCost] = deque(maxlen=_MOST_COSTS)
        self._last_end = 0.0
        self.prompts: dict[str, int] = {}  # the tokens left of each prompt that has yet to be computed
        self.last_step_tokens = 0
        self.prefill_tokens = 0
        self.generated_tokens = 0
        self.preemptions = 0

    def launch(self, batch: SchedulerOutput) -> None:
        prefill_tokens = pairs = decodes = context = 0
        for name, tokens in batch.num_scheduled_tokens.items():
            request = self._scheduler.requests[name]
            end = request.num_computed_tokens  # which already counts this step
            left = request.num_prompt_tokens - end
            if name in self.prompts or left + tokens > 1:  # decode repeats a pulled prompt's last token
                prefill_tokens += tokens
                pairs += tokens * (2 * end - tokens + 1) // 2
                self.prompts[name] = left
                if left <= 0:
                    del self.prompts[name]
            else:
                decodes += 1
                context += end
        self.last_step_tokens = prefill_tokens + decodes
        self.prefill_tokens += prefill_tokens
        self.preemptions += len(batch.preempted_req_ids or ())
        self._in_flight.append(StepCost(time.monotonic(), prefill_tokens, decodes, context, pairs))

    def land(self, still_in_flight: int, most_tokens: int) -> None:
        """`most_tokens` is the largest share that any replica of the group had of the last step."""
        if self._in_flight and most_tokens > self.last_step_tokens:
            self._in_flight[-1] = self._in_flight[-1]._replace(busiest=False)
        while len(self._in_flight) > still_in_flight:
            cost = self._in_flight.popleft()
            began, self._last_end = max(cost.seconds, self._last_end), time.monotonic()
            if cost.prefill_tokens or cost.decodes:
                self._costs.append(cost._replace(seconds=self._last_end - began))

    def take_costs(self) -> list[StepCost]:
        """Safe on one other thread."""
        return [self._costs.popleft() for _ in range(len(self._costs))]
