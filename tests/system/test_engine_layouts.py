"""Real engines in every layout, with NIXL between them, give the answers of transformers in one process."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.workers.native.runner import warm_up
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from tests.support.cases import cases_for
from tests.support.marks import exhaustive
from tests.support.tiny import CONFIGS
from tests.workers.options import check_code, check_prompt_logprobs, with_byte_tokenizer
from tests.workers.ranks import Group
from tests.workers.rig import empty_rig, settings_for

PAGE_SIZE, PAGES = 128, 12
LAYOUTS = {
    "data 2": Layout(dp_size=2),
    "data 4": Layout(dp_size=4),
    "tensor 2": Layout(tp_size=2),
    "tensor 2 x data 2": Layout(dp_size=2, tp_size=2),
    "pipeline 2": Layout(pp_size=2),
    "context 2": Layout(cp_size=2),
}


def limits_for(family):
    interval = 4096 if family == "deepseek_v4" else None
    return SchedulerLimits(PAGE_SIZE, 512, max_running=4, max_step_tokens=100, snapshot_interval=interval)


def start(rig, settings, prefill, decode, imitate_gpu=False):
    groups = [
        rig.own(Group(name, settings, layout)) for name, layout in (("prefill", prefill), ("decode", decode))
    ]
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda group: group.start(PAGES, imitate_gpu), groups))


async def check_both_ways(rig, cases, first, second):
    """Each group prefills for the other, which has cached nothing of that prompt but a shared beginning."""
    await rig.show(first, second, remote_prefill="always")
    routes = await rig.check_cases(cases.long, cases.short)
    routes += await rig.check_cases(cases.brief_fork)
    await rig.until_no_page_is_held()
    await rig.show()
    first.name, second.name = second.name, first.name
    await rig.show(first, second, remote_prefill="always")
    routes += await rig.check_cases(cases.medium, cases.long_fork)
    assert all(route.kv_transfer_bytes for route in routes)


# The engine knows a family only by its kinds of state. tests/models has every family in every layout.
KINDS_OF_STATE = ["granite", "deepseek_v32", "deepseek_v4", "minimax_m3"]
LIKE_ANOTHER = ["deepseek_v2", "deepseek_v2_lite", "sarvam_mla", "sarvam_moe"]  # in their state


@pytest.mark.parametrize(
    ("family", "pair"),
    [
        *product([name for name in CONFIGS if name not in LIKE_ANOTHER], [("tensor 2", "data 2")]),
        *(exhaustive(family, ("tensor 2", "data 2")) for family in LIKE_ANOTHER),
        *product(KINDS_OF_STATE[::2], [("pipeline 2", "tensor 2 x data 2")]),
        *product(KINDS_OF_STATE[1::2], [("data 4", "pipeline 2")]),
        *(exhaustive(family, ("pipeline 2", "tensor 2 x data 2")) for family in KINDS_OF_STATE[1::2]),
        *(exhaustive(family, ("data 4", "pipeline 2")) for family in KINDS_OF_STATE[::2]),
        ("llama", ("data 4", "pipeline 2")),  # tests/models tries data 4 only on families with experts
    ],
    ids=lambda value: value if isinstance(value, str) else " and ".join(value),
)
def test_each_layout_prefills_for_the_other(tiny, oracle, family, pair):
    cases = cases_for(oracle(family))

    async def main():
        async with empty_rig() as rig:
            groups = start(rig, settings_for(tiny(family), limits_for(family)), *map(LAYOUTS.get, pair))
            assert groups[0].started.transfer_format == groups[1].started.transfer_format
            await check_both_ways(rig, cases, *groups)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("family", "pair"),
    [
        ("granite", (Layout(2, pp_size=2), Layout(2, tp_size=2))),
        ("deepseek_v4", (Layout(tp_size=2, pp_size=2), Layout(pp_size=3))),
        ("deepseek_v3", (Layout(cp_size=4), Layout(pp_size=2, cp_size=2))),
        ("deepseek_v32", (Layout(tp_size=2, cp_size=2), Layout(2, cp_size=2))),
    ],
)
def test_the_steps_of_a_gpu_with_every_option_and_a_rebalance_at_each(tiny, oracle, tmp_path, family, pair):
    """Graphs are imitated, so this checks what the ranks say to each other, not the device."""
    folder, judge = with_byte_tokenizer(tiny(family), tmp_path), oracle(family)
    cases = cases_for(judge)
    settings = settings_for(folder, limits_for(family))
    if family == "granite":
        settings = replace(settings, experts=ExpertOptions(redundant=4, rebalance_every=1))

    async def main():
        async with empty_rig() as rig:
            groups = start(rig, settings, *pair, imitate_gpu=True)
            await check_both_ways(rig, cases, *groups)
            await asyncio.gather(
                rig.check_cases(cases.long, cases.short),
                check_code(rig, judge, cases.short.prompt),
                check_prompt_logprobs(rig, judge, cases.medium.prompt, 3),
            )

    asyncio.run(main())


def test_an_idle_follower_sleeps_and_its_loss_fails_its_leader(tiny):
    group = Group("decode", settings_for(tiny("llama")), Layout(tp_size=2))
    try:
        follower = group.start(PAGES).processes[1]
        thread = group.ask(1, "apply", serving_thread)
        wait_until(lambda: sleeps(follower.pid, thread))
        follower.kill()
        wait_until(lambda: "rank 1 of this replica was lost" in group.ask(0, "apply", failure))
    finally:
        group.stop()


def failure(rank):
    return str(rank.failure)


def serving_thread(rank):
    return rank.thread.native_id


def sleeps(pid, thread):
    """It was not woken once in a fifth of a second."""
    status = Path(f"/proc/{pid}/task/{thread}/status")
    before = status.read_text()
    time.sleep(0.2)
    switches = [re.findall(r"ctxt_switches:\s+(\d+)", text) for text in (before, status.read_text())]
    return "sleeping" in before and switches[0] == switches[1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def compile_slowly(rank, slow, compiling):
    """Stands in for a back end that gives up on a peer: here it does so at once."""
    dummy_run, plans = DriverRunner.dummy_run, warm_up._plans

    def impatient(*arguments):
        assert not compiling.exists(), "a rank entered a step while another was not ready for it"
        dummy_run(*arguments)

    def delayed(stage):
        time.sleep(2 if compiling.exists() else 0)
        compiling.unlink(missing_ok=True)
        return plans(stage)

    DriverRunner.dummy_run, warm_up._plans = impatient, delayed if slow else plans


def test_a_group_waits_for_a_rank_that_is_slow_to_warm_up(tiny, oracle, tmp_path):
    (compiling := tmp_path / "compiling").touch()

    async def main():
        async with empty_rig() as rig:
            group = rig.own(Group("decode", settings_for(tiny("granite"), limits_for("granite")), Layout(2)))
            for rank in range(2):
                group.ask(rank, "apply", compile_slowly, rank == 1, compiling)
            await rig.show(group.start(PAGES, imitate_gpu=True))
            await rig.check_cases(cases_for(oracle("granite")).short)

    asyncio.run(main())
