"""Answers are transformers' after a trip through host memory or from a peer, on every rank of a replica."""

import asyncio
import json
import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from crossfeed.core.kv_cache.cpu_offload import HostSize
from crossfeed.core.layout import Layout
from tests.support.cases import cases_for
from tests.support.drafts import eager, speculating
from tests.support.marks import exhaustive
from tests.support.serving import Server, serving, wait_for
from tests.support.tiny import random_prompt
from tests.system.test_engine_layouts import PAGE_SIZE, limits_for
from tests.system.test_families import check
from tests.workers.ranks import Group
from tests.workers.rig import empty_rig, settings_for

PAGES = 4
# Enough to push every page and all 16 snapshots off the device.
OTHERS = [random_prompt(PAGE_SIZE + 1, seed) for seed in range(1000, 1017)]


@pytest.mark.parametrize(
    ("family", "drafts", "first", "second"),
    [
        ("granite", None, Layout(tp_size=2), Layout(pp_size=2)),
        ("deepseek_v32", None, Layout(), Layout(cp_size=2)),
        exhaustive("minimax_m3", None, Layout(pp_size=2), Layout()),
        exhaustive("deepseek_v4", None, Layout(tp_size=2, pp_size=2), Layout(pp_size=2)),
        ("deepseek_v4", "mtp", Layout(), Layout()),
    ],
)
def test_a_prefix_returns_from_host_memory_and_is_lent_to_another_layout(
    tiny, oracle, tmp_path, family, drafts, first, second
):
    cases, folder, limits = cases_for(oracle(family)), tiny(family), limits_for(family)
    if drafts:
        folder, limits = speculating(folder, drafts, tmp_path)[0], replace(limits, speculation=eager(drafts))
    settings = settings_for(folder, limits, host_tier=HostSize(64, 64))

    async def serve_others(rig):
        for prompt in OTHERS[: len(OTHERS) if family == "deepseek_v4" else PAGES]:
            await rig.generate(prompt, 1)

    async def main():
        async with empty_rig() as rig:
            groups = [rig.own(Group("decode", settings, first)), rig.own(Group("prefill", settings, second))]
            with ThreadPoolExecutor() as threads:
                decode, prefill = threads.map(lambda group: group.start(PAGES), groups)
            await rig.show(decode)
            await rig.check_cases(cases.long)
            await serve_others(rig)
            await rig.check_cases(cases.brief_fork)
            assert rig.rank("decode").tokens_from_host == PAGE_SIZE

            await serve_others(rig)
            await rig.show(prefill, decode, remote_prefill="always", peer_pull="always")
            await rig.check_cases(cases.brief_fork)
            fetcher = rig.rank("prefill")
            assert (fetcher.tokens_from_peers, fetcher.prefill_tokens) == (PAGE_SIZE, 5)

    asyncio.run(main())


def test_a_prompt_is_computed_when_its_prefix_peer_dies(tiny, oracle):
    case, settings = cases_for(oracle("granite")).long, settings_for(tiny("granite"), limits_for("granite"))

    async def main():
        async with empty_rig() as rig:
            groups = [
                rig.own(Group(name, settings, Layout())) for name in ("decode-0", "prefill", "decode-1")
            ]
            peer, prefill, spare = (group.start(PAGES) for group in groups)
            await rig.show(peer)
            await rig.check_cases(case)
            peer.ask(0, "apply", die_before_offering)
            await rig.show(peer, prefill, spare, remote_prefill="always", peer_pull="always")
            with rig.open(case.prompt, len(case.answer)) as stream:
                case.check(*await rig.read(stream))
            assert stream.request.failovers == 1
            assert (rig.rank("prefill").tokens_from_peers, rig.rank("prefill").prefill_tokens) == (0, 250)
            await rig.show(prefill, spare)

    asyncio.run(main())


def die_before_offering(rank):
    """Once it has been asked for the prefix, and the fetcher has set pages aside."""
    assert rank._loop._sender._offer
    rank._loop._sender._offer = lambda *_, **__: os._exit(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cluster_keeps_v4s_state_in_host_memory_and_serves_it_to_a_peer(tiny, oracle, tmp_path, device):
    cases = cases_for(oracle("deepseek_v4"))
    deployment = {
        "model": str(tiny("deepseek_v4")),
        "device": device,
        "limits": {"max_running": 4},
        "cache": {"max_tokens": PAGES * PAGE_SIZE, "host_memory": "256 MiB"},
        "router": {"remote_prefill": "never"},
        "failures": {"timeout": "60s"},
    }
    (file := tmp_path / "deployment.yaml").write_text(json.dumps(deployment))
    with serving(deployment["model"], "-f", file) as server:

        def serve_others():
            for prompt in OTHERS:
                server.client.generate(prompt, max_tokens=1)

        def route(**settings):
            server.client.wait_until_settled(
                server.client.apply(json.dumps(deployment | {"router": settings}))
            )

        check(server, cases.long)
        serve_others()
        assert check(server, cases.brief_fork).usage.cached_tokens == PAGE_SIZE
        assert server.total("decode", "tokens_from_host") == PAGE_SIZE

        serve_others()
        # Long enough for `auto`, given the link that the controller has measured.
        wait_for(lambda: server.client.status().links, what="a test transfer")
        longer = random_prompt(3 * PAGE_SIZE + 1)
        computed = server.client.generate(longer, max_tokens=2, temperature=0)
        route(remote_prefill="always")
        assert server.client.generate(longer, max_tokens=2, temperature=0).token_ids == computed.token_ids
        assert server.total("prefill", "tokens_from_peers") == 3 * PAGE_SIZE

        route(remote_prefill="always", peer_pull="always")
        assert check(server, cases.long_fork).usage.cached_tokens == PAGE_SIZE
        assert server.total("prefill", "tokens_from_peers") == 4 * PAGE_SIZE

        server.wait_until_idle()
        wait_for(lambda: not server.total(None, "host_pages_held"), what="the copies to end")
        assert len({rank.host_pages_cached + rank.host_pages_free for rank in server.ranks()}) == 1
        with urllib.request.urlopen(f"{server.url}/metrics") as response:
            metrics = response.read().decode()
        from_host = server.total(None, "tokens_from_host")
        assert f'crossfeed_fetched_tokens_total{{source="host"}} {from_host}.0' in metrics
        assert f'crossfeed_fetched_tokens_total{{source="peer"}} {4 * PAGE_SIZE}.0' in metrics
        assert 'crossfeed_kv_host_pages{replica="decode-0/0",state="cached"}' in metrics


def test_more_host_memory_than_there_is_is_refused_before_loading(tiny):
    with Server(tiny("llama"), "--device=cpu", "--prefill=0", cache__host_memory="1000TB") as server:
        assert server.wait_for_exit(240) == 1
        assert "cache.host_memory is 931,322.57 GiB for each rank, and 1 rank" in server.log
        assert "loading weights" not in server.log
