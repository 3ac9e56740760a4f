"""The native engine in this process, with no Ray, router, gRPC or text, and the floors under its speed."""

import itertools
import math
import queue
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.load import random_prompts
from crossfeed.core.network import LOOPBACK
from crossfeed.core.request import Finished, Request
from crossfeed.core.sampling import SamplingParams
from crossfeed.core.scheduler import Scheduler, SchedulerLimits
from crossfeed.core.state import StateLayout
from crossfeed.core.step_shape import StepShape
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import CUDA
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.collectives import keep_on_loopback_if_local
from crossfeed.workers.native.replica import Replica
from crossfeed.workers.native.runner import Runner

BYTES_PER_SECOND = 4.25e12  # measured on an H200
_PAGE_SIZE, _POOL_TOKENS = 32, 256 * 1400


class CountsExperts(SingleRank):
    counts = None  # a list, while counting

    def dispatch(self, tokens, slots, group_tokens):
        if self.counts is not None:
            self.counts.append(len(tokens.expert_ids.unique()))
        return super().dispatch(tokens, slots, group_tokens)


class BareEngine:
    def __init__(self, folder: Path, step_tokens: int) -> None:
        self._checkpoint, self._all_to_all = Checkpoint(folder), CountsExperts()
        self._model = self._checkpoint.load("bfloat16", CUDA.device, self._all_to_all)
        self._limits = SchedulerLimits(_PAGE_SIZE, 8192, 256, step_tokens, prefix_caching=False)
        self._layout = StateLayout(self._model.states, _PAGE_SIZE)

    @contextmanager
    def running(self) -> Iterator:
        """Yields a function like `load.seconds_to_answer`."""
        keep_on_loopback_if_local(LOOPBACK)
        engine = Replica(self._model, CUDA, self._limits).build_engine(_POOL_TOKENS // _PAGE_SIZE, {})
        reports, request_ids = queue.Queue(), itertools.count()

        def report(news):
            if finished := sum(isinstance(event, Finished) for event in news.events):
                reports.put(finished)

        def seconds_to_answer(prompts, answer_length):
            start, left = time.perf_counter(), len(prompts)
            for prompt in prompts:
                engine.submit(
                    Request(
                        next(request_ids), prompt, len(prompt), SamplingParams(answer_length, temperature=0)
                    )
                )
            while left:
                left -= reports.get(timeout=60)
            return time.perf_counter() - start

        thread = threading.Thread(target=engine.run, args=[report])
        thread.start()
        try:
            yield seconds_to_answer
        finally:
            engine.stop()
            thread.join()

    def experts_touched(self, batch: int) -> float:
        """The mean over the layers, in a decode step."""
        pool = StatePool(self._layout, 4 * batch, CUDA.device)
        runner, scheduler = Runner(self._model, pool, self._limits, CUDA), Scheduler(self._limits, 10**6)
        for index, prompt in enumerate(random_prompts(batch, 32)):
            scheduler.add(Request(index, prompt, len(prompt), SamplingParams(8, temperature=0)))
        for _ in range(6):
            plan, self._all_to_all.counts = scheduler.plan(), []
            scheduler.commit(plan, *runner.launch(plan, StepShape((plan.tokens,), None)).wait())
        counts, self._all_to_all.counts = self._all_to_all.counts, None
        torch.cuda.synchronize()
        return statistics.mean(counts)

    def decode_floor_seconds(self, batch: int, context: int, experts_touched: float) -> float:
        """The time to read, once, the weights and the state that a step needs."""
        config, values = self._checkpoint.config, 0.0
        for name, shape in self._checkpoint.tensor_shapes().items():
            if ".experts." in name or len(shape) == 3:
                values += math.prod(shape) * experts_touched / config.experts
            elif "embed" not in name or config.tie_word_embeddings:
                values += math.prod(shape)
        return (2 * values + batch * context * self._layout.page_bytes / _PAGE_SIZE) / BYTES_PER_SECOND
