from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock, Mock

import torch

from crossfeed.workers import rank as rank_module
from crossfeed.workers.step_meter import StepMeter
from tests.support.serving import wait_for


def test_a_trace_ends_though_the_engine_that_began_it_is_replaced(monkeypatch):
    for name in ("ray", "pickle", "dump_stacks_on_signal", "freeze_gc_after"):
        monkeypatch.setattr(rank_module, name, MagicMock())
    rank = rank_module.Rank(b"")
    worker = rank._worker = Mock(start=lambda pages: (None, None), platform=Mock(asynchronous=False))

    def start_engine():
        worker.meter = StepMeter()
        rank.listen(pages=1)

    start_engine()
    with ThreadPoolExecutor() as pool:
        trace = pool.submit(rank.trace, steps=1, seconds=10)
        wait_for(worker.meter.profiler.after_step, what="the trace to begin")
        start_engine()
        worker.meter.record()
        assert not torch.autograd._profiler_enabled() and trace.result()
