"""One client must not harm another. `benchmarks/abuse.py` measures the memory and the pauses."""

import asyncio
import gzip
import http.client
import itertools
import json
import random
import socket
import subprocess
import sys
import threading
import zlib
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import grpc
import psutil
import pytest

from crossfeed.cluster.router.api import connections, grpc_messages, request_body
from crossfeed.cluster.router.api.http_body import LARGE_PIECE_LOCK, encode_json, read_body
from crossfeed.cluster.router.frontend import budgets, grammar_checker
from crossfeed.cluster.router.metrics import REGISTRY
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto.inference_pb2_grpc import InferenceServiceStub
from tests.cluster.router.api.test_chat import checkers
from tests.cluster.router.api.test_isolation import ask
from tests.cluster.router.api.test_openai import send
from tests.cluster.router.api.test_security import GENERATE, channel_to, fetch
from tests.support.scripted import HANG, ScriptedBackend, api_server, wait_for

MIB = 2**20
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000 000000040100000000")
EXHAUSTED, INVALID = grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture(autouse=True)
def every_reservation_is_returned():
    before = budgets.REQUESTS.used, budgets.ANSWERS.used
    yield
    wait_for(lambda: (budgets.REQUESTS.used, budgets.ANSWERS.used) == before)


def post(front, path="/v1/completions", **fields):
    return fetch(front, path, body=json.dumps(fields).encode())


def connect(front):
    return socket.create_connection(("127.0.0.1", front.server.http_port), 30)


def test_counts_are_checked_before_contents(front, backend, monkeypatch):
    monkeypatch.setattr(limits, "ITEMS", 30_000)
    many = {f"key {n}": 1 for n in range(30_001)}
    parts = [{"role": "user", "content": [{"type": "text", "text": "x"}] * 10_000}]
    for fields in ({"logit_bias": many}, many, {"messages": parts}):
        unfinished = json.dumps(fields)[:-1].encode()  # so parsing it would give another error
        status, text = fetch(front, "/v1/chat/completions", body=unfinished)
        assert status == 400 and "than the limit of 30000" in text
    with channel_to(front) as channel:
        bias = pb.GenerateRequest(sampling={"logit_bias": dict.fromkeys(range(10_001), 1)})
        ids = pb.GenerateRequest(tokens={"ids": [300] * 30_001})
        monkeypatch.setattr(limits, "TOKEN_IDS", 30_000)
        for message in (bias, ids):
            call = channel.unary_unary(GENERATE).future(message.SerializeToString() + b"\xff")
            assert call.code() == INVALID and "the limit of 30000" in call.details()


def test_only_what_is_outside_strings_counts_wherever_the_text_is_cut(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(limits, "ITEMS", 10)
    for _ in range(300):
        monkeypatch.setattr(limits, "_SCAN_CHARACTERS", rng.randint(1, 9))
        texts = ["".join(rng.choices('\\",[{\n', k=rng.randint(0, 9))) for _ in range(10)]
        assert limits.load_json("it", json.dumps([1.5, 2, *texts[1:]])) == [1.5, 2, *texts[1:]]
        with pytest.raises(RequestError, match="limit of 10"):
            limits.load_json("it", json.dumps(texts))


def test_a_large_answer_is_encoded_in_slices_to_the_same_text():
    value = {"a": [{"b": list(range(300)), "c": {}, "d": []}, None], 'é"': [{"e": 1.5}] * 129}
    assert encode_json(value, 2**30) == encode_json(value)


def test_large_requests_beyond_the_budget_get_429_and_small_ones_still_pass(
    front, backend, stub, monkeypatch
):
    monkeypatch.setattr(budgets.REQUESTS, "limit", budgets.REQUESTS.used + 6 * MIB)
    padded = {"prompt": "x", "user": " " * 3 * MIB}
    backend.script = [HANG]
    with send(front, "/v1/completions", padded):
        wait_for(lambda: backend.active)
        backend.say(" one")
        with closing(http.client.HTTPConnection(front.url.removeprefix("http://"))) as connection:
            body = gzip.compress(json.dumps(padded).encode())
            connection.request("POST", "/v1/completions", body, {"Content-Encoding": "gzip"})
            response = connection.getresponse()
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
        large = pb.GenerateRequest(text=" " * 3 * MIB)
        assert stub.Generate.future(large).code() == EXHAUSTED
        assert stub.Generate.future(large, compression=grpc.Compression.Gzip).code().name == "UNIMPLEMENTED"
        assert post(front, prompt="x")[0] == 200 and stub.Generate(pb.GenerateRequest(text="x")).choices
    wait_for(lambda: not backend.active)
    assert post(front, **padded)[0] == 200


def test_a_compressed_body_is_read_whole_or_refused(front, backend):
    def status(body, encoding="gzip"):
        return ask(front, "POST", "/v1/completions", body, Content_Encoding=encoding).status

    text = json.dumps({"prompt": "x", "user": " " * 200_000}).encode()
    whole = gzip.compress(text)
    assert [status(whole), status(zlib.compress(text), "deflate")] == [200, 200]
    assert {status(whole[:-4]), status(whole + b"x"), status(text), status(text, "br")} == {400}
    assert status(gzip.compress(b" " * 33 * MIB, 1)) == 413


def test_an_admitted_prompt_holds_no_budget(front, backend):
    backend.script, before = [HANG], budgets.REQUESTS.used
    with send(front, "/v1/completions", {"prompt": [40_000] * 200}):
        wait_for(lambda: backend.active)
        assert budgets.REQUESTS.used == before


def test_a_request_that_never_arrives_is_ended(front, backend, monkeypatch):
    monkeypatch.setattr(budgets, "TRANSFER_SECONDS", 0.05)
    with connect(front) as link:
        link.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert b" 408 " in link.recv(64)
    with channel_to(front) as channel:
        done = threading.Event()
        call = channel.stream_unary(GENERATE).future(iter(done.wait, True))
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        done.set()


def test_arriving_grpc_messages_are_shed_while_memory_grows(monkeypatch):
    resident = itertools.count(step=budgets.REQUESTS.limit // 4)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=next(resident)))
    never = SimpleNamespace(read=asyncio.Event().wait)
    with pytest.raises(RequestError, match="too many large requests"):
        asyncio.run(grpc_messages.MessageReader().read(never, budgets.Reservation(budgets.REQUESTS)))


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_known_to_be_too_large_is_refused_before_it_runs(front, backend, stub, stream):
    backend.model = replace(backend.model, max_context=2**16)
    for fields in (
        {"echo": True, "logprobs": 20, "prompt": [5] * 4000},
        {"return_token_ids": True, "prompt": [5] * 40_000},
    ):
        status, text = post(front, **fields, n=128, stream=stream)
        assert status == 400 and "larger than the limit of 16 MiB" in text
    for sampling in ({"prompt_logprobs": 20}, {"logprobs": 20, "ignore_eos": True}):
        call = stub.Generate.future(pb.GenerateRequest(tokens={"ids": [5] * 30_000}, sampling=sampling))
        assert call.code() == INVALID and "larger than the limit" in call.details()
    assert not backend.opened


def test_only_an_answer_that_is_not_streamed_is_bounded_as_it_grows(front, backend, stub, monkeypatch):
    backend.script = [[5]] * 200
    whole = json.loads(post(front, prompt="x", max_tokens=200, logprobs=0, return_token_ids=True)[1])
    assert (
        whole["choices"][0]["token_ids"] == [5] * 200
        and len(whole["choices"][0]["logprobs"]["tokens"]) == 200
    )
    monkeypatch.setattr(limits, "ANSWER_BYTES", 400)
    assert [post(front, prompt="x", max_tokens=200, stream=stream)[0] for stream in (False, True)] == [
        400,
        200,
    ]
    assert "or stream it" in stub.Generate.future(pb.GenerateRequest(text="x")).details()


def test_answers_share_a_budget(front, backend, stub, monkeypatch):
    monkeypatch.setattr(budgets.ANSWERS, "limit", budgets.ANSWERS.used + 200_000)
    echo, backend.script = {"prompt": [5] * 200, "echo": True, "logprobs": 20}, [HANG]
    with send(front, "/v1/completions", echo):
        wait_for(lambda: backend.active)
        backend.say(" one")
        scored = pb.GenerateRequest(tokens={"ids": [5] * 200}, sampling={"prompt_logprobs": 20})
        assert (post(front, **echo)[0], stub.Generate.future(scored).code()) == (429, EXHAUSTED)
        assert post(front, prompt="x")[0] == 200


def test_megabytes_of_spaces_are_refused_untokenized(front, backend):
    backend.model = replace(backend.model, max_context=2**18)
    status, text = post(front, prompt=" " * 3 * MIB)
    assert status == 400 and "more characters than the limit of 2097152" in text


def test_waiting_grammars_are_bounded_and_end_with_their_clients(monkeypatch):
    def hard(number):
        parts = {
            f"p{number}-{part}": {"properties": {f"{n:x}": {} for n in range(3000)}} for part in range(4)
        }
        schema = json.dumps({"properties": parts}, separators=(",", ":"))
        return stub.Generate.future(pb.GenerateRequest(text="x", constraint={"json_schema": schema}))

    def compilers():
        return [
            each
            for checker in set(checkers()) - others
            for child in checker.children()
            for each in child.children()
        ]

    monkeypatch.setattr(grammar_checker, "MAX_WAITING_LARGE", 4)
    others = set(checkers())
    with api_server(ScriptedBackend()) as front, channel_to(front) as channel:
        stub = InferenceServiceStub(channel)
        calls = [hard(number) for number in range(5)]
        wait_for(lambda: any(call.done() for call in calls))
        assert [call.code() for call in calls if call.done()] == [EXHAUSTED]
        assert post(front, prompt="x", structured_outputs={"choice": ["yes", "no"]})[0] == 200
        wait_for(lambda: len(compilers()) == 2)
        running = compilers()
        for process in running:
            process.suspend()  # so that only a kill ends it
        for call in calls:
            call.cancel()
        wait_for(lambda: not any(process.is_running() for process in running) and not compilers())


def test_the_soft_limit_on_open_files_is_raised():
    code = (
        "from resource import *; from crossfeed.cluster.router.process import prepare_process;"
        "hard = getrlimit(RLIMIT_NOFILE)[1]; setrlimit(RLIMIT_NOFILE, (256, hard)); prepare_process();"
        "assert getrlimit(RLIMIT_NOFILE)[0] == hard"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_when_files_run_short_idle_connections_go_first_and_probes_always_pass(monkeypatch):
    backend = ScriptedBackend()
    monkeypatch.setattr(connections, "_SPARE_FILES", 4)
    monkeypatch.setattr(connections, "file_limit", lambda: 24)
    with api_server(backend) as front, ExitStack() as held:
        monkeypatch.setattr(
            connections, "_next_descriptor", lambda: len(front.server._http.runner.server.connections)
        )
        idle = [held.enter_context(connect(front)) for _ in range(40)]
        assert post(front, prompt="x")[0] == 200 and idle[0].recv(1) == b""
        backend.script, statuses = [[5], HANG], []
        for _ in range(30):
            connection = held.enter_context(send(front, "/v1/completions", {"prompt": "x", "stream": True}))
            statuses.append(held.enter_context(connection.getresponse()).status)
        assert (statuses[0], statuses[-1], fetch(front, "/healthz")[0]) == (200, 429, 200)
        assert backend.active == statuses.count(200)


def test_idle_connections_are_closed(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    with api_server(ScriptedBackend()) as front, connect(front) as silent, connect(front) as halfway:
        halfway.sendall(b"GET /healthz HTTP/1.1\r\n")
        with socket.create_connection(("127.0.0.1", front.server.port), 30) as http2:
            http2.sendall(HTTP2_PREFACE)
            while (frames := http2.recv(4096)) and b"max_idle" not in frames:
                pass
        assert (silent.recv(1), halfway.recv(1)) == (b"", b"")


def test_a_grpc_request_at_the_size_limit_is_read_when_it_is_alone(stub):
    call = stub.Generate.future(pb.GenerateRequest(text="x" * (limits.REQUEST_BYTES - 100)))
    assert "more characters than the limit" in call.details()


def test_a_grpc_message_that_arrives_slowly_is_copied_off_the_event_loop(stub, backend, monkeypatch):
    def finish(steps, real=grpc_messages._finish):
        threads.append(threading.current_thread().name)
        return real(steps)

    def invalid():
        return REGISTRY.get_sample_value("crossfeed_requests_total", {"outcome": "invalid"})

    threads, before = [], invalid()
    monkeypatch.setattr(grpc_messages, "_finish", finish)
    monkeypatch.setattr(grpc_messages, "_QUICK_SECONDS", 0)
    assert stub.Generate(pb.GenerateRequest(text="x")).choices
    assert threads == ["grpc-copy_0"]
    assert stub.Generate.future(pb.GenerateRequest(text=" " * limits.REQUEST_BYTES)).code() == EXHAUSTED
    wait_for(lambda: invalid() == before + 1)


@pytest.mark.parametrize(
    ("messages", "text", "in_thread"),
    [(1, "word " * 2000, False), (200, "a", True), (1, "a" * 2**17, True)],
    ids=["text", "values", "large"],
)
def test_a_body_is_parsed_off_the_event_loop_only_if_that_takes_long(
    front, monkeypatch, messages, text, in_thread
):
    def load(body):
        threads.append(threading.current_thread().name)
        raise RequestError("parsed")

    threads = []
    monkeypatch.setattr(request_body, "_load", load)
    post(front, "/v1/chat/completions", messages=[{"role": "user", "content": text}] * messages)
    assert [name.startswith("short-work") for name in threads] == [in_thread]


@pytest.mark.parametrize(
    ("path", "fields", "copies"),
    [
        ("/v1/completions", lambda text: {"prompt": ["x"] * 128, "regex": text}, 127),
        ("/v1/responses", lambda text: {"input": "x", "metadata": {"note": text}}, 2),
    ],
)
def test_copies_of_a_requests_fields_are_limited_and_take_budget(
    front, backend, monkeypatch, path, fields, copies
):
    used = budgets.REQUESTS.used
    status, text = post(front, path, **fields("a" * (limits.COPIED_BYTES // copies + 1)))
    assert status == 400 and f"exceed the limit of {limits.COPIED_BYTES}" in text
    wait_for(lambda: budgets.REQUESTS.used <= used)  # it is released after the answer has left
    monkeypatch.setattr(budgets.REQUESTS, "limit", budgets.REQUESTS.used + MIB // 2)
    assert post(front, path, **fields("a" * (MIB // 2 // copies)))[0] == 429
    assert not backend.opened


def test_values_in_an_object_are_counted_before_it_is_encoded_again(front, backend, stub, monkeypatch):
    monkeypatch.setattr(limits, "OBJECT_VALUES", 100)
    many, messages = {"enum": [0.5] * 100}, [{"role": "user", "content": "x"}]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": many}]}
    for path, fields in {
        "/v1/chat/completions": {"messages": messages, "chat_template_kwargs": many},
        "/v1/messages": {"messages": [call, *messages], "max_tokens": 1},
        "/v1/responses": {"input": "x", "tools": [{"type": "function", "name": "f", "parameters": many}]},
    }.items():
        status, text = post(front, path, **fields)
        assert status == 400 and "exceed the limit of 100" in text
    request = pb.ChatRequest(messages=messages, template_arguments=json.dumps(many))
    assert "exceed the limit of 100" in stub.Chat.future(request).details()


def test_the_event_loop_takes_in_one_large_piece_of_a_body_in_each_iteration():
    async def main():
        async def pieces():
            for _ in range(3):
                yield bytes(2**16)

        app, taken = {LARGE_PIECE_LOCK: asyncio.Lock()}, []
        request = SimpleNamespace(
            app=app, headers={}, content_length=0, content=SimpleNamespace(iter_any=pieces)
        )
        reads = asyncio.gather(*(read_body(request, SimpleNamespace(resize=taken.append)) for _ in range(20)))
        most = 0
        while not reads.done():
            before = len(taken)
            await asyncio.sleep(0)
            most = max(most, len(taken) - before)
        return most, await reads

    assert asyncio.run(main()) == (1, [bytes(3 * 2**16)] * 20)
