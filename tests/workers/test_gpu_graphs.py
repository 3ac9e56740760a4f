"""On a GPU, steps with prompts give the same logprobs in CUDA graphs as when they run eagerly."""

from dataclasses import replace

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
from tests.support.one_process import pad_before_chunks
from tests.support.peers import Peers
from tests.support.tiny import MAX_CONTEXT, random_prompt

pytestmark = pytest.mark.gpu

MAX_RUNNING, MAX_STEP_TOKENS, LONG_CONTEXT = 16, 192, 20 * 1024
BUCKETS = graph_buckets(MAX_RUNNING, MAX_STEP_TOKENS)
PROMPT_BUCKETS = set(BUCKETS[1:])  # a prompt of one token is a decode


def short_waves(seed):
    """The prompts that arrive together: alone at each bucket's edges, then chunked, mixed and with a prefix hit."""
    yield from (
        [random_prompt(bucket + extra * (1 - seed), 4 * seed + extra)]
        for bucket in BUCKETS
        for extra in (0, 1)
    )
    long = random_prompt(500, seed)
    yield [random_prompt(3, seed + 8), long, *(random_prompt(length, seed + 8) for length in (7, 90, 30))]
    yield [long[:300] + random_prompt(5, seed), long[:390] + random_prompt(70, seed)]


def long_waves(seed):
    """Follow-up turns after a longer prefix than MLA takes in a graph."""
    history = random_prompt(LONG_CONTEXT - 512, seed)
    yield [history]
    yield [history + random_prompt(length, seed + length) for length in (5, 70)]
    yield [history + random_prompt(length, seed + length) for length in (2, 150, 150)]


def serve(runner, sync, waves):
    """Returns each output token's top logprobs, the cached tokens, and the buckets of the steps with prompts."""
    scheduler, used, requests = Scheduler(runner.limits, runner.pool.pages), set(), 0
    # The bias fixes the output, so that a near tie cannot change what follows.
    sampling = SamplingParams(4, temperature=0, logprobs=5, logit_bias={7: 100})
    for wave in waves:
        for prompt in wave:
            scheduler.add(EngineRequest(requests := requests + 1, prompt, len(prompt), sampling))
        while True:
            batch = scheduler.plan()
            # Among so many tokens, rounding changes a few selections, so both runs compute a long history eagerly.
            if is_history := len(wave) == 1 and len(wave[0]) > MAX_CONTEXT:
                batch.chunk_padding = None
            if not (shape := sync.agree(batch.dp_metadata)):
                break
            scheduler.commit(batch, *runner.launch(batch, shape).wait())
            used.update([shape.bucket] if batch.chunks and not is_history else [])
    outputs = [event.logprobs for event in scheduler.events if isinstance(event, TokenOutput)]
    logprobs = torch.tensor([[each.chosen, *(value for _, value in each.top)] for each in outputs])
    return (
        logprobs,
        sum(event.cached_tokens for event in scheduler.events if isinstance(event, Admitted)),
        used,
    )


def compare(folder, ranks=1, waves=short_waves, context=MAX_CONTEXT, deterministic=False):
    """Returns the buckets of the steps with prompts, where None is an eager step."""
    all_to_all = TorchAllToAll(dist.group.WORLD) if ranks > 1 else SingleRank()
    checkpoint = Checkpoint(folder, deterministic=deterministic)
    model = checkpoint.load("float32", CUDA.device, all_to_all)
    layout = StateLayout(model.states, choose_page_size(model.states, None))
    interval = layout.page_size if layout.ring_bytes else None
    limits = SchedulerLimits(layout.page_size, context, MAX_RUNNING, MAX_STEP_TOKENS, True, interval)
    limits = replace(limits, attention_type=checkpoint.attention_type, max_graph_tokens=BUCKETS[-1])
    pool = StatePool(layout, 8 * context // layout.page_size, CUDA.device, limits.rings)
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
        return serve(runner, sync, waves(seed=all_to_all.rank))

    (eager, _, _), (graphed, cached_tokens, used) = run(()), run(BUCKETS)
    torch.testing.assert_close(graphed, eager, atol=0 if deterministic else 1e-3, rtol=0)
    assert cached_tokens >= 512
    return used


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_agree_with_eager_steps(tmp_path, family):
    assert compare(write_model(family, tmp_path)) == PROMPT_BUCKETS


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_agree_with_eager_steps_on_two_ranks(tmp_path, family):
    peers = Peers(tmp_path, 2, "nccl")
    try:
        assert peers.run(compare, write_model(family, tmp_path), 2) == [PROMPT_BUCKETS] * 2
    finally:
        peers.stop()


@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m3", "sarvam_moe"])
def test_chunks_may_follow_padded_decode_rows(tmp_path, monkeypatch, family):
    pad_before_chunks(patch=monkeypatch.setattr)
    assert {64, 128, 192} <= compare(write_model(family, tmp_path))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4", "glm_moe_dsa", "granite", "minimax_m3"])
def test_gqa_and_sparse_attention_stay_in_graphs_after_a_long_prefix(tmp_path, family, deterministic):
    assert None not in compare(write_model(family, tmp_path), 1, long_waves, LONG_CONTEXT, deterministic)
