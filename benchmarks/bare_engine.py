"""The native engine in this process, with no Ray, router, gRPC or text."""

import itertools
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.roofline import StepProfile, profile_step
from benchmarks.steps import Steps
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.core.protocol.request import EngineRequest, Finished
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.models.checkpoint import Location
from crossfeed.models.platform import Platform
from crossfeed.workers.native.worker import NativeSettings
from crossfeed.workers.worker import RankConfig


class BareEngine:
    def __init__(self, folder: Path, platform: Platform, limits: SchedulerLimits) -> None:
        self._platform, self._limits = platform, limits
        settings = NativeSettings(Location(str(folder), None), platform.kind, "bfloat16", limits)
        self._worker = settings.build(LOOPBACK)
        self._worker.load(RankConfig(0, Layout(), [], None, torch.get_num_threads(), 1))
        self._model = self._worker.model

    @contextmanager
    def running(self, tokens_each: int) -> Iterator:
        """Yields a function like `load.seconds_to_generate`. The pool holds a full batch of so many tokens."""
        limits = self._limits
        pages = max(limits.max_running * tokens_each, limits.max_context) // limits.page_size
        _, engine = self._worker.start(pages)
        reports, request_ids = queue.Queue(), itertools.count()

        def report(outputs):
            if finished := sum(isinstance(event, Finished) for event in outputs.events):
                reports.put(finished)

        def seconds_to_generate(prompts, output_len):
            start, left = time.perf_counter(), len(prompts)
            for prompt in prompts:
                engine.submit(
                    EngineRequest(
                        next(request_ids), prompt, len(prompt), SamplingParams(output_len, temperature=0)
                    )
                )
            while left:
                left -= reports.get(timeout=60)
            return time.perf_counter() - start

        thread = threading.Thread(target=engine.run, args=[report])
        thread.start()
        try:
            yield seconds_to_generate
        finally:
            engine.stop()
            thread.join()

    def profile_step(self, spans: list[tuple[int, int]]) -> StepProfile:
        """Profiles one step, whose (position, length) spans are all alike. Their contexts are computed first."""
        position, length = spans[0]
        steps = Steps(self._model, self._platform.device, len(spans), position + length)
        chunk = self._limits.max_step_tokens // len(spans)
        for start in range(0, position, chunk):
            steps.logits(steps.batch([(start, min(chunk, position - start))] * len(spans)), slice(1))
        return profile_step(lambda: steps.logits(steps.batch(spans), slice(length - 1, None, length)))
