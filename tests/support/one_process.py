"""The real scheduler and runner, stepped by hand in this process."""

import itertools
from collections import defaultdict

from crossfeed.core.kv_cache.state_layout import StateLayout, choose_page_size
from crossfeed.core.model_options import NO_FP8
from crossfeed.core.protocol.request import Admitted, EngineRequest, TokenOutput
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler import step_shape
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.speculation import NO_SPECULATION
from crossfeed.core.scheduler.step_shape import shape_step
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import CPU
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner.driver_runner import DriverRunner


def pad_before_chunks(rank=None, patch=setattr):
    """Has graphs treat every prefix as a long one, after which no prompt token takes a decode row."""
    for limit in ("_CHEAP_GQA_PAIRS", "_MAX_DECODE_KERNEL_PAIRS"):
        patch(step_shape, limit, 0)


class OneProcess:
    def __init__(
        self,
        folder,
        *,
        platform=CPU,
        dtype="float32",
        fp8=NO_FP8,
        page_size=None,
        cache_tokens=1024,
        max_running=4,
        max_step_tokens=512,
        prefix_caching=True,
        snapshot_interval=4096,
        overlap=False,
        poison=True,
        speculation=NO_SPECULATION,
        draft=None,
        buckets=(),
        deterministic=False,
    ):
        """With `overlap`, a step is planned before the one ahead of it is committed, as on a GPU.

        Steps are padded to `buckets` as for CUDA graphs, but run eagerly.
        """
        checkpoint = Checkpoint(folder, fp8, speculation, draft, deterministic)
        checkpoint.verify()
        self.model = checkpoint.load(dtype, platform.device, SingleRank())
        layout = StateLayout(self.model.states, choose_page_size(self.model.states, page_size))
        limits = SchedulerLimits(
            layout.page_size,
            cache_tokens,
            max_running,
            max_step_tokens,
            prefix_caching,
            snapshot_interval if layout.ring_bytes else None,
            speculation=speculation,
            attention_type=checkpoint.attention_type,
            max_graph_tokens=max(buckets, default=0),
        )
        pool = StatePool(layout, -(-cache_tokens // layout.page_size), platform.device, limits.rings)
        if poison:  # with NaN, which spreads from any read of what was never written
            pool.memory[: pool.pages * layout.page_bytes] = 0xFF
            pool.rings[:] = 0xFF
        self.scheduler = Scheduler(limits, pool.pages)
        self.mixed_steps = 0  # those that had both single tokens and chunks
        self._runner = DriverRunner(self.model, pool, limits, platform)
        self._overlap, self._buckets, self.buckets_used = overlap, buckets, set()
        self._ids = itertools.count()

    def check(self, *cases):
        """Serves the cases together. Returns how many tokens of each prompt were cached."""
        served = self.generate(*((case.prompt, len(case.answer)) for case in cases))
        for case, events in zip(cases, served, strict=True):
            tokens = [event for event in events if isinstance(event, TokenOutput)]
            case.check([token.token_id for token in tokens], [token.logprobs.chosen for token in tokens])
        return [event.cached_tokens for events in served for event in events if isinstance(event, Admitted)]

    def generate(self, *prompts_and_counts):
        """The events of each greedy request."""
        requests = []
        for prompt, count in prompts_and_counts:
            sampling = SamplingParams(count, seed=(request_id := next(self._ids)), temperature=0, logprobs=0)
            requests.append(EngineRequest(request_id, prompt, len(prompt), sampling))
        return self.serve(*requests)

    def serve(self, *requests):
        """The events of each request. Their ids must be new."""
        for request in requests:
            self.scheduler.add(request)
        self._run_until_idle()
        events = defaultdict(list)
        for event in self.scheduler.events:
            events[event.request_id].append(event)
        return [events[request.id] for request in requests]

    def _run_until_idle(self):
        in_flight = None
        while (plan := self.scheduler.plan()).tokens or in_flight:
            self.mixed_steps += bool(plan.decodes and plan.chunks)
            shape = shape_step([plan.dp_metadata], self._buckets)
            self.buckets_used.update([shape.bucket] if shape else [])
            launched = (plan, self._runner.launch(plan, shape)) if plan.tokens else None
            ending, in_flight = (in_flight, launched) if self._overlap else (launched, None)
            if ending:
                self.scheduler.commit(ending[0], *ending[1].wait())
        assert self.scheduler.pool.held == 0
