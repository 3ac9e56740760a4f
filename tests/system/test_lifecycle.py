"""However `serve` ends, it says why and leaves no process behind."""

import os
import signal
import socket
from contextlib import suppress

import psutil
import pytest

from crossfeed import Client
from tests.serving.conftest import GREEDY
from tests.support.marks import exhaustive
from tests.support.parts import Head
from tests.support.serving import CROSSFEED, Server, serving, wait_for
from tests.support.tiny import random_prompt

ALONE = ["--device", "cpu", "--prefill", "0"]


def rank_processes(server):
    found = []
    for process in server.processes():
        with suppress(psutil.Error):
            found += [process] * process.name().startswith("ray::Rank")
    return found


def router_of(server):
    return next(process for process in server.processes() if "crossfeed.cluster.router" in process.cmdline())


def assert_refused(server, *causes):
    assert server.wait_for_exit() == 1
    message = server.log.strip().splitlines()[-1]
    assert message.startswith("error: ")
    assert all(cause in message for cause in causes), server.log
    assert "Traceback" not in server.log
    assert server.processes() == []


def test_a_killed_router_is_restarted_and_sigterm_lets_its_answers_finish(tiny):
    with serving(tiny("granite"), *ALONE, "--decode", "1x2") as server:
        # On a busy machine, the next router may take longer to start than the default retries last.
        client = Client(server.address, retries=30)
        request = {"temperature": 0, "ignore_eos": True, "max_tokens": 150}
        stream = client.stream([5], **request)
        chunks = [next(stream)]
        router_of(server).kill()
        undisturbed = client.generate([5], **request)
        assert [token for chunk in [*chunks, *stream] for token in chunk.token_ids] == list(
            undisturbed.token_ids
        )

        stream = client.stream([5], **request)
        chunks = [next(stream)]
        assert len(server.processes()) > 4
        server.process.terminate()
        assert "".join(chunk.text for chunk in [*chunks, *stream]) == undisturbed.text
        assert server.wait_for_exit() == 0
        assert server.processes() == []
        assert "Traceback" not in server.log


def test_ctrl_c_while_the_ranks_start_ends_everything(tiny):
    with Server(tiny("granite"), *ALONE) as server:
        wait_for(lambda: "Starting decode-0" in server.log)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.wait_for_exit() == 0
        assert server.processes() == []


def test_a_rank_that_dies_during_the_start_is_named(tiny):
    with Server(tiny("granite"), *ALONE, "--decode", "1x2") as server:
        wait_for(lambda: rank_processes(server), what="a rank")[0].kill()
        assert_refused(server, "of decode-0", "its process died")


def test_too_little_memory_is_found_before_the_weights_are_read(tiny):
    with Server(tiny("granite"), *ALONE, limits__memory_fraction=1e-6) as server:
        assert_refused(server, "too little memory", "the weights need", "limits.memory_fraction")


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_busy_port_is_named(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Server(tiny("granite"), flag, port) as server:
            assert_refused(server, f"port {port}", flag)


def test_experts_that_do_not_divide_are_refused(tiny):
    with Server(tiny("granite"), "--decode", "1x5") as server:
        assert_refused(server, "decode.ranks", "12 experts", "5 ranks")


def test_a_ray_address_where_nothing_listens_is_refused(tiny):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with Server(tiny("llama"), "--ray-address", f"127.0.0.1:{unused.getsockname()[1]}") as server:
            assert_refused(server, "cannot join Ray")


def test_serve_joins_a_running_ray_and_takes_only_its_own_ranks_when_it_leaves(tiny, oracle):
    with Head() as head:
        with serving(tiny("llama"), "--device", "cpu", "--ray-address", head.address) as server:
            prompt = random_prompt(40)
            oracle("llama").check_answer(prompt, server.client.generate(prompt, max_tokens=4, **GREEDY))
            ranks = [psutil.Process(rank.pid) for rank in server.ranks()]
            assert set(ranks) <= set(head.processes())
        wait_for(lambda: not any(rank.is_running() for rank in ranks), what="the ranks to end")
        assert head.process.poll() is None


@pytest.mark.parametrize(
    ("name", "ulimit"), [("raylet", "-d 2500000"), exhaustive("gcs_server", "-v 9000000")]
)
def test_serve_works_under_a_batch_jobs_limits_and_exits_when_ray_dies(tiny, tmp_path, name, ulimit):
    (scratch := tmp_path / ("job" * 40)).mkdir()
    limited = ["sh", "-c", f'ulimit {ulimit}; exec "$@"', "sh", *CROSSFEED]
    with serving(tiny("granite"), *ALONE, command=limited, env={"TMPDIR": str(scratch)}) as server:
        assert len(server.client.generate([5], max_tokens=3, ignore_eos=True).token_ids) == 3
        named = {process.name(): process for process in server.processes()}
        named[name].kill()
        psutil.wait_procs([named[name]], timeout=0.2)
        with suppress(psutil.NoSuchProcess):
            named["ray::Rank"].suspend()  # like one in a collective, it will not exit by itself
        assert_refused(server, f"Ray's {name}", "has died", f"its logs are in {scratch}")
