"""Two controllers' models behind one router."""

import json
import shutil
from contextlib import ExitStack

import psutil

from crossfeed import Client
from tests.support.parts import Head, free_port
from tests.support.serving import Command, Router, wait_for
from tests.support.workload import Traffic, write_byte_checkpoint

SHARED = {
    "device": "cpu",
    "prefill": {"groups": 0},
    "cache": {"page_size": 8, "max_tokens": 4096},
    "failures": {"timeout": "60s", "max_backoff": "0s"},
    "placement": {"devices_per_rank": 1},
}
AT_ZERO = {
    "decode": {"groups": 0},
    "autoscaling": {
        "policy": "slo",
        "targets": {"ttft_p95": "60s", "itl_p95": "10s"},
        "prefill": {"min": 0, "max": 0},
        "decode": {"min": 0, "max": 1},
    },
}


def test_one_model_wakes_is_killed_and_rolls_over_while_the_other_is_untouched(tmp_path):
    folders = {
        "troubled": write_byte_checkpoint(tmp_path / "troubled", tie_word_embeddings=False),
        "steady": write_byte_checkpoint(tmp_path / "steady"),
    }
    deployments = {name: SHARED | {"model": str(folders[name]), "served_names": [name]} for name in folders}
    deployments["troubled"] |= AT_ZERO
    with Head(cpus=3) as head, ExitStack() as stack:
        controllers, flags = {}, []
        for name, deployment in deployments.items():
            (file := tmp_path / f"{name}.yaml").write_text(json.dumps(deployment))
            flags.append(f"--controller=127.0.0.1:{(port := free_port())}")
            controllers[name] = stack.enter_context(
                Command(
                    "controller",
                    "-f",
                    file,
                    f"--ray-address={head.address}",
                    f"--port={port}",
                    f"--name={name}",
                )
            )
        trace = f"--record-trace={tmp_path}/trace.jsonl"
        router = stack.enter_context(Router("router", *flags, "--port=0", "--http-port=0", trace))
        router.wait_until_ready()
        clients = {name: stack.enter_context(Client(router.address, model=name)) for name in folders}
        client = clients["troubled"]
        wait_for(lambda: router.client.status().deployments == list(folders), 120, "both controllers")

        def traffic(name):
            return Traffic(clients[name], folders[name], 2, kinds=1)

        def pids(name):
            groups = clients[name].status().groups
            return [rank.pid for group in groups if group.state == "ready" for rank in group.ranks]

        assert not client.status().groups
        troubled, steady = traffic("troubled"), traffic("steady")
        assert troubled._expected != steady._expected
        steady_pids = pids("steady")
        with steady:
            with troubled:
                (killed,) = pids("troubled")
                psutil.Process(killed).kill()
                replacement = wait_for(lambda: set(pids("troubled")) - {killed}, 120, "a replacement")
                copy = shutil.copytree(folders["troubled"], tmp_path / "copy")
                rolled = deployments["troubled"] | {"model": str(copy), "decode": {"groups": 1}}
                client.wait_until_settled(client.apply(json.dumps(rolled)), 120)
                assert pids("troubled") and replacement.isdisjoint(pids("troubled"))
            controllers["troubled"].process.kill()
            wait_for(lambda: not client.status().controller.connected)

        controller = clients["steady"].status().controller
        assert (controller.connected, controller.failed_groups, pids("steady")) == (True, 0, steady_pids)
        assert client.status().controller.failed_groups == 1
        assert sorted(path.name for path in tmp_path.glob("trace*")) == ["trace.1.jsonl", "trace.2.jsonl"]
