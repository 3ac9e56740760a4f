"""Every family through prefill 1x2, NIXL and decode 1x2."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.conftest import GREEDY
from tests.support.cases import cases_for, clear_case
from tests.support.serving import serving
from tests.support.tiny import CONFIGS

PAGE_SIZE, PAGES = 128, 4
FAMILIES = [name for name in CONFIGS if name not in ("granite", "llama")]  # those serve the other tests here


def check(server, case):
    answer = server.client.generate(case.prompt, max_tokens=len(case.answer), ignore_eos=True, **GREEDY)
    case.check(answer.token_ids, [entry.chosen.logprob for entry in answer.logprobs])
    return answer.summary


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_split_cluster_gives_transformers_answers(tiny, oracle, family, device):
    cases = cases_for(oracle(family))
    # Two of these start on a page each, and cannot both grow to three.
    growing = clear_case(oracle(family), length=PAGE_SIZE - 1, new_tokens=PAGE_SIZE + 5)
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
