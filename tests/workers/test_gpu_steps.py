"""On a GPU, launching a step never waits for the device, and never compiles."""

from unittest.mock import patch

import pytest
import torch

from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.step_shape import graph_buckets, max_bucket, shape_step
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import CUDA
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.warm_up import warm_up
from tests.support.by_hand import init_parallel_state
from tests.support.peers import Peers
from tests.support.tiny import random_prompt

pytestmark = pytest.mark.gpu

OPTIONS = [{"temperature": 0}, {"top_p": 0.5, "logprobs": 2}, {"frequency_penalty": 1, "logit_bias": {5: 1}}]


def test_steps_neither_wait_nor_compile(tiny):
    check_steps(tiny("granite"), Layout())


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_steps_under_cp_neither_wait_nor_compile(tiny, tmp_path, family):
    peers = Peers(tmp_path, 2, "nccl")
    try:
        peers.run(check_steps, tiny(family), Layout(cp_size=2))
    finally:
        peers.stop()


def check_steps(folder, layout):
    """Each CP rank has a scheduler of its own here, and all of the experts."""
    import triton

    limits, pages = SchedulerLimits(16, 512, max_running=24, max_step_tokens=200), 400
    model = Checkpoint(folder).load(
        "bfloat16", CUDA.device, SingleRank(), parallel=init_parallel_state(layout)[0]
    )
    runner = DriverRunner(model, StatePool(StateLayout(model.states, 16), pages, CUDA.device), limits, CUDA)
    buckets = graph_buckets(limits.max_running, min(100, max_bucket(limits, 1, layout)))
    warm_up(runner, ranks=1)
    runner.capture_graphs(buckets, ranks=1)
    compiled, replayed = [], set()

    def note(**call):
        compiled.append(call["repr"])

    scheduler = Scheduler(limits, pages)
    for step in range(150):
        if step < 60:
            sampling = SamplingParams(max_tokens=5 + step, **OPTIONS[step % 3])
            scheduler.add(
                EngineRequest(step, prompt := random_prompt(1 + step * 37 % 300), len(prompt), sampling)
            )
        batch = scheduler.plan()
        if shape := shape_step([batch.dp_metadata], buckets):
            torch.cuda.set_sync_debug_mode("error")
            try:
                with patch.object(triton.knobs.runtime, "jit_post_compile_hook", note):
                    sampled = runner.launch(batch, shape)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            scheduler.commit(batch, *sampled.wait())
            replayed.add(shape.bucket)

    assert compiled == []
    assert len(replayed) > 3
