"""A cluster whose prefill group deals each step's tokens out to its ranks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cases import cases_for
from tests.support.serving import serving, wait_for
from tests.system.test_families import PAGE_SIZE, check


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cp_ranks_prefill_for_decode_and_then_decode_themselves(tiny, oracle, device):
    cases = cases_for(oracle("deepseek_v32"))
    with serving(
        tiny("deepseek_v32"),
        *("--device", device, "--prefill", "1x2", "--decode", "1x1"),
        prefill__context_parallel=2,
        router__local_prefill_tokens=0,
        speculation__method="ngram",
        cache__page_size=PAGE_SIZE,
        cache__max_tokens=4096,
        limits__max_step_tokens=45,
        limits__max_running=4,
    ) as server:
        client = server.client
        assert {group.name: group.context_parallel for group in client.status().groups} == {
            "prefill-0": 2,
            "decode-0": 1,
        }
        assert check(server, cases.long).route.kv_transfer_bytes

        client.wait_until_settled(client.switch("prefill-0", "decode"))
        client.wait_until_settled(client.switch("decode-0", "prefill"))
        wait_for(lambda: check(server, cases.short).route.decode_replica == "prefill-0/0")
        with ThreadPoolExecutor() as pool:
            summaries = pool.map(
                lambda case: check(server, case), [cases.medium, cases.long_fork, cases.short]
            )
        assert {summary.route.decode_replica for summary in summaries} == {"prefill-0/0"}
