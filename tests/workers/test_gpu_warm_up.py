"""After a rank's start on a GPU, no request meets a compilation: in any family, number format and use of FP8."""

import pytest

from crossfeed.core.kv_cache.state_layout import StateLayout, choose_page_size
from crossfeed.core.model_options import NO_FP8, Fp8Options
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.step_shape import graph_buckets, shape_step
from crossfeed.models.platform import CUDA
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.warm_up import precompile_kernels, warm_up
from tests.support.quantised import FORMATS
from tests.support.random_model import RandomCheckpoint
from tests.support.tiny import CONFIGS, MAX_CONTEXT, random_prompt

pytestmark = pytest.mark.gpu

OPTIONS = [{"temperature": 0}, {"top_p": 0.5, "logprobs": 2}, {"prompt_logprobs": 1}]
PAGES = 600


def config_of(name):
    if form := FORMATS.get(name):
        experts = {"expert_dtype": "fp4"} if form.fp4_experts else {}
        return CONFIGS[form.family] | {"quantization_config": form.quantization_config} | experts
    return CONFIGS[name]


@pytest.mark.parametrize("fp8", [NO_FP8, Fp8Options(cache=True, products=True)], ids=["plain", "fp8"])
@pytest.mark.parametrize("name", [*CONFIGS, *FORMATS])
def test_nothing_compiles_after_the_start(name, fp8, monkeypatch):
    import triton

    model = RandomCheckpoint(config_of(name), fp8).draw("bfloat16", CUDA.device)
    layout = StateLayout(model.states, choose_page_size(model.states, None))
    limits = SchedulerLimits(
        layout.page_size, MAX_CONTEXT, 40, 600, snapshot_interval=256 if layout.ring_bytes else None
    )
    runner = DriverRunner(model, StatePool(layout, 0, CUDA.device, 1), limits, CUDA)  # as in a profile run
    buckets = graph_buckets(limits.max_running, limits.max_step_tokens - 100)
    runner.pool.memory.zero_()
    precompile_kernels(runner, ranks=1)
    assert not runner.pool.memory.any()  # no kernel has run
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    warm_up(runner, ranks=1)
    assert compiled == []
    runner = DriverRunner(model, StatePool(layout, PAGES, CUDA.device, limits.rings), limits, CUDA)
    runner.capture_graphs(buckets, ranks=1)
    compiled.clear()

    scheduler, sizes = Scheduler(limits, PAGES), set()
    for step in range(160):
        if step < 80:
            prompt = random_prompt(1 + (step * 37 % 29) ** 2, seed=step)
            scheduler.add(
                EngineRequest(step, prompt, len(prompt), SamplingParams(5 + step, **OPTIONS[step % 3]))
            )
        batch = scheduler.plan()
        if shape := shape_step([batch.dp_metadata], buckets):
            scheduler.commit(batch, *runner.launch(batch, shape).wait())
            sizes.add(batch.tokens.bit_length())

    assert compiled == []
    assert len(sizes) >= 8
