"""Four ranks that share experts: those without work must still join every step, and sleep when all are idle."""

import json
import os
import signal
import subprocess

import pytest

import crossfeed
from crossfeed.cluster.deployment import parse_deployment
from tests.serving.conftest import GREEDY
from tests.support.serving import CROSSFEED, Command, serving, wait_for
from tests.support.throttle import busy, throttled
from tests.support.tiny import random_prompt


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--device", "cpu", "--prefill", "1x1", "--decode", "1x4"]
    with serving(
        tiny("granite"),
        *flags,
        cache__page_size=4,
        cache__max_tokens=2048,
        limits__max_step_tokens=2,
        router__remote_prefill="always",
    ) as server:
        yield server


def test_one_request_is_served_while_three_ranks_are_idle_and_again_after_they_sleep(server, oracle):
    for seed in range(5):
        prompt = random_prompt(9, seed)
        oracle("granite").check_answer(prompt, server.client.generate(prompt, max_tokens=4, **GREEDY))
        server.wait_until_idle()
    assert [rank.generated_tokens for rank in server.ranks("decode")] == [15, 0, 0, 0]


def test_a_rank_that_only_waits_for_kv_does_not_hold_up_the_others(server, oracle):
    client, slow_prompt = server.client, random_prompt(900)
    (prefill,) = server.ranks("prefill")
    with client.stream(random_prompt(3), temperature=0) as running:
        next(running), next(running)
        waiting = client.stream(slow_prompt, max_tokens=3, **GREEDY)
        wait_for(lambda: server.ranks("decode")[1].pages_held, what="decode to begin pulling")
        os.kill(prefill.pid, signal.SIGSTOP)
        try:
            generated = server.ranks("decode")[0].generated_tokens
            wait_for(lambda: server.ranks("decode")[0].generated_tokens > generated + 10)
            assert server.ranks("decode")[1].generated_tokens == 0
        finally:
            os.kill(prefill.pid, signal.SIGCONT)

    chosen = [entry.chosen for chunk in waiting for entry in chunk.logprobs]
    oracle("granite").check_greedy(slow_prompt, [c.token_id for c in chosen], [c.logprob for c in chosen])
    server.wait_until_idle()


def run(server, *arguments):
    return subprocess.check_output([*CROSSFEED, *arguments, f"--address={server.address}"], text=True)


@pytest.mark.exhaustive
def test_status_names_a_slow_rank(server):
    def stragglers():
        return [index for index, rank in enumerate(server.ranks("decode")) if rank.slowdown]

    slow = server.ranks("decode")[2]
    with throttled(slow.pid), busy(server.client, streams=8):
        assert wait_for(stragglers, 120, "a straggler") == [2]
        assert f"rank 2 of decode-0 (pid {slow.pid} " in run(server, "status")
    assert min(server.ranks("decode"), key=lambda rank: rank.peer_wait_seconds).pid == slow.pid
    server.wait_until_idle()


def test_an_operator_traces_a_group_and_reads_its_deployment(server, tmp_path):
    client, file = server.client, tmp_path / "trace.json"
    with pytest.raises(crossfeed.FailedPreconditionError, match="ran 0 of 5 steps"):
        client.trace("decode-0", wait_seconds=0.1)
    with busy(client, streams=1):
        run(server, "trace", "decode-0", "--steps=2", "-o", file)
    events = json.loads(file.read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    for name in ("step 1", "gloo:all_to_all"):
        assert {names[e["pid"]] for e in events if e["name"] == name} == {f"rank {n}: CPU" for n in range(4)}
    printed = run(server, "status", "--deployment")
    assert parse_deployment(printed, "it").decode.ranks == 4
    assert client.apply(printed, dry_run=True).steps == []
    server.wait_until_idle()


def test_a_dead_prefill_rank_is_replaced_and_its_request_waits_for_that(server, oracle):
    prompt, (prefill,) = random_prompt(200, seed=1), server.ranks("prefill")
    stream = server.client.stream(prompt, max_tokens=3, **GREEDY)
    wait_for(lambda: server.total("decode", "pages_held"), what="decode to begin pulling")

    os.kill(prefill.pid, signal.SIGKILL)

    chosen = [entry.chosen for chunk in stream for entry in chunk.logprobs]
    oracle("granite").check_greedy(prompt, [c.token_id for c in chosen], [c.logprob for c in chosen])
    (failure,) = wait_for(lambda: server.client.status().controller.failures)
    assert f"rank 0 of prefill-0 (pid {prefill.pid}" in failure
    server.wait_until_idle()


def test_a_stream_outlives_a_rank_of_the_only_decode_group_and_so_do_the_other_ranks(server, oracle):
    prompt, before = random_prompt(5), server.ranks("decode")
    victim, lines_before = before[2], server.client.logs("decode-0", rank=2).lines
    stream = server.client.stream(prompt, max_tokens=60, ignore_eos=True, **GREEDY)
    chunks = [next(stream), next(stream)]

    os.kill(victim.pid, signal.SIGKILL)

    chosen = [entry.chosen for chunk in [*chunks, *stream] for entry in chunk.logprobs]
    oracle("granite").check_greedy(prompt, [c.token_id for c in chosen], [c.logprob for c in chosen])
    assert len(chosen) == 60
    status = server.client.status()
    assert f"rank 2 of decode-0 (pid {victim.pid}" in status.controller.failures[-1]
    assert [group.name for group in status.groups if group.state == "ready"] == ["decode-0", "prefill-1"]
    kept = [old.pid == new.pid for old, new in zip(before, server.ranks("decode"), strict=True)]
    assert kept == [True, True, False, True]
    assert "Traceback" in "".join(line.text for line in server.client.logs("decode-0").lines)
    assert server.client.logs("decode-0", rank=2).lines[: len(lines_before)] == lines_before
    last = server.client.logs("prefill-0")
    assert last.ended and not server.client.logs("prefill-0", cursor=last.cursor).lines
    with pytest.raises(crossfeed.NotFoundError, match="there is no group"):
        server.client.logs("../decode-0")


def test_logs_follows_a_live_group(server):
    earlier = len(server.client.logs("decode-0").lines)
    with Command("logs", "decode-0", "--follow", f"--address={server.address}") as command:
        wait_for(lambda: len(command.log.splitlines()) >= earlier, what="the lines so far")
        assert "[rank 3] Thread" not in command.log
        os.kill(server.ranks("decode")[3].pid, signal.SIGUSR1)  # which logs its stacks
        command.wait_for_line(r"\[rank 3\] Thread", seconds=60)
