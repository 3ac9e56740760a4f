"""What proxies, gateways and operators need of a waiting stream and of a refusal."""

import asyncio
import json
import logging
import socket

import pytest

from crossfeed.cluster.router.api import event_stream
from crossfeed.cluster.router.metrics import REGISTRY
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.proto import inference_pb2 as pb
from tests.cluster.router.api.test_budgets import HTTP2_PREFACE, connect, post
from tests.cluster.router.api.test_isolation import ask
from tests.cluster.router.api.test_openai import events, send
from tests.cluster.router.api.test_security import API, GENERATE, channel_to, fetch, grpc_status, keys  # noqa: F401
from tests.support.scripted import EOS, ScriptedBackend, api_server, ids, wait_for

QUESTION = [{"role": "user", "content": "x"}]
COMMENT = b": keep-alive\n\n"


@pytest.mark.parametrize("fails", [False, True])
def test_a_waiting_stream_gets_comments_before_and_between_tokens(front, backend, monkeypatch, fails):
    assert event_stream.KEEP_ALIVE_SECONDS <= 15
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.02)
    first, second = asyncio.Event(), asyncio.Event()
    backend.script = [
        first,
        ids(" one"),
        second,
        RequestError("late", ErrorCode.UNAVAILABLE) if fails else [EOS],
    ]
    with send(front, "/v1/completions", {"prompt": "x", "stream": True}) as connection:
        response, got = connection.getresponse(), b""
        for gate, awaited in ((first, 2 * COMMENT), (second, b"}\n\n" + COMMENT)):
            while awaited not in got:
                got += response.read1()
            front.loop.call_soon_threadsafe(gate.set)
        token, *_, last = events((got + response.read()).replace(COMMENT, b"").decode())
    assert (response.status, token["choices"][0]["text"], "error" in last) == (200, " one", fails)


def test_a_silent_grpc_connection_gets_pings(monkeypatch):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.1)
    ping = bytes.fromhex("000008060000000000")
    with (
        api_server(ScriptedBackend()) as front,
        socket.create_connection(("127.0.0.1", front.server.port), 30) as link,
    ):
        link.sendall(HTTP2_PREFACE)
        for _ in range(4):
            frames = b""
            while len(frames.partition(ping)[2]) < 8:
                received = link.recv(4096)
                assert received
                frames += received
            link.sendall(bytes.fromhex("000008060100000000") + frames.partition(ping)[2][:8])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [5] * 256}, "prompt"),
        ({"prompt": "x", "max_tokens": 256}, "prompt"),
        ({"prompt": "word " * 20_000, "stream": True}, "prompt"),
        ({"messages": [{"role": "user", "content": "word " * 300}]}, "messages"),
    ],
)
def test_a_context_overflow_has_openais_code_and_wording(front, stub, fields, param):
    status, text = post(front, "/v1/completions" if param == "prompt" else "/v1/chat/completions", **fields)
    error, wording = json.loads(text)["error"], "This model's maximum context length is 256 tokens"
    assert (status, error["code"], error["param"]) == (400, "context_length_exceeded", param)
    assert error["message"].startswith(wording)  # which LiteLLM looks for
    assert stub.Generate.future(pb.GenerateRequest(tokens={"ids": [5] * 256})).details().startswith(wording)


def test_every_refusal_is_counted_once_and_logged_with_its_field_or_route(keys, caplog):  # noqa: F811
    def invalid():
        return REGISTRY.get_sample_value("crossfeed_requests_total", {"outcome": "invalid"})

    def lines():
        return [record.fields for record in caplog.records if record.name == "crossfeed.requests"]

    def http(path, **fields):
        return lambda: fetch(front, path, API, json.dumps(fields).encode())

    def rpc(method=GENERATE, **fields):
        message = pb.GenerateRequest(**fields).SerializeToString()
        return lambda: (
            channel.unary_unary(method).future(message, metadata=[("authorization", f"Bearer {API}")]).code()
        )

    completions, chat, generate = "/v1/completions", "/v1/chat/completions", GENERATE[1:]
    refusals = [
        (http(completions, prompt="x", temperature=-1), completions, "temperature"),
        (http(completions, prompt="x", temperature="hot"), completions, "temperature"),
        (http(completions, prompt="x", model="other"), completions, "model"),
        (http(completions, prompt="x", stop=[""]), completions, "stop"),
        (http(completions, prompt=5), completions, "prompt"),
        (http(completions, prompt="x", **{"new\nline": 1, "other": 2}), completions, "new_line,other"),
        (http(chat, messages=QUESTION, tools=[{"function": {"name": "a b"}}]), chat, "tools"),
        (http(chat, messages=QUESTION, top_logprobs=2), chat, "top_logprobs"),
        (http(chat, messages=[]), chat, "messages"),
        (lambda: fetch(front, chat, API, b"{"), chat, None),
        (http("/v1/embeddings"), "POST:/v1/embeddings", None),
        (lambda: fetch(front, chat, API), f"GET:{chat}", None),
        (lambda: fetch(front, "/v1/models/other", API), "/v1/models/{name}", "model"),
        (lambda: fetch(front, chat, "wrong", b"{}"), chat, None),
        (lambda: ask(front, "POST", chat, Origin="https://a.example"), chat, "Origin"),
        (rpc(text="x", sampling={"top_p": 2}), generate, "top_p"),
        (rpc(text=" " * 2**25), generate, None),
        (rpc("/crossfeed.v1.InferenceService/Embed"), "crossfeed.v1.InferenceService/Embed", None),
        (lambda: grpc_status(channel, GENERATE), generate, None),
    ]
    caplog.set_level(logging.INFO, "crossfeed.requests")
    before = invalid()
    with api_server(ScriptedBackend(), **keys) as front, channel_to(front) as channel:
        for count, (refuse, call, param) in enumerate(refusals, 1):
            refuse()
            wait_for(lambda: len(lines()) == count)  # noqa: B023
            assert (lines()[-1]["call"], lines()[-1].get("param"), invalid() - before) == (call, param, count)
        with connect(front) as link:
            link.sendall(b"not HTTP\r\n\r\n")
            assert b" 400 " in link.recv(64)
    assert invalid() - before == len(refusals) + 1


def test_extra_keys_on_messages_and_hints_change_nothing(front, backend):
    part = {"type": "text", "text": "Green."}
    plain = [{"role": "user", "content": "A colour?"}, {"role": "assistant", "content": [part]}, *QUESTION]
    extra = [
        plain[0] | {"id": 5081, "images": []},
        plain[1] | {"sender": "Painter", "content": [part | {"annotations": [1]}], "function_call": None},
        *QUESTION,
    ]
    hints = {"verbosity": "low", "service_tier": "flex", "store": True, "prompt_cache_retention": "24h"}
    assert post(front, "/v1/chat/completions", messages=plain, seed=1)[0] == 200
    assert post(front, "/v1/chat/completions", messages=extra, seed=1, **hints)[0] == 200
    first, second = ((child.prompt, child.sampling, child.cache_salt) for child in backend.opened)
    assert first == second and post(front, prompt="x", **hints)[0] == 200
    status, text = post(
        front, "/v1/chat/completions", messages=[QUESTION[0] | {"function_call": {"name": "f"}}]
    )
    assert status == 400 and "use tool_calls" in text


def test_unknown_fields_are_refused_together_with_our_names(front, backend):
    fields = {"best_of": 2, "n_predict": 5, "temprature": 1, "mirostat": 2, "stream_options": {"other": 1}}
    status, text = post(front, prompt="x", **fields)
    assert status == 400 and set(json.loads(text)["error"]["message"].split("; ")) == {
        "best_of is not supported, except as 1",
        "n_predict is not supported: use max_tokens",
        "temprature is not supported: did you mean temperature?",
        "mirostat is not supported",
        "stream_options.other is not supported",
    }


def test_many_keys_are_refused_by_their_count(front, backend):
    many = {f"k{n}": 1 for n in range(1025)}
    for fields in (many, {"logit_bias": many}, {"stream_options": many}, {"messages": [many]}):
        status, text = post(front, "/v1/chat/completions", **{"messages": QUESTION, **fields})
        assert status == 400 and "exceed the limit of" in text


def test_a_null_media_key_on_a_text_part_is_unset(front, backend):
    def status(image_url):
        part = {"type": "text", "text": "Hi", "image_url": image_url}
        return post(front, "/v1/chat/completions", messages=[{"role": "user", "content": [part]}])[0]

    assert (status(None), status({"url": "data:,"})) == (200, 400)


def test_every_count_may_be_written_as_a_whole_float(front, backend):
    def status(**fields):
        return post(front, "/v1/chat/completions", messages=QUESTION, logprobs=True, **fields)[0]

    assert status(max_tokens=2.0, n=2.0, top_logprobs=1.0) == 200 and len(backend.opened) == 2
    assert {status(n=1.5), status(n=0.0), status(n=2**40), status(top_logprobs=21)} == {400}
