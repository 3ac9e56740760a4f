"""A collective ends at an abort, though its peer neither joins it nor closes its connections."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from crossfeed.core.layout import Layout
from crossfeed.core.protocol.events import NonFiniteLogits, TokenOutput
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.workers.native.runner.sampler import NotFiniteError, Sampled
from crossfeed.workers.native.weights.pickling import as_bytes
from tests.support.devices import DEVICES
from tests.support.serving import wait_for
from tests.support.tiny import random_prompt
from tests.workers.ranks import Group
from tests.workers.rig import PAGES, empty_rig, settings_for

LIMITS = SchedulerLimits(16, 128, max_running=4, max_step_tokens=8)


def abort_a_barrier(rank):
    barrier = ThreadPoolExecutor().submit(rank._groups.barrier)
    with pytest.raises(TimeoutError):
        barrier.result(0.5)
    rank._groups.abort(lambda: None)
    return type(barrier.exception(20))


@pytest.mark.exhaustive
@pytest.mark.parametrize("rank", [0, 1])  # one has accepted the connection, and the other made it
def test_an_abort_ends_a_collective_whose_peer_is_silent(tiny, rank):
    group = Group("decode", settings_for(tiny("granite")), Layout(2))
    try:
        assert group.load().ask(rank, "apply", abort_a_barrier) is RuntimeError
    finally:
        group.stop()


def block_in_a_step(rank, is_eager):
    """Gives a driver a request, and keeps what it reports from then on."""
    rank.events = []
    rank._loop.report = lambda outputs: rank.events.extend(outputs.events)
    if is_eager:
        rank._loop._replica.dp_sync._buckets = ()
    rank._loop.submit(EngineRequest(1, [5, 6], 2, SamplingParams(max_tokens=8, temperature=0)))
    wait_for(lambda: rank.heartbeat().step_seconds > 0.5, 10, "a step to block")


def abort_and_leave(rank):
    """Returns what the engine reported about its request."""
    rank.abort()
    rank.thread.join(10)
    assert not rank.thread.is_alive()
    rank.leave_group()
    return [event for event in rank.events if isinstance(event, TokenOutput | NonFiniteLogits)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_rank_that_is_blocked_in_a_step_outlives_its_peer(tiny, oracle, device):
    """Under TP, no DP sync precedes the step, so on a GPU it is an NCCL kernel that waits."""
    settings = settings_for(tiny("granite"), LIMITS, platform=device)
    imitate_gpu = device == "cpu"

    async def main():
        async with empty_rig() as rig:
            group = rig.own(Group("decode", settings, Layout(tp_size=2), {"NCCL_DEBUG": "WARN"}))
            assert group.start(PAGES, imitate_gpu).started.is_abortable
            for is_eager, is_killed in ((False, False), (True, True)):
                peer = psutil.Process(group.processes[1].pid)
                peer.send_signal(signal.SIGSTOP)
                group.ask(0, "apply", block_in_a_step, is_eager)
                if is_killed:
                    peer.kill()
                    await asyncio.sleep(1)  # for torch's watchdog to see it
                group.ask(0, "stop_engine")
                group.replace(1)
                assert group.ask(0, "apply", abort_and_leave, seconds=20) == []
                await rig.show(group.start(PAGES, imitate_gpu))
                await rig.serve(oracle("granite"), random_prompt(20))
                await rig.until_no_page_is_held()
                await rig.show()

    asyncio.run(main())


def lose_the_peer_in_a_step(rank):
    def wait(sampled):
        rank.stop_engine()
        raise NotFiniteError([0])

    rank.events, Sampled.wait = [], wait
    rank._loop.report = lambda outputs: rank.events.extend(outputs.events)
    rank._loop.submit(EngineRequest(1, [5, 6], 2, SamplingParams(max_tokens=8)))
    rank.thread.join(60)
    return type(rank.failure), abort_and_leave(rank)


def test_an_aborted_step_blames_no_request_for_its_logits(tiny):
    group = Group("decode", settings_for(tiny("granite"), LIMITS), Layout())
    try:
        assert group.start(PAGES).ask(0, "apply", lose_the_peer_in_a_step) == (NotFiniteError, [])
    finally:
        group.stop()


def damage_a_weight(rank):
    rank.events = []
    rank.stop_engine()
    as_bytes(rank._weights._flat.buffers[0])[7] ^= 1
    abort_and_leave(rank)


@pytest.mark.exhaustive
def test_a_rank_whose_weights_have_changed_does_not_join_again(tiny):
    group = Group("decode", settings_for(tiny("granite"), LIMITS), Layout(2))
    try:
        with pytest.raises(RuntimeError, match="overwritten some of its weights"):
            group.start(PAGES, imitate_gpu=True).ask(0, "apply", damage_a_weight)
    finally:
        group.stop()
