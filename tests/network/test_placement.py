"""Sixteen ranks on four nodes of four devices, beside a fifth node that a prefill rank partly uses."""

import os
import random
from contextlib import ExitStack
from pathlib import Path

import pytest

from crossfeed.core.layout import Layout
from tests.network.machines import HUB, Machine, bridge
from tests.support.parts import Cluster, Head, Node
from tests.support.tiny import random_prompt

LAYOUT = Layout(dp_size=8, pp_size=2)
BUS_IDS = ["0000:19:00.0", "0000:3b:00.0", "0000:9b:00.0", "0000:db:00.0"]


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_wide_group_lies_on_its_nodes_as_the_libraries_assume(tiny, oracle, tmp_path):
    deployment = {
        "model": str(tiny("granite")),
        "device": "cpu",
        "cache": {"page_size": 8, "max_tokens": 1024},
        "decode": {"ranks": LAYOUT.ranks, "pipeline_parallel": LAYOUT.pp_size},
        "experts": {"redundant": 4},  # so that 12 experts divide among 8 ranks
        "router": {"remote_prefill": "always"},
        "failures": {"timeout": "60s", "transfer_timeout": "60s"},
        "placement": {"devices_per_rank": 1},
    }
    python_path = [
        str(Path(__file__).parent / "shuffled_gpus"),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]

    def four_gpus(address):
        (tmp_path / address).mkdir()
        env = {
            "PYTHONPATH": os.pathsep.join(python_path),
            "PCI_DEVICES": str(tmp_path / address),
            "BUS_IDS": " ".join(random.Random(address).sample(BUS_IDS, 4)),
            "RAY_enable_worker_prestart": "0",
        }
        return {"host": address, "cpus": 4, "env": env}

    with ExitStack() as stack:
        stack.enter_context(bridge())
        head = stack.enter_context(Head(HUB, cpus=0))  # UCX does not use a bridge
        for number in range(2, 7):
            machine = stack.enter_context(Machine(number))
            node = Node(f"--address={head.address}", enter=machine.enter, **four_gpus(machine.address))
            stack.enter_context(node).wait_until_started()
        cluster = stack.enter_context(Cluster(head, deployment)).start()
        (prefill,), (decode,) = cluster.groups("prefill"), cluster.groups("decode")

        def gpu(rank):
            (claim,) = tmp_path.glob(f"{rank.host}/*/pid {rank.pid}")
            return rank.host, claim.parent.name

        by_stage = sorted(range(LAYOUT.ranks), key=lambda rank: LAYOUT.coords(rank).pp_rank)
        gpus = [gpu(decode.ranks[rank]) for rank in by_stage]
        hosts = list(dict.fromkeys(host for host, _ in gpus))
        assert gpus == [(host, bus_id) for host in hosts for bus_id in BUS_IDS]
        assert prefill.ranks[0].host not in hosts

        prompts = [random_prompt(20, seed) for seed in range(LAYOUT.dp_size)]
        options = {"max_tokens": 3, "temperature": 0, "logprobs": 0}
        for prompt, stream in [(prompt, cluster.client.stream(prompt, **options)) for prompt in prompts]:
            chunks = list(stream)
            chosen = [entry.chosen for chunk in chunks for entry in chunk.logprobs]
            oracle("granite").check_greedy(prompt, [c.token_id for c in chosen], [c.logprob for c in chosen])
            assert len(chosen) == 3 and chunks[-1].summary.route.kv_transfer_bytes

        cluster.restart_controller()  # it must find the actors under their first names
        assert cluster.wait_until_settled().controller.failed_groups == 0
        assert [gpu(cluster.groups("decode")[0].ranks[rank]) for rank in by_stage] == gpus
