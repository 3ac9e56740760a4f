"""Clients that read an answer late, or never."""

import asyncio
import http.client
import json
import socket
import ssl
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from crossfeed.cluster.router.api import connections, grpc_messages, grpc_services, tokenize
from crossfeed.cluster.router.frontend import budgets
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto.inference_pb2_grpc import InferenceServiceStub
from tests.cluster.router.api.test_security import pem  # noqa: F401
from tests.support.scripted import ScriptedBackend, api_server, ids, wait_for

WORD = " information"


@pytest.fixture(params=["plain", "tls"])
def front(request, pem):  # noqa: F811
    """Its socket buffers are small, so that the kernel takes little of an answer."""
    tls = {"tls_cert": pem.server_cert, "tls_key": pem.server_key} if request.param == "tls" else {}
    with api_server(ScriptedBackend(), **tls) as front:
        front.server._http.listener.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        front.tls = tls and ssl.create_default_context(cafile=pem.ca)
        yield front


def connect(front):
    connection, link = http.client.HTTPConnection("127.0.0.1"), socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.settimeout(30)
    link.connect(("127.0.0.1", front.server.http_port))
    connection.sock = front.tls.wrap_socket(link, server_hostname="127.0.0.1") if front.tls else link
    return closing(connection)


def detokenize(connection, words):
    connection.request("POST", "/detokenize", json.dumps({"tokens": ids(WORD) * words}))


def open_connections(front):
    return len(front.server._http.runner.server.connections)


def test_an_answer_that_is_not_read_in_time_loses_its_connection(front, monkeypatch):
    # Without TLS, the answer is below the size at which a write waits. With it, no single write waits.
    words = 40_000 if front.tls else 2_000

    def encode_json(answer):
        monkeypatch.setattr(budgets, "TRANSFER_SECONDS", 0.01)  # only now, since it also bounds the request
        return json.dumps(answer)

    with connect(front) as connection:
        for _ in range(2):
            detokenize(connection, words)
            assert json.load(connection.getresponse())["text"] == WORD * words
        monkeypatch.setattr(tokenize, "encode_json", encode_json)
        detokenize(connection, words)
        wait_for(lambda: not open_connections(front))


def test_a_grpc_answer_that_is_not_read_in_time_ends_with_a_status(monkeypatch, caplog):
    def timeout(seconds, real=asyncio.timeout):
        timeouts[asyncio.current_task()] = made = real(seconds)
        return made

    def write_large(context, message):
        def write_as_the_deadline_passes(message):
            timeouts[asyncio.current_task()].reschedule(0)
            return context.write(message)

        late = SimpleNamespace(
            write=write_as_the_deadline_passes, send_initial_metadata=context.send_initial_metadata
        )
        return grpc_messages.write_large(late, message)

    backend, used, timeouts = ScriptedBackend(), budgets.ANSWERS.used, {}
    monkeypatch.setattr(asyncio, "timeout", timeout)
    monkeypatch.setattr(grpc_services, "write_large", write_large)
    backend.model = replace(backend.model, max_context=4096)
    request = {"tokens": {"ids": [5] * 4000}, "sampling": {"prompt_logprobs": 2, "max_tokens": 1}}
    small_window = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with api_server(backend) as front, grpc.insecure_channel(front.address, small_window) as channel:
        stub = InferenceServiceStub(channel)
        stream = stub.GenerateStream(pb.GenerateStreamRequest(request=request), timeout=30)
        wait_for(lambda: backend.opened and budgets.ANSWERS.used <= used)
        with pytest.raises(grpc.RpcError, match="the client is not reading"):
            list(stream)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_drain_waits_for_an_answer_that_is_being_read(front):
    tracker = front.server._state.tracker
    with connect(front) as connection:
        detokenize(connection, 80_000)
        response = connection.getresponse()
        idle = front.start(tracker.wait_until_idle(600))
        front.start(asyncio.sleep(0)).result()
        assert not idle.done()
        assert json.load(response)["text"] == WORD * 80_000
        idle.result(30)


@pytest.mark.parametrize("front", ["tls"], indirect=True)
def test_a_connection_that_is_slow_to_close_can_make_room(front, monkeypatch):
    async def close_as_idle():
        for connection in front.server._http.runner.server.connections:
            connection.force_close()

    with connect(front):
        wait_for(lambda: open_connections(front) == 1)
        front.start(close_as_idle()).result()  # which waits for the client's close_notify
        monkeypatch.setattr(connections, "_next_descriptor", lambda: 2**20)
        with socket.create_connection(("127.0.0.1", front.server.http_port), 30):
            wait_for(lambda: not open_connections(front))
