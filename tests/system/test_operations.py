"""Operators' changes, and the loss of a controller or a router, under traffic that must not notice."""

import itertools
import json
import shutil
import signal
import time

import psutil
import pytest

import crossfeed
from tests.serving.conftest import GREEDY
from tests.support.oracle import Oracle
from tests.support.parts import Cluster, Head, Node, free_port
from tests.support.serving import Command, wait_for
from tests.support.tiny import random_prompt, with_other_weights
from tests.support.workload import Traffic, kinds_of_request, outcome_of, write_byte_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_byte_checkpoint(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def running(folder):
    deployment = {
        "model": str(folder),
        "served_names": ["tiny"],
        "device": "cpu",
        "cache": {"page_size": 8, "max_tokens": 8192},
        "decode": {"groups": 2},
        "router": {"remote_prefill": "always"},
        "failures": {"timeout": "60s"},
        "placement": {"devices_per_rank": 1},
    }
    with Head(cpus=5) as head, Cluster(head, deployment) as cluster:
        cluster.start(routers=2)
        cluster.traffic = Traffic(cluster.client, folder)
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    print(running.controller.log[-6000:])
    running.wait_until_settled()
    running.wait_until_idle()


def pids(cluster):
    return {group.name: [rank.pid for rank in group.ranks] for group in cluster.groups()}


def sizes(cluster):
    return len(cluster.groups("prefill")), len(cluster.groups("decode"))


def test_routers_load_neither_torch_nor_ray(cluster):
    for router in cluster.routers:
        libraries = " ".join(mapping.path for mapping in psutil.Process(router.process.pid).memory_maps())
        assert "cygrpc" in libraries
        assert "libtorch" not in libraries
        assert "_raylet" not in libraries


def test_each_link_is_measured_and_a_slow_one_is_warned_of(cluster):
    before = pids(cluster)
    cluster.client.wait_until_settled(cluster.apply(failures={"slow_link": "1000 GB/s"}))

    def links():
        return {
            (link.source, link.destination): link
            for link in cluster.client.status().links
            if link.source != link.destination
        }

    wait_for(lambda: {("prefill-0", "decode-0"), ("prefill-0", "decode-1")} <= links().keys())
    assert all(link.slow and link.bytes_per_second > 0 for link in links().values())
    assert any(
        "from prefill-0 to decode-1 is slow" in warning for warning in cluster.client.status().warnings
    )
    assert pids(cluster) == before


def test_a_switch_keeps_the_processes_and_every_rank_confirms_it(cluster):
    def replica_of_a_request(role):
        answer = cluster.client.generate(random_prompt(30, next(seeds)), max_tokens=2, ignore_eos=True)
        return getattr(answer.summary.route, f"{role}_replica")

    seeds = itertools.count(100)
    before = pids(cluster)
    with cluster.traffic:
        for role, expected in (("prefill", (2, 1)), ("decode", (1, 2))):
            cluster.client.wait_until_settled(cluster.client.switch("decode-1", role))
            (group,) = (group for group in cluster.groups() if group.name == "decode-1")
            assert (group.role, [rank.role for rank in group.ranks]) == (role, [role])
            assert sizes(cluster) == expected
            wait_for(lambda: replica_of_a_request(role) == "decode-1/0")  # noqa: B023
    assert pids(cluster) == before


def test_changes_that_cannot_work_are_refused(cluster):
    client, before = cluster.client, cluster.client.status().controller.change
    with pytest.raises(crossfeed.FailedPreconditionError, match="no decode group would be left"):
        client.scale(decode=0)
    with pytest.raises(crossfeed.FailedPreconditionError, match="no prefill group would be left"):
        client.switch("prefill-0", "decode")
    with pytest.raises(crossfeed.NotFoundError, match="there are prefill-0, decode-0, decode-1"):
        client.drain("decode-9")
    with pytest.raises(crossfeed.InvalidRequestError, match=r"did you mean decode\.ranks"):
        cluster.apply(decode={"rank": 2})
    with pytest.raises(crossfeed.InvalidRequestError, match="12 experts"):
        cluster.apply(decode={"ranks": 5})
    assert client.status().controller.change == before


def test_weights_that_cannot_be_had_undo_their_rollout_before_any_group_makes_way(cluster, folder, tmp_path):
    before, copy = pids(cluster), shutil.copytree(folder, tmp_path / "copy")
    (copy / "model.safetensors").unlink()
    plan = cluster.apply(model=str(copy), rollout={"max_surge": 0, "max_unavailable": 1})
    cluster.deployment = cluster.previous
    with pytest.raises(crossfeed.ChangeRevertedError, match="safetensors"):
        cluster.client.wait_until_settled(plan)
    assert pids(cluster) == before

    (copy / "generation_config.json").write_text('{"top_k": "many"}')
    with pytest.raises(crossfeed.InvalidRequestError, match="generation_config"):
        cluster.apply(model=str(copy))


def test_new_weights_load_in_place_and_no_stream_or_page_mixes_the_two(cluster, folder, tmp_path):
    before, client, prompt = pids(cluster), cluster.client, random_prompt(40, seed=7)
    other = with_other_weights(folder, tmp_path / "other")
    for _ in range(4):
        old = client.generate(prompt, max_tokens=4, **GREEDY)
    assert old.summary.usage.cached_tokens
    traffic = Traffic(client, folder, kinds=2, pause=0)

    plan = cluster.apply(model=str(other), in_place=True)
    client.wait_until_settled(plan)

    assert "load the new weights into prefill-0 in place" in plan.steps
    new = client.generate(prompt, max_tokens=4, **GREEDY)
    assert new.token_ids != old.token_ids and not new.summary.usage.cached_tokens
    Oracle(other).check_answer(prompt, new)
    traffic.expect_current_weights()
    with traffic:
        client.wait_until_settled(cluster.apply(model=str(folder), in_place=True))
    assert client.generate(prompt, max_tokens=4, **GREEDY).token_ids == old.token_ids
    assert pids(cluster) == before


def test_more_than_the_weights_is_refused_in_place_by_name(cluster, folder, tmp_path):
    def refused(cause, **changes):
        with pytest.raises(crossfeed.InvalidRequestError, match=cause):
            cluster.apply(in_place=True, model=str(other), **changes)

    before, other = cluster.client.status().controller.change, with_other_weights(folder, tmp_path)
    refused(r"would change: cache\.page_size, decode\.ranks;", cache={"page_size": 16}, decode={"ranks": 2})
    weights = other / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    refused("cut off or damaged")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rope_theta": 77, "transformers_version": "9"}))
    (other / "chat_template.jinja").write_text("{{ messages }}")
    refused(r"would change: rope_theta in config\.json, chat_template\.jinja;")
    assert cluster.client.status().controller.change == before


def test_a_restarted_controller_adopts_a_group_just_ready_and_remembers_a_scale(cluster):
    with cluster.traffic:
        cluster.client.wait_until_settled(cluster.client.scale(decode=1))
        before, seen = pids(cluster), len(cluster.controller.log)
        cluster.client.drain("prefill-0")
        while "prefill-1 is ready" not in cluster.controller.log[seen:]:  # wait_for would come too late
            time.sleep(0.005)
        cluster.restart_controller()
        cluster.wait_until_settled()
    after = pids(cluster)
    del before["prefill-0"]
    assert after == before | {"prefill-1": after["prefill-1"]}
    assert sizes(cluster) == (1, 1)


def test_strangers_are_turned_away(cluster):
    stranger = {"CROSSFEED_CLUSTER_TOKEN": "not the token of this cluster"}
    flags = [f"--controller=127.0.0.1:{cluster.port}", "--port=0", "--http-port=0"]
    with (
        cluster.controller_command(free_port()) as second,
        Command("router", *flags, env=stranger) as router,
        Command(
            "controller",
            "-f",
            cluster.file,
            f"--ray-address={cluster.head.address}",
            "--port=0",
            env=stranger,
        ) as other,
    ):
        for command, cause in (
            (second, "another controller"),
            (router, "refuses this router"),
            (other, "cannot join Ray"),
        ):
            assert command.wait_for_exit() == 1
            assert cause in command.log


def test_a_group_that_cannot_be_placed_undoes_its_rollout_and_holds_nothing(cluster):
    before = pids(cluster)
    with cluster.traffic:
        plan = cluster.apply(decode={"groups": 1, "ranks": 6}, placement={"timeout": "1s"})
        with pytest.raises(crossfeed.ChangeRevertedError, match=r"could not place.*6 x 1 CPU.*have 3 free"):
            cluster.client.wait_until_settled(plan)
    cluster.deployment = cluster.previous
    assert pids(cluster) == before


def test_a_rollout_to_another_page_size_does_what_its_dry_run_said(cluster):
    before = pids(cluster)
    change = {"cache": {"page_size": 16}, "decode": {"groups": 1}}
    rehearsal = cluster.apply(dry_run=True, **change)
    assert cluster.client.status().controller.settled
    with cluster.traffic:
        plan = cluster.apply(**change)
        cluster.client.wait_until_settled(plan)
    assert plan.steps == rehearsal.steps
    assert {f"stop {name}" for name in before} | {"start a prefill group", "start a decode group"} <= set(
        plan.steps
    )
    assert not pids(cluster).keys() & before.keys()
    assert {
        rank.pages_free + rank.pages_cached + rank.pages_held
        for group in cluster.groups()
        for rank in group.ranks
    } == {8192 // 16}
    wait_for(lambda: not any(psutil.pid_exists(pid) for group in before.values() for pid in group))


def test_a_new_group_pulls_its_weights_whatever_the_files_say_and_the_same_bytes_are_the_same_model(
    cluster, folder
):
    file, before = folder / "model.safetensors", cluster.client.status().controller
    weights = file.read_bytes()

    def replace(content):
        (folder / "new").write_bytes(content)
        (folder / "new").replace(file)

    (old,) = cluster.groups("decode")
    replace(weights[: len(weights) // 2].ljust(len(weights), b"\0"))
    try:
        with cluster.traffic:
            cluster.client.wait_until_settled(cluster.client.drain(old.name))
    finally:
        replace(weights)
    (new,), log = cluster.groups("decode"), cluster.controller.log
    assert f"{new.name}: rank 0 pulled its weights from" in log
    # The only decode group drains once its successor is ready.
    assert log.index(f"{new.name} is ready") < log.rindex(f"Draining {old.name}")
    assert cluster.client.status().controller.failed_groups == before.failed_groups
    assert cluster.apply(dry_run=True).steps == []


def test_sigterm_to_a_node_moves_its_group_first(cluster):
    with Node(f"--address={cluster.head.address}", cpus=6) as node, cluster.traffic:
        node.wait_until_started()
        cluster.client.wait_until_settled(cluster.client.scale(decode=2))
        on_node = {process.pid for process in node.processes()}
        (guest,) = (name for name, ranks in pids(cluster).items() if ranks[0] in on_node)
        failed = cluster.client.status().controller.failed_groups

        node.process.terminate()

        node.wait_for_exit()
        assert cluster.wait_until_settled().controller.failed_groups == failed
        assert f"Draining {guest}: its node is draining" in cluster.controller.log
        assert sizes(cluster) == (1, 2)


def test_streams_resume_on_the_other_router(cluster):
    with cluster.traffic:
        for number in (signal.SIGKILL, signal.SIGTERM):
            router = cluster.routers.pop(0)
            router.process.send_signal(number)
            router.wait_for_exit()
            cluster.start_router(port=router.address.split(":")[1]).wait_until_ready()
    assert router.process.returncode == 0


def test_a_stream_keeps_its_weights_when_the_watched_file_names_others(cluster, folder, tmp_path):
    cluster.client.wait_until_settled(cluster.client.scale(decode=1))  # or a frozen group must time out first
    other = write_byte_checkpoint(tmp_path, num_hidden_layers=1)
    sampling = kinds_of_request(folder, max_tokens=250)[1]
    undisturbed = outcome_of(cluster.client.stream([5], **sampling))
    (old_revision,) = {group.revision for group in cluster.groups()}

    def serves_new_weights():
        return {group.role for group in cluster.groups() if group.revision != old_revision} == {
            "prefill",
            "decode",
        }

    old = [psutil.Process(rank.pid) for group in cluster.groups("decode") for rank in group.ranks]
    stream = cluster.client.stream([5], **sampling)
    chunks = [next(stream), next(stream)]
    # Frozen, the old groups cannot finish before the new ones are there. Killed, they leave it nowhere to go.
    for process in old:
        process.suspend()
    cluster.file.write_text(json.dumps({**cluster.deployment, "model": str(other), "decode": {"groups": 1}}))
    wait_for(serves_new_weights, 240)
    for process in filter(psutil.Process.is_running, old):
        process.kill()

    chunks += stream
    assert outcome_of(chunks) == undisturbed
    assert chunks[-1].summary.route.failovers
    cluster.wait_until_settled()
    assert old_revision not in {group.revision for group in cluster.groups()}
    assert (
        outcome_of(cluster.client.stream([5], **sampling | {"max_tokens": 9})).token_ids
        != undisturbed.token_ids[:9]
    )
