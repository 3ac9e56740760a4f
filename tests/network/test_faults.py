"""Ranks are killed, frozen and cut off while some requests are before their transfer, some in it and some past it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import zip_longest

import psutil
import pytest

from crossfeed.workers.transfer.agent import PROBE_BYTES
from tests.network.machines import HUB, Machine, bridge
from tests.support.marks import exhaustive
from tests.support.parts import Cluster, Head, Node
from tests.support.serving import wait_for
from tests.support.tiny import random_prompt
from tests.support.workload import kinds_of_request, outcome_of, write_byte_checkpoint

SHORT_PROMPT, LONG_PROMPT = random_prompt(12), random_prompt(200, seed=1)
TRANSPORTS = {"shared memory": {}, "tcp": {"UCX_TLS": "tcp"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_byte_checkpoint(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module", params=TRANSPORTS)
def cluster(request, folder):
    """Each node has room for one rank, so the decode group spans two."""
    deployment = {
        "model": str(folder),
        "device": "cpu",
        "cache": {"page_size": 8, "max_tokens": 8192, "prefix_caching": False},
        "limits": {"max_step_tokens": 8},
        "decode": {"ranks": 2},
        "router": {"remote_prefill": "always"},
        "failures": {"max_backoff": "0s"},
        "placement": {"devices_per_rank": 1},
    }
    with ExitStack() as stack:
        stack.enter_context(bridge())
        head = stack.enter_context(Head(HUB, cpus=0))
        machines = [stack.enter_context(Machine(number)) for number in range(2, 6)]
        for machine in machines:  # one by one, since a raylet gives its agents only seconds to start
            node = Node(
                f"--address={head.address}",
                host=machine.address,
                enter=machine.enter,
                env=TRANSPORTS[request.param],
            )
            stack.enter_context(node).wait_until_started()
        cluster = stack.enter_context(Cluster(head, deployment)).start()
        cluster.machines, cluster.transport = (
            {machine.address: machine for machine in machines},
            request.param,
        )
        cluster.early = [(SHORT_PROMPT, kind) for kind in kinds_of_request(folder, max_tokens=90)]
        cluster.late = [(LONG_PROMPT, kind) for kind in kinds_of_request(folder, max_tokens=8)]
        streams = [cluster.client.stream(prompt, **kind) for prompt, kind in cluster.early + cluster.late]
        cluster.undisturbed = [outcome_of(stream) for stream in streams]
        yield cluster


def test_a_group_spans_two_machines_and_kv_comes_from_a_third(cluster, oracle):
    (prefill,), (decode,) = cluster.groups("prefill"), cluster.groups("decode")
    hosts = [rank.host for rank in (*prefill.ranks, *decode.ranks)]
    assert len(set(hosts)) == 3
    before = [cluster.machines[host].received_bytes() for host in hosts[1:]]

    output = cluster.client.generate(LONG_PROMPT, max_tokens=2, temperature=0, logprobs=0)

    oracle("granite").check_answer(LONG_PROMPT, output)
    arrived = max(
        cluster.machines[host].received_bytes() - old for host, old in zip(hosts[1:], before, strict=True)
    )
    assert output.summary.route.kv_transfer_bytes > 0
    assert cluster.transport != "tcp" or arrived > output.summary.route.kv_transfer_bytes


def test_the_link_is_timed_on_its_own_transport_and_warned_of_only_below_slow_link(cluster):
    def link():
        status = cluster.client.status()
        pair = [link for link in status.links if (link.source, link.destination) == names]
        return pair and (*pair, [warning for warning in status.warnings if " to ".join(names) in warning])

    (prefill,), (decode,) = cluster.groups("prefill"), cluster.groups("decode")
    names = prefill.name, decode.name
    speed = wait_for(link)[0].bytes_per_second
    received = [cluster.machines[rank.host].received_bytes() for rank in decode.ranks]
    assert cluster.transport != "tcp" or min(received) > PROBE_BYTES
    for threshold, slow in ((2 * speed, True), (speed / 2, False)):
        cluster.client.wait_until_settled(cluster.apply(failures={"slow_link": f"{threshold / 1e6:f} MB/s"}))
        measured, warnings = link()
        assert (measured.bytes_per_second, measured.slow) == (speed, slow)
        assert ["UCX may be using TCP" in warning for warning in warnings] == [True] * slow


def test_a_group_that_shares_experts_switches_role_and_back_in_the_middle_of_its_streams(cluster):
    def pids():
        return {group.name: [rank.pid for rank in group.ranks] for group in cluster.groups()}

    client, before = cluster.client, pids()
    (narrow,), (wide,) = cluster.groups("prefill"), cluster.groups("decode")
    client.wait_until_settled(
        cluster.apply(router={"remote_prefill": "auto"})
    )  # so prefill may be left empty
    for decode, prefill in ((narrow, wide), (wide, narrow)):
        streams = [client.stream(prompt, **kind) for prompt, kind in cluster.early]
        beginnings = [[next(stream), next(stream)] for stream in streams]
        client.wait_until_settled(client.switch(decode.name, "decode"))
        client.wait_until_settled(client.switch(prefill.name, "prefill"))

        (switched,) = cluster.groups("prefill")
        assert [rank.role for rank in switched.ranks] == ["prefill"] * len(prefill.ranks)
        streams += [client.stream(prompt, **kind) for prompt, kind in cluster.late]
        chunks = [[*first, *rest] for first, rest in zip_longest(beginnings, streams, fillvalue=[])]
        assert [outcome_of(each) for each in chunks] == cluster.undisturbed
        route = chunks[-1][-1].summary.route
        assert route.prefill_replica.startswith(prefill.name) and route.kv_transfer_bytes
    client.wait_until_settled(cluster.apply(router={"remote_prefill": "always"}))
    assert pids() == before


@pytest.mark.parametrize(
    ("fault", "target"),
    [
        ("kill", "prefill"),
        exhaustive("kill", "decode"),
        ("kill", "one decode rank"),
        exhaustive("freeze", "prefill"),
        exhaustive("freeze", "decode"),
        ("freeze", "one decode rank"),
        ("partition", "prefill"),
        exhaustive("partition", "decode"),
        exhaustive("partition", "one decode rank"),
    ],
)
def test_every_stream_ends_as_if_nothing_had_happened(cluster, fault, target):
    client, failed = cluster.client, cluster.wait_until_settled().controller.failed_groups
    (group,) = cluster.groups("prefill" if target == "prefill" else "decode")
    victims = group.ranks[1:] if target == "one decode rank" else group.ranks

    def total(role, counter):
        return sum(getattr(rank, counter) for group in cluster.groups(role) for rank in group.ranks)

    # Prefill is quick, and must still have a queue when a starved test gets to the fault.
    early, repeats = len(cluster.early), 4 if target == "prefill" else 1
    late = cluster.late * repeats
    streams = [client.stream(prompt, timeout=240, **kind) for prompt, kind in cluster.early]
    beginnings = [[next(stream), next(stream)] for stream in streams] + [[] for _ in late]
    moved, computed = total("decode", "kv_transfer_bytes"), total("prefill", "prefill_tokens")
    streams += [client.stream(prompt, timeout=240, **kind) for prompt, kind in late]
    wait_for(
        lambda: (
            total("decode", "kv_transfer_bytes") > moved and total("prefill", "prefill_tokens") > computed
        ),
        what="a transfer to begin",
    )
    try:
        for rank in victims:
            os.kill(rank.pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        if fault == "partition":  # the ranks stand still only while the cut, which is slow, is made
            for rank in victims:
                cluster.machines[rank.host].cut_off()
                os.kill(rank.pid, signal.SIGCONT)
        failures = wait_for(
            lambda: (status := client.status().controller).failed_groups > failed and status.failures
        )
    finally:
        for rank in victims:
            cluster.machines[rank.host].reconnect()

    with ThreadPoolExecutor(len(streams)) as pool:
        chunks = list(pool.map(lambda first, rest: [*first, *rest], beginnings, streams))
    undisturbed = cluster.undisturbed[:early] + cluster.undisturbed[early:] * repeats
    assert [outcome_of(each) for each in chunks] == undisturbed
    failovers = [each[-1].summary.route.failovers for each in chunks]
    assert all(failovers[-3:] if target == "prefill" else failovers[:early]), failovers
    assert any(f"of {group.name} (pid {rank.pid} on {rank.host}" in failures[-1] for rank in victims), (
        failures[-1]
    )
    assert cluster.wait_until_settled().controller.failed_groups == failed + 1
    cluster.wait_until_idle()
    # Whether the group goes on depends on its node's earlier failures, and on when the partition heals.
    serving = {rank.pid for each in cluster.groups() for rank in each.ranks}
    old = [rank.pid for rank in group.ranks if rank in victims or rank.pid not in serving]
    wait_for(lambda: not any(map(psutil.pid_exists, old)), what="the old ranks to end")
