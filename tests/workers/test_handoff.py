"""The handoff under cancels, lost and repeated messages, and refusals. The rig checks that no page stays held."""

import asyncio
import threading
from dataclasses import replace

import pytest

from crossfeed.core.errors import RequestError
from crossfeed.core.model_options import Fp8Options
from crossfeed.models.checkpoint import Location
from crossfeed.workers.native.weights import rank_weights
from crossfeed.workers.transfer.agent import Agent
from tests.support.tiny import CONFIGS, random_prompt
from tests.workers.rig import LIMITS, Side, empty_rig, running_rig, settings_for

MESSAGES = ["first offer", "offer", "last offer", "release"]
PROMPT = random_prompt(45)  # three chunks
OTHER_PROMPT = random_prompt(60, seed=1)


@pytest.fixture
def run(tiny):
    def run(scenario, **decode_options):
        async def main():
            async with running_rig(tiny("granite"), **decode_options) as rig:
                await scenario(rig)

        asyncio.run(main())

    return run


@pytest.fixture
def reference(oracle):
    return oracle("granite")


@pytest.fixture
def stalled_read(monkeypatch):
    """The first read really runs, but not until `proceed` is set. Later reads overtake it."""
    started, proceed, stalled = threading.Event(), threading.Event(), []
    start_read, has_ended = Agent.start_read, Agent.has_ended

    def stall(agent, source, ranges, target):
        if started.is_set():
            return start_read(agent, source, ranges, target)
        started.set()
        stalled.extend([source, ranges, target])
        return stalled

    def poll(agent, handle):
        if handle is not stalled:
            return has_ended(agent, handle)
        if proceed.is_set() and len(stalled) == 3:
            stalled.append(start_read(agent, *stalled))
        return proceed.is_set() and len(stalled) == 4 and has_ended(agent, stalled[3])

    monkeypatch.setattr(Agent, "start_read", stall)
    monkeypatch.setattr(Agent, "has_ended", poll)
    return started, proceed


@pytest.mark.parametrize("fate", ["lost", "late"])
@pytest.mark.parametrize("message", MESSAGES[:-1])
def test_a_cancel_at_any_step_frees_both_sides(run, reference, message, fate):
    async def scenario(rig):
        rig.copies = dict.fromkeys(MESSAGES[MESSAGES.index(message) :], 0)
        with rig.open(PROMPT):
            await rig.until(lambda: rig.withheld and rig.rank("decode").pages_held)
        await rig.until_no_page_is_held()
        rig.copies = {}
        if fate == "late":
            for deliver in rig.withheld:
                deliver()
        await rig.serve(reference, PROMPT)

    run(scenario)


def test_a_cancel_during_the_read_of_the_guard_word_frees_both_sides(run, reference):
    async def scenario(rig):
        rig.stalls_guard_reads = True
        with rig.open(PROMPT):
            await rig.until(lambda: rig.stalled)
        await rig.until(lambda: not rig.rank("prefill").pages_held)
        rig.resume_guard_reads()
        await rig.until_no_page_is_held()
        assert not rig.rank("decode").pages_cached
        await rig.serve(reference, PROMPT)

    run(scenario)


@pytest.mark.parametrize("fate", ["lost", "late"])
def test_nothing_waits_for_the_release(run, reference, fate):
    async def scenario(rig):
        rig.copies = {"release": 0}
        assert (await rig.serve(reference, PROMPT)).prefill_replica == "prefill/0"
        await rig.until_no_page_is_held()
        if fate == "late":
            rig.withheld[0]()
        assert (await rig.serve(reference, OTHER_PROMPT)).prefill_replica == "prefill/0"

    run(scenario)


def test_a_cancel_before_the_first_chunk_frees_prefill(run, reference):
    async def scenario(rig):
        for _ in range(20):
            with rig.open(PROMPT):
                await asyncio.sleep(0)
        await rig.serve(reference, OTHER_PROMPT)

    run(scenario)


@pytest.mark.parametrize("message", MESSAGES)
def test_a_repeated_message_changes_nothing(run, reference, message):
    async def scenario(rig):
        rig.copies = {message: 2}
        route = await rig.serve(reference, PROMPT)
        assert route.kv_transfer_bytes > 0
        assert rig.rank("decode").prefill_tokens == 0

    run(scenario)


def test_a_lost_offer_is_noticed_and_the_prompt_is_computed_again(run, reference):
    async def scenario(rig):
        rig.copies = {"offer": 0}
        await rig.serve(reference, PROMPT)
        assert rig.rank("decode").prefill_tokens > 0

    run(scenario)


def test_pages_are_not_reused_while_a_cancelled_read_may_write_them(run, reference, stalled_read):
    started, proceed = stalled_read

    async def scenario(rig):
        with rig.open(PROMPT):
            await rig.until(started.is_set)
        await rig.until(lambda: not rig.rank("prefill").pages_held)
        await rig.serve(reference, OTHER_PROMPT)
        assert rig.rank("decode").pages_held == 6

        proceed.set()
        await rig.until_no_page_is_held()
        route = await rig.serve(reference, OTHER_PROMPT)  # from the pages that were cached during the stall
        assert route.kv_transfer_bytes < rig.rank("decode").kv_transfer_bytes / 8

    run(scenario)


def test_pages_that_prefill_reused_during_the_read_are_never_computed_from(run, reference, stalled_read):
    started, proceed = stalled_read

    async def scenario(rig):
        with rig.open(PROMPT) as stream:
            await rig.until(lambda: started.is_set() and rig.rank("prefill").generated_tokens)
            rig.prefill.engine.cancel(stream.request.attempt.id)
            await rig.until(lambda: not rig.rank("prefill").pages_held)
            rig.prefill.engine._replica.runner.pool.memory.fill_(0x3F)
            proceed.set()
            await rig.check_output(reference, PROMPT, stream)
        assert rig.rank("decode").prefill_tokens == len(PROMPT) + 1

    run(scenario)


def test_a_failed_read_falls_back_to_computing_on_decode(run, reference, monkeypatch):
    def fail(*arguments):
        raise ConnectionError("the peer is gone")

    monkeypatch.setattr(Agent, "start_read", fail)

    async def scenario(rig):
        route = await rig.serve(reference, PROMPT)
        assert (route.prefill_replica, route.kv_transfer_bytes) == ("decode/0", 0)

    run(scenario)


def test_prefill_frees_a_hundred_requests_that_decode_refuses(run):
    async def refused(rig, seed):
        refusal = pytest.raises(RequestError, match="do not fit this replica's context")
        with rig.open(random_prompt(14, seed), max_tokens=50) as stream, refusal:
            _ = [delta async for delta in stream]

    async def scenario(rig):
        await asyncio.gather(*(refused(rig, seed) for seed in range(100)))
        assert rig.rank("prefill").prefill_tokens > 100 * 8

    run(scenario, limits=replace(LIMITS, max_context=32))


@pytest.mark.parametrize("family", ["granite", "deepseek_v3"])
def test_an_fp8_cache_crosses_with_its_scales(tiny, family):
    async def main():
        async with empty_rig() as rig:
            settings = settings_for(
                tiny(family), replace(LIMITS, prefix_caching=False), fp8=Fp8Options(cache=True)
            )
            prefill, decode = (rig.own(Side(name, rig, settings)) for name in ("prefill", "decode"))
            outputs = []
            for groups in ([decode], [prefill, decode]):
                await rig.show(*groups)
                with rig.open(PROMPT) as stream:
                    outputs.append(await rig.read(stream))
            assert outputs[0] == outputs[1]
            config = CONFIGS[family]
            if family == "granite":
                head_size = config["hidden_size"] // config["num_attention_heads"]
                layer_bytes = config["num_key_value_heads"] * (2 * head_size + 16)
            else:
                layer_bytes = config["kv_lora_rank"] + 2 * config["qk_rope_head_dim"] + 16
            assert stream.request.route.kv_transfer_bytes == 48 * config["num_hidden_layers"] * layer_bytes

    asyncio.run(main())


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"dtype": "bfloat16"}, "dtype: float32 and bfloat16"),
        ({"limits": replace(LIMITS, page_size=16)}, "page_size: 8 and 16"),
        ({"fp8": Fp8Options(cache=True)}, "cache.dtype: auto and fp8"),
        ({"commit": "b"}, "revision: None and b"),
    ],
)
def test_decode_refuses_state_of_another_format(run, tiny, monkeypatch, changes, difference):
    if "commit" in changes:
        changes = {"location": Location(str(tiny("granite")), changes["commit"])}
        monkeypatch.setattr(rank_weights, "fetch_weights", lambda location: tiny("granite"))

    async def scenario(rig):
        with pytest.raises(RequestError, match=f"differ in {difference}"):
            await rig.generate(PROMPT)
        assert rig.rank("decode").kv_transfer_bytes == 0

    run(scenario, **changes)


def test_a_stalled_read_is_given_up_and_its_pages_are_quarantined(run, reference, stalled_read):
    _, proceed = stalled_read

    async def scenario(rig):
        route = await rig.serve(reference, PROMPT)
        assert route.prefill_replica == "decode/0"
        await rig.until(lambda: (rig.rank("decode").pages_held, rig.rank("decode").running) == (6, 0))
        assert not (await rig.serve(reference, OTHER_PROMPT)).kv_transfer_bytes
        proceed.set()
        await rig.until_no_page_is_held()
        rig.decode.engine._receiver._timeout = 60
        assert (await rig.serve(reference, random_prompt(30))).kv_transfer_bytes

    run(scenario, transfer_timeout=0.2)


def test_a_guard_word_that_never_comes_is_given_up(run, reference):
    async def scenario(rig):
        rig.stalls_guard_reads = True
        assert (await rig.serve(reference, PROMPT)).prefill_replica == "decode/0"
        rig.resume_guard_reads()

    run(scenario, transfer_timeout=0.2)


@pytest.mark.parametrize("length", [15, 16, 17])
def test_a_prompt_at_a_page_edge_crosses_between_pools_of_different_sizes(tiny, reference, length):
    async def main():
        async with empty_rig() as rig:
            sides = [
                Side(name, rig, settings_for(tiny("granite")), pages)
                for name, pages in [("prefill", 4), ("decode", 7)]
            ]
            await rig.show(*map(rig.own, sides), remote_prefill="always")
            for seed in range(3):
                assert (await rig.serve(reference, random_prompt(length, seed))).kv_transfer_bytes

    asyncio.run(main())


def test_what_a_router_holds_is_freed_when_its_stream_ends(run):
    async def scenario(rig):
        rig.copies = {"last offer": 0}
        with rig.open(PROMPT):
            await rig.until(lambda: rig.withheld and rig.rank("decode").pages_held)
            assert rig.rank("prefill").pages_held == rig.rank("decode").pages_held == 6
            await rig.show()  # a group that leaves the view is sent no cancel
        await rig.show(rig.prefill, rig.decode)

    run(scenario)
