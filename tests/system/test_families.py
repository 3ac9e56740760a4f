"""Every family through prefill 1x2, NIXL and decode 1x2."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Role
from tests.serving.conftest import GREEDY
from tests.support.cases import cases_for, clear_case
from tests.support.serving import serving
from tests.support.tiny import CONFIGS, RELATIVES
from tests.workers.ranks import Group
from tests.workers.rig import empty_rig

PAGE_SIZE, PAGES = 128, 4
FAMILIES = [name for name in CONFIGS if name not in ("granite", "llama")]  # those serve the other tests here
ON_RAY = ["deepseek_v4"]  # the rest are spared its start, which takes most of the time


def check(server, case):
    answer = server.client.generate(case.prompt, max_tokens=len(case.answer), ignore_eos=True, **GREEDY)
    case.check(answer.token_ids, [entry.chosen.logprob for entry in answer.logprobs])
    return answer.summary


def growing_case(judge):
    """Two of these start on two pages each, and cannot both grow to three, even if they share the first."""
    return clear_case(judge, length=2 * PAGE_SIZE - 10, new_tokens=50)


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in ON_RAY),
        *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in FAMILIES),
    ],
)
def test_a_split_cluster_gives_transformers_answers(tiny, oracle, family, device):
    cases, growing = cases_for(oracle(family)), growing_case(oracle(family))
    with serving(
        tiny(family),
        *("--device", device, "--prefill", "1x2", "--decode", "1x2"),
        router__remote_prefill="always",
        cache__page_size=PAGE_SIZE,
        cache__max_tokens=PAGES * PAGE_SIZE,
        limits__max_step_tokens=45,
        limits__max_running=4,
    ) as server:
        cold = check(server, cases.long)
        assert (cold.usage.cached_tokens, server.total("prefill", "prefill_tokens")) == (0, 250)

        for fork in (cases.brief_fork, cases.long_fork):
            warm = check(server, fork)
            assert warm.usage.cached_tokens == PAGE_SIZE
            assert 0 < warm.route.kv_transfer_bytes < cold.route.kv_transfer_bytes

        for case in (cases.long.advanced(6), cases.short):  # one ends at a page's edge
            check(server, case)
        assert server.total("decode", "prefill_tokens") == 0

        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda case: check(server, case), [growing] * 4))
        server.wait_until_idle()
        assert server.total("decode", "preemptions") > 0


@asynccontextmanager
async def split_engines(folder, page_size, step_tokens):
    """Yields the rig, and a function that sums a counter over a role's ranks once they are idle."""
    spec = resolve_spec(
        Deployment(
            model=str(folder),
            cache={"page_size": page_size, "max_tokens": PAGES * page_size},
            limits={"max_step_tokens": step_tokens, "max_running": 4},
            failures={"transfer_timeout": "120s"},
        )
    )
    async with empty_rig() as rig:

        async def total(role, counter):
            await rig.until_no_page_is_held()
            return sum(getattr(rank, counter) for rank in rig.ranks(role))

        groups = [Group(role, spec.worker_settings(role, "cpu"), Layout(2)) for role in Role]
        await rig.show(*[rig.own(group).start(PAGES) for group in groups], remote_prefill="always")
        yield rig, total


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ON_RAY])
def test_split_engines_give_transformers_answers(tiny, oracle, family):
    cases, growing = cases_for(oracle(family)), growing_case(oracle(family))

    async def main():
        async with split_engines(tiny(family), PAGE_SIZE, step_tokens=45) as (rig, total):
            (cold,) = await rig.check_cases(cases.long)

            for fork in (cases.brief_fork, cases.long_fork):
                (warm,) = await rig.check_cases(fork)
                assert 0 < warm.kv_transfer_bytes < cold.kv_transfer_bytes
            assert await total("prefill", "prefill_tokens") == 250 + (133 - PAGE_SIZE) + (251 - PAGE_SIZE)

            for case in (cases.long.advanced(6), cases.short):  # one ends at a page's edge
                await rig.check_cases(case)
            assert await total("decode", "prefill_tokens") == 0

            await rig.check_cases(*[growing] * 4)
            assert await total("decode", "preemptions") > 0

    asyncio.run(main())


@pytest.mark.parametrize("family", RELATIVES)
def test_split_engines_give_a_relatives_answers(tiny, oracle, family):
    page_size = 16
    first, growing = (
        clear_case(oracle(family), 45, 5),
        clear_case(oracle(family), page_size - 1, page_size + 5),
    )
    fork = clear_case(oracle(family), 40, 5, prefix=first.prompt[:35])

    async def main():
        async with split_engines(tiny(family), page_size, step_tokens=19) as (rig, total):
            (cold,), (warm,) = await rig.check_cases(first), await rig.check_cases(fork)
            assert 0 < warm.kv_transfer_bytes < cold.kv_transfer_bytes
            assert await total("prefill", "prefill_tokens") == 45 + (40 - 2 * page_size)
            assert await total("decode", "prefill_tokens") == 0

            await rig.check_cases(*[growing] * 4)
            assert await total("decode", "preemptions") > 0

    asyncio.run(main())
