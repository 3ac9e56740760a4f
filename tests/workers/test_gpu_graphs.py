"""On a GPU, steps with prompts give the same logprobs in CUDA graphs as when they run eagerly."""

import pytest
import torch
import torch.distributed as dist

from crossfeed.core.kv_cache.state_layout import StateLayout, choose_page_size
from crossfeed.core.protocol.request import Admitted, EngineRequest, TokenOutput
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.step_shape import graph_buckets
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.parallel.torch_all_to_all import TorchAllToAll
from crossfeed.models.platform import CUDA
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.dp_sync import DPSync
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.warm_up import precompile_kernels
from tests.models.kernels.test_whole_model import FAMILIES, write_model
from tests.support.peers import Peers
from tests.support.tiny import MAX_CONTEXT, random_prompt

pytestmark = pytest.mark.gpu

MAX_RUNNING, MAX_STEP_TOKENS, CACHE_TOKENS = 16, 192, 8192
BUCKETS = graph_buckets(MAX_RUNNING, MAX_STEP_TOKENS)


def waves(seed):
    """The prompts that arrive together: alone at each bucket's edges, then chunked, mixed and with a prefix hit."""
    yield from (
        [random_prompt(bucket + extra * (1 - seed), 4 * seed + extra)]
        for bucket in BUCKETS
        for extra in (0, 1)
    )
    long = random_prompt(500, seed)
    yield [random_prompt(3, seed + 8), long, *(random_prompt(length, seed + 8) for length in (7, 90, 30))]
    yield [long[:300] + random_prompt(5, seed), long[:390] + random_prompt(70, seed)]


def serve(runner, sync, seed):
    """Returns each output token's top logprobs, the cached tokens, and the buckets of the steps with prompts."""
    scheduler, used, requests = Scheduler(runner.limits, runner.pool.pages), set(), 0
    # The bias fixes the output, so that a near tie cannot change what follows.
    sampling = SamplingParams(4, temperature=0, logprobs=5, logit_bias={7: 100})
    for wave in waves(seed):
        for prompt in wave:
            scheduler.add(EngineRequest(requests := requests + 1, prompt, len(prompt), sampling))
        while True:
            batch = scheduler.plan()
            if not (shape := sync.agree(batch.dp_metadata)):
                break
            scheduler.commit(batch, *runner.launch(batch, shape).wait())
            used.update([shape.bucket] if batch.chunks else [])
    outputs = [event.logprobs for event in scheduler.events if isinstance(event, TokenOutput)]
    logprobs = torch.tensor([[each.chosen, *(value for _, value in each.top)] for each in outputs])
    return (
        logprobs,
        sum(event.cached_tokens for event in scheduler.events if isinstance(event, Admitted)),
        used,
    )


def compare(folder, ranks=1):
    all_to_all = TorchAllToAll(dist.group.WORLD) if ranks > 1 else SingleRank()
    model = Checkpoint(folder).load("float32", CUDA.device, all_to_all)
    layout = StateLayout(model.states, choose_page_size(model.states, None))
    interval = layout.page_size if layout.ring_bytes else None
    limits = SchedulerLimits(layout.page_size, MAX_CONTEXT, MAX_RUNNING, MAX_STEP_TOKENS, True, interval)
    pool = StatePool(layout, CACHE_TOKENS // layout.page_size, CUDA.device, limits.rings)
    runner, group = (
        DriverRunner(model, pool, limits, CUDA),
        dist.new_group(backend="gloo") if ranks > 1 else None,
    )
    precompile_kernels(runner, ranks)
    runner.capture_graphs(BUCKETS, ranks)

    def run(buckets):
        pool.memory[: pool.pages * layout.page_bytes] = pool.rings[:] = 0xFF  # NaN
        sync = DPSync(group, buckets)
        sync.call_to(2**30)  # so that it never sleeps
        return serve(runner, sync, seed=all_to_all.rank)

    (eager, _, _), (graphed, cached_tokens, used) = run(()), run(BUCKETS)
    torch.testing.assert_close(graphed, eager, atol=1e-3, rtol=0)
    assert cached_tokens >= 512
    assert used == set(BUCKETS[1:])  # a prompt of one token is a decode


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_agree_with_eager_steps(tmp_path, family):
    compare(write_model(family, tmp_path))


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_agree_with_eager_steps_on_two_ranks(tmp_path, family):
    peers = Peers(tmp_path, 2, "nccl")
    try:
        peers.run(compare, write_model(family, tmp_path), 2)
    finally:
        peers.stop()
