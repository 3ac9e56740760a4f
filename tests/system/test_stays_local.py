"""A traced local run: nothing listens beyond loopback, and nothing connects elsewhere."""

import re
from pathlib import Path

import psutil

from crossfeed.core.protocol.channels import is_loopback
from tests.support.serving import CROSSFEED, serving
from tests.support.tiny import random_prompt

_ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')
_CALL = re.compile(r"^\d+\s+(\w+)\(")


def on_loopback(host):
    return is_loopback(host.removeprefix("::ffff:"))


def traced_addresses(trace, *calls):
    for line in trace.read_text().splitlines():
        if (call := _CALL.match(line)) and call[1] in calls:
            yield from ((host, int(port)) for port, host in _ADDRESS.findall(line))


def test_a_whole_run_stays_on_the_machine(tiny, tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "-s0", "-e", calls, "-o", trace, *CROSSFEED]
    resolvers = re.findall(r"^nameserver\s+(\S+)", Path("/etc/resolv.conf").read_text(), re.MULTILINE)

    with serving(
        tiny("granite"), "--device", "cpu", "--decode", "1x2", command=strace, router__remote_prefill="always"
    ) as server:
        answer = server.client.generate(random_prompt(70), max_tokens=5, temperature=0)
        assert answer.summary.route.kv_transfer_bytes > 0
        sockets = [each for process in server.processes() for each in process.net_connections("inet")]

    listeners = {each.laddr for each in sockets if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}
    assert len(listeners) > 10
    assert [address for address in listeners if not on_loopback(address.ip)] == []
    assert [address for address in traced_addresses(trace, "bind") if not on_loopback(address[0])] == []
    reached = set(traced_addresses(trace, "connect", "sendto", "sendmsg", "sendmmsg"))
    assert len(reached) > 10
    assert {(host, port) for host, port in reached if not on_loopback(host)} <= {
        (host, 53) for host in resolvers
    }
