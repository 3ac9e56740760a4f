"""Real engines in every layout, with NIXL between them, give the answers of transformers in one process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from crossfeed.core.layout import Layout
from crossfeed.core.scheduler import SchedulerLimits
from tests.support.cases import cases_for
from tests.support.tiny import CONFIGS
from tests.workers.ranks import Group
from tests.workers.rig import empty_rig, settings_for

PAGE_SIZE, PAGES = 128, 12
LAYOUTS = {
    "data 2": Layout(replicas=2),
    "data 4": Layout(replicas=4),
    "tensor 2": Layout(tensor=2),
    "tensor 2 x data 2": Layout(replicas=2, tensor=2),
    "pipeline 2": Layout(pipeline=2),
}


def limits_for(family):
    interval = 4096 if family == "deepseek_v4" else None
    return SchedulerLimits(PAGE_SIZE, 512, max_running=4, max_step_tokens=100, snapshot_interval=interval)


def start(rig, settings, prefill, decode):
    groups = [
        rig.own(Group(name, settings, layout)) for name, layout in (("prefill", prefill), ("decode", decode))
    ]
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda group: group.start(PAGES, overlap=True), groups))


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


@pytest.mark.parametrize(
    "pair",
    [("tensor 2", "data 2"), ("pipeline 2", "tensor 2 x data 2"), ("data 4", "pipeline 2")],
    ids=" and ".join,
)
@pytest.mark.parametrize("family", CONFIGS)
def test_each_layout_prefills_for_the_other(tiny, oracle, family, pair):
    cases = cases_for(oracle(family))

    async def main():
        async with empty_rig() as rig:
            groups = start(rig, settings_for(tiny(family), limits_for(family)), *map(LAYOUTS.get, pair))
            assert groups[0].started.transfer_format == groups[1].started.transfer_format
            await check_both_ways(rig, cases, *groups)

    asyncio.run(main())
