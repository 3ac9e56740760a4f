"""The request path, as a gRPC client sees it."""

import asyncio
import socket
import subprocess
import sys
import time
from dataclasses import replace

import grpc
import pytest

from crossfeed.cluster.router.metrics import REGISTRY
from crossfeed.core.errors import ErrorCode, RequestError, SetupError
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.proto import inference_pb2 as pb
from tests.support.scripted import EOS, HANG, ids, serving, wait_for

STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH


@pytest.fixture
def call(stub):
    return lambda **fields: (r.delta for r in stub.GenerateStream(pb.GenerateStreamRequest(request=fields)))


@pytest.fixture
def generate(call):
    def generate(**sampling):
        responses = list(call(text="Count:", sampling=sampling))
        assert [r.HasField("summary") for r in responses] == [False] * (len(responses) - 1) + [True]
        tokens = [token for response in responses for token in response.token_ids]
        assert responses[-1].summary.usage.completion_tokens == len(tokens)
        return "".join(response.text for response in responses), tokens, responses[-1].summary.finish_reason

    return generate


def failure(responses):
    with pytest.raises(grpc.RpcError) as caught:
        list(responses)
    return caught.value.code().name, caught.value.details()


def test_the_end_of_sequence_token_counts_but_is_not_shown(generate):
    assert generate() == (" one two three", [*ids(" one two three"), EOS], STOP)


def test_the_first_token_may_end_the_output(generate, backend):
    assert generate(max_tokens=1) == (" one", ids(" one"), LENGTH)
    assert generate(stop_token_ids=ids(" one")) == ("", ids(" one"), STOP)
    backend.say("")
    assert generate() == ("", [EOS], STOP)


def test_ignore_eos_keeps_the_callers_stop_tokens(generate, backend):
    backend.script = [[EOS], ids(" one"), ids(" two")]
    assert generate(ignore_eos=True, stop_token_ids=ids(" two")) == (" one", [EOS, *ids(" one two")], STOP)


@pytest.mark.parametrize("in_one_delta", [False, True])
def test_tokens_after_a_stop_string_are_dropped(generate, backend, in_one_delta):
    tokens = ids(" one two three four")
    backend.script = [*([tokens] if in_one_delta else [[token] for token in tokens]), HANG]
    assert generate(stop=["never", "ne tw"]) == (" o", tokens[:2], STOP)
    assert generate(stop=["ne tw"], max_tokens=2) == (" o", tokens[:2], STOP)
    assert backend.active == 0


def test_the_first_choice_s_first_message_comes_first_however_late_it_is(stub, front, backend):
    go_on, tokens = asyncio.Event(), ids(" one two three")
    backend.script = lambda child: [[token] for token in tokens] if child.index else [go_on, tokens]
    request = {"text": "Count:", "sampling": {"n": 2, "stop": [" two"]}}
    responses = stub.GenerateStream(pb.GenerateStreamRequest(request=request))
    wait_for(lambda: len(backend.opened) == 2 and backend.active == 1)
    front.loop.call_soon_threadsafe(go_on.set)
    assert [(r.delta.index, r.HasField("origin"), r.delta.text) for r in responses] == [
        (0, True, " one"),
        (1, False, " one"),
        (1, False, ""),
    ]


def test_held_text_is_released_when_the_match_fails_or_the_output_ends(call, generate):
    responses = call(text="Count:", sampling={"stop": ["one three", "three!"]})
    assert [response.text for response in responses] == [" ", "one tw", "o ", "", "three"]
    assert generate(stop=["one two"], max_tokens=1) == (" one", ids(" one"), LENGTH)


def test_half_a_character_is_held_back(call, generate, backend):
    backend.say("தமிழ் 🙂")
    texts = [response.text for response in call(text="Say:")]
    assert texts[0] == "" and "".join(texts) == "தமிழ் 🙂"
    assert generate(stop=["ழ"])[0] == "தமி"
    assert generate(max_tokens=1)[0] == "\ufffd"


def test_defaults_and_settings_reach_the_backend(call, backend):
    *_, last = call(text="Count:")
    list(call(text="Count:"))
    settings = {
        "max_tokens": 9,
        "seed": 0,
        "temperature": 0,
        "top_k": 5,
        "top_p": 0.5,
        "min_p": 0.25,
        "repetition_penalty": 2,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "logit_bias": {7: 3},
        "logprobs": 0,
    }
    list(call(model="alias", tokens={"ids": [5, 6]}, sampling={**settings, "stop_token_ids": [9]}))
    first, second, third = ((child.prompt, child.sampling) for child in backend.opened)
    assert first == (
        ids("Count:"),
        SamplingParams(254, seed=last.summary.seed, stop_token_ids=frozenset({EOS})),
    )
    assert second[1].seed != first[1].seed
    assert third == ([5, 6], SamplingParams(**settings, stop_token_ids=frozenset({9, EOS})))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "the prompt is empty"),
        ({"text": ""}, "the prompt is empty"),
        ({"tokens": {}}, "the prompt is empty"),
        ({"text": "x", "sampling": {"n": 0}}, "n must be between 1 and 128"),
        ({"text": "x", "sampling": {"n": 129}}, "n must be between 1 and 128"),
        ({"text": "x", "cache_salt": "s" * 1025}, "cache_salt: 1025 exceed the limit of 1024"),
        ({"tokens": {"ids": [5] * 256}}, "has 256 tokens, which leaves no room"),
        ({"text": " word" * 3000}, "has 3000 tokens"),
        ({"tokens": {"ids": [5] * 250}, "sampling": {"max_tokens": 7}}, "may be at most 6"),
        ({"tokens": {"ids": [5, 49152]}}, "token id 49152 in the prompt"),
        ({"tokens": {"ids": [-1]}}, "token id -1 in the prompt"),
        ({"text": "x", "sampling": {"max_tokens": 0}}, "max_tokens"),
        ({"text": "x", "sampling": {"temperature": float("nan")}}, "temperature"),
        ({"text": "x", "sampling": {"logit_bias": {2**40: 1}}}, "logit_bias"),
        ({"text": "x", "sampling": {"stop_token_ids": [50_000]}}, "stop_token_ids"),
        ({"text": "x", "sampling": {"stop": [""]}}, "a stop string must have"),
        ({"text": "x", "sampling": {"stop": ["x" * 129]}}, "a stop string must have"),
        ({"text": "x", "sampling": {"stop": ["x"] * 33}}, "at most 32 strings"),
    ],
)
def test_a_bad_request_never_reaches_the_backend(call, backend, fields, expected):
    code, message = failure(call(**fields))
    assert (code, backend.opened) == ("INVALID_ARGUMENT", [])
    assert expected in message


@pytest.mark.parametrize("name", ["other", "🙂" * 10_000], ids=["short", "huge"])
def test_another_model_is_not_found(call, name):
    assert failure(call(model=name, text="x"))[0] == "NOT_FOUND"


def test_requests_are_refused_while_starting(call, backend):
    backend.model = None
    assert failure(call(text="x")) == ("UNAVAILABLE", "the cluster is still starting")


def test_a_prompt_may_exceed_grpcs_default_message_size(call, backend):
    backend.model = replace(backend.model, max_context=2**21)
    *_, last = call(tokens={"ids": [49_000] * 1_500_000})
    assert last.summary.usage.prompt_tokens == 1_500_000


@pytest.mark.parametrize("code", ErrorCode)
def test_a_backend_error_becomes_its_status(call, backend, code):
    backend.script = [ids(" one"), RequestError("why", code)]
    assert failure(call(text="x")) == (code, "why")


def test_a_bug_is_logged_and_not_shown(call, backend, caplog):
    backend.script = [KeyError("secret")]
    code, message = failure(call(text="x"))
    assert code == "INTERNAL" and "secret" not in message
    assert "KeyError" in caplog.text and "scripted.py" in caplog.text
    assert "secret" not in caplog.text  # an exception's message may quote a prompt
    caplog.clear()


def test_cancelling_ends_the_work_even_if_the_reader_is_behind(stub, backend):
    backend.model = replace(backend.model, max_context=2**30)
    backend.script = [ids(" " * 64) * 1000] * 100_000
    responses = stub.GenerateStream(pb.GenerateStreamRequest(request={"text": "x"}))
    next(responses)
    relayed = None
    while relayed != (relayed := REGISTRY.get_sample_value("crossfeed_generated_tokens_total")):
        time.sleep(0.1)  # until flow control blocks the server's write
    assert backend.active == 1
    responses.cancel()
    wait_for(lambda: backend.active == 0)


def test_metrics_count_each_request_once(call, stub, generate, backend):
    def read():
        names = ["prompt_tokens_total", "cached_tokens_total", "generated_tokens_total"]
        names += ["time_to_first_token_seconds_count", "request_duration_seconds_count"]
        return [REGISTRY.get_sample_value(f"crossfeed_{name}") for name in names] + [
            REGISTRY.get_sample_value("crossfeed_requests_total", {"outcome": outcome}) or 0
            for outcome in ("stop", "length", "cancelled", "invalid")
        ]

    before = read()
    generate()
    generate(max_tokens=2)
    failure(call(text=""))
    backend.script = [ids(" one"), HANG]
    responses = stub.GenerateStream(pb.GenerateStreamRequest(request={"text": "Count:"}))
    next(responses)
    responses.cancel()
    wait_for(lambda: read()[-2] > before[-2])
    assert [now - then for now, then in zip(read(), before, strict=True)] == [6, 3, 7, 3, 2, 1, 1, 1, 1]


@pytest.mark.parametrize(("setting", "flag"), [("port", "--port"), ("http_port", "--http-port")])
def test_a_busy_port_names_its_flag(backend, setting, flag, capfd):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        with (
            pytest.raises(SetupError, match=f"port {port} .* in use.* {flag}$"),
            serving(backend, **{setting: port}),
        ):
            pass
    assert capfd.readouterr().err == ""


def test_the_api_server_imports_no_heavy_library():
    code = (
        "import sys, crossfeed.cluster.router.api.server;"
        "assert not {'torch', 'ray', 'transformers', 'opentelemetry'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
