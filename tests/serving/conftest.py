"""Whole clusters on tiny checkpoints, with pages, steps and pools so small that every path is taken."""

from typing import NamedTuple

import pytest

from tests.support.marks import exhaustive
from tests.support.oracle import Oracle
from tests.support.serving import Server, serving

PAGE_SIZE = 8
GREEDY = {"temperature": 0, "logprobs": 0}
CRAMPED = {
    "cache__page_size": PAGE_SIZE,
    "cache__max_tokens": 384,
    "limits__max_step_tokens": 20,
    "limits__max_running": 6,
}


class Cluster(NamedTuple):
    server: Server
    oracle: Oracle
    split: bool


LAYOUTS = [
    ("granite", "cpu", "0", "1x1"),
    exhaustive(("granite", "cpu", "1x1", "1x2")),
    ("granite", "cpu", "1x2", "1x2"),
    pytest.param(("granite", "cuda", "1x2", "1x2"), marks=pytest.mark.gpu),
    pytest.param(("llama", "cuda", "1x1", "1x1"), marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=LAYOUTS, ids="-".join)
def running_cluster(request, tiny, oracle):
    name, device, prefill, decode = request.param
    policy = "auto" if prefill == "0" else "always"
    with serving(
        tiny(name),
        "--device",
        device,
        "--prefill",
        prefill,
        "--decode",
        decode,
        router__remote_prefill=policy,
        **CRAMPED,
    ) as server:
        yield Cluster(server, oracle(name), split=prefill != "0")


@pytest.fixture
def cluster(running_cluster):
    """After each test, no page may be held."""
    yield running_cluster
    running_cluster.server.wait_until_idle()
    for rank in running_cluster.server.ranks():
        assert rank.pages_cached + rank.pages_free == CRAMPED["cache__max_tokens"] // PAGE_SIZE
