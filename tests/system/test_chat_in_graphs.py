"""Multi-turn chat and grammars on a two-rank decode group, whose steps stay in CUDA graphs."""

import asyncio
from dataclasses import replace

import pytest

from crossfeed.cluster.router.metrics import REGISTRY
from crossfeed.core.layout import Layout
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.models.checkpoint import Location
from tests.support.drafts import eager, speculating
from tests.support.one_process import pad_before_chunks
from tests.support.tiny import random_prompt
from tests.workers.options import check_code, check_prompt_logprobs, with_byte_tokenizer
from tests.workers.ranks import Group
from tests.workers.rig import empty_rig, settings_for

LIMITS = SchedulerLimits(page_size=16, max_context=512, max_running=8, max_step_tokens=128)
CHATS, TURNS = 4, 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_follow_up_turns_run_on_decode_in_graphs(tiny, oracle, device):
    """On the CPU, graphs are imitated."""
    settings, judge = settings_for(tiny("granite"), LIMITS, platform=device), oracle("granite")

    async def chat(rig, seed):
        history = random_prompt(60, seed)
        for turn in range(TURNS):
            history += random_prompt(5 + 11 * (seed + turn) % 40, seed)
            with rig.open(history) as stream:
                tokens, logprobs = await rig.read(stream)
            judge.check_greedy(history, tokens, logprobs)
            history += tokens

    async def main():
        async with empty_rig() as rig:
            groups = [Group("prefill", settings, Layout()), Group("decode", settings, Layout(dp_size=2))]
            starts = [asyncio.to_thread(rig.own(group).start, 128, device == "cpu") for group in groups]
            await rig.show(*await asyncio.gather(*starts), local_prefill_tokens=64)
            await asyncio.gather(*(chat(rig, seed) for seed in range(CHATS)))
            await rig.until_no_page_is_held()
            return rig.ranks("decode")

    def counted():
        labels = {"role": "decode", "mode": "graph"}
        return REGISTRY.get_sample_value("crossfeed_steps_total", labels) or 0

    before, ranks = counted(), asyncio.run(main())
    assert counted() - before == sum(rank.graph_steps for rank in ranks)
    assert all(rank.kv_transfer_bytes and rank.prefill_tokens for rank in ranks)
    assert all(rank.graph_steps > TURNS and rank.eager_steps == 0 for rank in ranks)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("method", [None, "eagle3"])
@pytest.mark.parametrize("layout", [Layout(dp_size=2), Layout(tp_size=2)], ids=["dp", "tp"])
def test_grammars_and_prompt_logprobs_stay_in_graphs(tiny, oracle, tmp_path, layout, method, padded, device):
    folder, judge = with_byte_tokenizer(tiny("granite"), tmp_path), oracle("granite")
    settings = settings_for(folder, LIMITS, platform=device)
    if method:
        draft = Location(str(speculating(folder, method, tmp_path)[1]), None)
        settings = settings_for(
            folder, replace(LIMITS, speculation=eager(method)), platform=device, draft=draft
        )

    async def main():
        async with empty_rig() as rig:
            group = rig.own(Group("decode", settings, layout))
            if padded:
                group.ask_all("apply", pad_before_chunks)
            await rig.show(group.start(128, device == "cpu"))
            await asyncio.gather(
                *(check_code(rig, judge, random_prompt(length)) for length in (5, 25, 50)),
                check_prompt_logprobs(rig, judge, random_prompt(15, seed=1), top=2),
            )
            await rig.until_no_page_is_held()
            return rig.ranks("decode")

    ranks = asyncio.run(main())
    assert any(rank.graph_steps for rank in ranks) and not any(rank.eager_steps for rank in ranks)
    assert any(rank.draft_tokens for rank in ranks) == bool(method)


def test_prompts_wait_for_a_full_prefill_while_decodes_graphs_end_at_a_decode_batch(tiny, oracle):
    """Graphs are imitated, and end there since no larger bucket fits decode's steps."""
    limits = {"prefill": replace(LIMITS, max_running=1), "decode": replace(LIMITS, max_step_tokens=32)}

    async def main():
        async with empty_rig() as rig:
            groups = [
                rig.own(Group(role, settings_for(tiny("granite"), limits[role]), Layout())) for role in limits
            ]
            await rig.show(*(group.start(128, imitate_gpu=True) for group in groups))
            await asyncio.gather(
                *(rig.serve(oracle("granite"), random_prompt(40, seed)) for seed in range(8))
            )
            await rig.until_no_page_is_held()
            return rig.rank("decode"), rig.dispatcher.status().groups

    decode, groups = asyncio.run(main())
    assert decode.graph_steps and not decode.eager_steps and not decode.prefill_tokens
    assert [group.only_prompts_in_graphs for group in groups] == [False, True]
