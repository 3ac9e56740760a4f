"""CPU offload and peer prefix fetches, on real engines in this process."""

import asyncio
import queue
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from crossfeed.core.kv_cache.cpu_offload import HostSize
from crossfeed.core.kv_cache.state_layout import PagedState, RingState, StateLayout
from crossfeed.models.platform import CPU, CUDA
from crossfeed.models.state_pool import StatePool
from crossfeed.workers import step_meter
from crossfeed.workers.native.kv import cpu_offload
from crossfeed.workers.native.kv.cpu_offload import HostCopy, HostMemory
from tests.support.tiny import random_prompt
from tests.workers.rig import LIMITS, PAGES, Side, empty_rig, settings_for

LAYOUT = StateLayout(
    (PagedState("kv", (0, 1), 2, 16, "float32"), RingState("window", (0,), 8, 24, "float32")), 4
)
PROMPT = random_prompt(45)


def random_pool(platform):
    pool = StatePool(LAYOUT, 8, platform.device, rings=3)
    pool.memory.random_(generator=torch.Generator(platform.device).manual_seed(0))
    return pool, pool.memory[: 8 * LAYOUT.page_bytes].view(8, -1)


@pytest.mark.parametrize("platform", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def test_pages_and_rings_come_back_to_other_places_and_nothing_else_changes(platform, monkeypatch):
    monkeypatch.setattr(cpu_offload, "_PIECE_BYTES", 700)
    (pool, pages), (expected, expected_pages) = random_pool(platform), random_pool(platform)
    expected_pages[[7, 4, 5]], expected.rings[0] = pages[[0, 1, 2]], pool.rings[2]
    host, ended = HostMemory(pool, HostSize(5, 2), platform), queue.Queue()
    for copy in (
        HostCopy(True, [(0, 2), (1, 3), (2, 4), (3, 0)], [(2, 1), (1, 0)], ended.put),
        HostCopy(False, [(7, 2), (4, 3), (5, 4)], [(0, 1)], ended.put),
    ):
        host.copy(copy)
        assert ended.get(timeout=120).error is None
    host.stop()
    assert torch.equal(pool.memory, expected.memory)


@pytest.mark.gpu
def test_a_copy_follows_the_steps_before_it_and_does_not_wait_for_the_device():
    pool, pages = random_pool(CUDA)
    host, ended = HostMemory(pool, HostSize(1, 0), CUDA), queue.Queue()
    assert host.memory.is_pinned()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(10**9)
        pages[3].fill_(7)
        host.copy(HostCopy(True, [(3, 0)], [], ended.put))
        assert ended.get(timeout=120).error is None
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (host.memory == 7).all()


def test_the_speed_that_a_pull_must_beat_is_that_of_long_chunks(monkeypatch):
    monkeypatch.setattr(step_meter, "time", SimpleNamespace(monotonic=iter(range(9)).__next__))
    steps, speeds = step_meter.StepMeter(), []
    steps.begin()
    for tokens in (10, 500, 10):
        steps.record(tokens, 0, 0)
        speeds.append(steps.prefill_tokens_per_second)
    assert speeds == [0, 500, 500]


def test_a_step_with_drafts_costs_less_by_the_tokens_that_they_add(monkeypatch):
    monkeypatch.setattr(step_meter, "time", SimpleNamespace(monotonic=iter(range(9)).__next__))
    steps = step_meter.StepMeter()
    steps.begin()
    steps.record(0, 2, 100, drafts=6, accepted=3)
    steps.record(50, 2, 100, drafts=6, accepted=3)
    assert [cost.seconds for cost in steps.heartbeat().step_costs] == [1 / 2.5, 1]


@pytest.fixture
def run(tiny):
    def run(scenario, pages=PAGES, **changes):
        async def main():
            async with empty_rig() as rig:
                settings = settings_for(tiny("granite"), host_tier=HostSize(64), **changes)
                rig.prefill, rig.decode = (
                    rig.own(Side(name, rig, settings, pages)) for name in ("prefill", "decode")
                )
                await scenario(rig)

        asyncio.run(main())

    return run


def test_prefill_and_decode_each_take_a_prompt_back_from_host_memory(run, oracle):
    async def scenario(rig):
        await rig.show(rig.prefill, rig.decode, remote_prefill="always", peer_pull="never")
        cold = await rig.serve(oracle("granite"), PROMPT)
        await rig.generate(random_prompt(250, seed=9), 2)
        warm = await rig.serve(oracle("granite"), PROMPT)
        assert [rig.rank(name).tokens_from_host for name in ("prefill", "decode")] == [40, 40]
        assert rig.rank("prefill").prefill_tokens == 45 + 250 + 5
        assert warm.kv_transfer_bytes * 6 == cold.kv_transfer_bytes

    run(scenario)


async def cache_on_decode_alone(rig):
    await rig.show(rig.decode)
    await rig.generate(PROMPT)
    await rig.show(rig.prefill, rig.decode, remote_prefill="always", peer_pull="always")


def test_prefill_pulls_what_decode_has_in_host_memory(run, oracle):
    async def scenario(rig):
        await cache_on_decode_alone(rig)
        await rig.show(rig.decode)
        await rig.generate(random_prompt(250, seed=9), 1)
        await rig.show(rig.prefill, rig.decode, remote_prefill="always", peer_pull="always")
        await rig.serve(oracle("granite"), PROMPT)
        prefill, decode = rig.rank("prefill"), rig.rank("decode")
        assert (prefill.tokens_from_peers, prefill.prefill_tokens, decode.tokens_from_host) == (40, 5, 40)
        assert prefill.kv_transfer_bytes == 40 * rig.prefill.started.kv_bytes_per_token

    run(scenario)


def test_a_slow_link_is_used_only_until_prefill_has_timed_itself(run):
    first, second, uncached = (random_prompt(300, seed) for seed in range(3))

    async def scenario(rig):
        await rig.show(rig.decode)
        for prompt in (first, second):
            await rig.generate(prompt, 1)
        await rig.show(rig.prefill, rig.decode, remote_prefill="always", pull_tokens_per_second=1e-3)
        for prompt in (first, uncached, second):
            await rig.generate(prompt, 1)
            await rig.until_no_page_is_held()
        assert (rig.rank("prefill").tokens_from_peers, rig.rank("prefill").prefill_tokens) == (296, 604)

    run(scenario, pages=200, limits=replace(LIMITS, max_context=512, max_step_tokens=512))


@pytest.mark.parametrize("lost", ["fetch", "last offer"])
def test_a_peer_fetch_that_stalls_is_computed_or_cancelled(run, oracle, lost):
    async def scenario(rig):
        await cache_on_decode_alone(rig)
        rig.copies[lost] = 0
        if lost != "fetch":  # the handoff that follows sends these to decode too, and must not lose them
            rig.decode.engine.deliver = rig.decode.deliver
        with rig.open(PROMPT):
            await rig.until(lambda: rig.withheld)
        await rig.until_no_page_is_held()
        rig.prefill.engine._receiver._timeout = 0.05
        await rig.serve(oracle("granite"), PROMPT)
        assert (rig.rank("prefill").tokens_from_peers, rig.rank("prefill").prefill_tokens) == (0, 45)

    run(scenario)


def test_a_prefix_that_the_peer_freed_during_the_read_is_computed(run, oracle):
    async def scenario(rig):
        await cache_on_decode_alone(rig)
        rig.stalls_guard_reads = True
        with rig.open(PROMPT) as stream:
            await rig.until(lambda: rig.stalled and rig.rank("decode").pages_held)
            rig.decode.engine.cancel(stream.request.attempt.id)
            await rig.until(lambda: not rig.rank("decode").pages_held)
            rig.resume_guard_reads()
            await rig.check_output(oracle("granite"), PROMPT, stream)
        assert (rig.rank("prefill").tokens_from_peers, rig.rank("prefill").prefill_tokens) == (0, 45)

    run(scenario)
