"""What the clients' arguments become on the wire."""

import asyncio
import inspect
import json
import subprocess
import sys

import pytest

import crossfeed
from crossfeed.proto import admin_pb2
from crossfeed.proto import inference_pb2 as pb
from tests.sdk.routers import WHOLE, piece

USER = {"role": "user", "content": "Hi"}
TOOL = {"name": "add", "parameters": {"type": "object"}, "strict": True}
VLLM_SAMPLING = {
    "min_tokens": 2,
    "allowed_token_ids": [1],
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
    "clamp_max_tokens": True,
}
VLLM_PROMPT = {
    "truncate_prompt_tokens": 9,
    "add_special_tokens": True,
    "continue_final_message": True,
    "add_generation_prompt": False,
    "thinking_token_budget": 0,
}


@pytest.fixture
def fake(router):
    return router(WHOLE)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0, "top_p": None, "stop": "ab"}, {"sampling": {"temperature": 0, "stop": ["ab"]}}),
        ({"json_schema": {"const": "é"}}, {"constraint": {"json_schema": '{"const": "é"}'}}),
        ({"regex": "a+", "json_schema": None}, {"constraint": {"regex": "a+"}}),
        ({"choice": ("a", "b")}, {"constraint": {"choice": {"texts": ["a", "b"]}}}),
        ({"priority": -1, "cache_salt": "s"}, {"priority": -1, "cache_salt": "s"}),
        ({"tools": [TOOL]}, {"tools": [TOOL | {"parameters": '{"type": "object"}'}]}),
        (
            {"tool_choice": TOOL, "parallel_tool_calls": False},
            {"tool_name": "add", "parallel_tool_calls": False},
        ),
        ({"tool_choice": "required"}, {"tool_mode": pb.TOOL_MODE_REQUIRED}),
        ({"template_arguments": {"a": 1}}, {"template_arguments": '{"a": 1}'}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"grammar": 'root ::= "a"'}, {"constraint": {"grammar": 'root ::= "a"'}}),
        (
            {"bad_words": "ab", "allowed_tools": "add"},
            {"sampling": {"bad_words": ["ab"]}, "allowed_tools": ["add"]},
        ),
        (VLLM_SAMPLING | VLLM_PROMPT, {"sampling": VLLM_SAMPLING, **VLLM_PROMPT}),
    ],
)
def test_each_option_reaches_its_field(fake, options, expected):
    with crossfeed.Client(fake.address, model="m") as client:
        client.chat([USER], **options)
    assert fake.calls[0].request.request == pb.ChatRequest(model="m", messages=[USER], **expected)


@pytest.mark.parametrize(
    ("method", "given", "options", "expected"),
    [
        ("generate", "x", {"max_tokens": 2**40}, "max_tokens"),
        ("generate", "\ud800", {}, "the prompt"),
        ("generate", b"bytes", {}, "the prompt"),
        ("generate", ["a", "b"], {}, "the prompt"),
        ("generate", "x", {"regex": "a", "choice": ["a"]}, "choice and regex cannot"),
        ("generate", "x", {"choice": "yes"}, "choice is not valid: it must be a list"),
        ("generate", "x", {"json_schema": {"const": {1}}}, "json_schema"),
        ("generate", "x", {"request_id": "a\nb"}, "request_id must be one line"),
        ("chat", "Hi", {}, "the conversation is not valid: it must be a list"),
        ("chat", [{"role": "user", "text": "Hi"}], {}, '"text"'),
        ("chat", [{"role": "user", "content": [{"type": "image_url"}]}], {}, "only text.*'image_url' part"),
        ("chat", [{"role": "user", "content": [{"type": "text"}]}], {}, "a part of a message must be"),
        ("chat", [USER], {"tools": [{"type": "function", "function": TOOL}]}, "tools .* OpenAI's wrapper"),
        ("chat", [USER], {"tool_choice": {"function": TOOL}}, "tool_choice .* OpenAI's wrapper"),
        ("chat", [{"role": "assistant", "tool_calls": [{"function": TOOL}]}], {}, "OpenAI's wrapper"),
        ("generate", "x", {"request_id": "orders/17"}, "request_id must be 1 to 64"),
        ("generate", "x", {"timeout": float("nan")}, "timeout"),
        ("apply", "deployment.yaml", {}, "pathlib.Path"),
        ("chat", [USER], {"tool_choice": "add"}, "tool_choice"),
        ("chat", [USER], {"tool_choice": {"name": None}}, "tool_choice"),
        ("chat", [USER], {"allowed_tools": []}, "allowed_tools .* empty"),
        ("generate", "x", {"allowed_token_ids": ()}, "allowed_token_ids .* empty"),
    ],
)
def test_a_mistake_names_the_argument(closed_address, method, given, options, expected):
    with (
        crossfeed.Client(closed_address, retries=0) as client,
        pytest.raises(crossfeed.InvalidRequestError, match=expected),
    ):
        getattr(client, method)(given, **options)


def test_text_parts_are_joined_as_over_http(connect, fake):
    parts = [{"type": "text", "text": text} for text in ("வணக்கம்", "🙂")]
    connect(fake.address).chat([{"role": "user", "content": parts}])
    assert fake.calls[0].request.request.messages[0].content == "வணக்கம்\n🙂"


def test_a_huge_timeout_is_none(connect, fake):
    assert connect(fake.address).generate("x", timeout=sys.maxsize).text == "<1>"


def test_an_async_client_refuses_a_second_loop(fake):
    client = crossfeed.AsyncClient(fake.address)
    with asyncio.Runner() as first:
        assert first.run(client.generate("x")).text == "<1>"
        with pytest.raises(RuntimeError, match="event loop of its first call"):
            asyncio.run(client.generate("x"))
        first.run(client.aclose())


def test_an_unknown_option_is_a_type_error(connect, closed_address):
    for option in ("max_token", "tools"):
        with pytest.raises(TypeError, match=option):
            connect(closed_address).generate("x", **{option: 1})


def test_an_answer_goes_back_into_the_conversation(connect, router):
    call = {"id": "c", "name": "add", "arguments": "{}"}
    fake = router([piece(1, first=True, last=True, reasoning="so", tool_calls=[call])])
    client = connect(fake.address)
    answer = client.chat([USER])
    as_objects = {**answer.message, "tool_calls": answer.tool_calls}
    client.chat([json.loads(json.dumps(answer.message)), as_objects])
    expected = pb.Message(role="assistant", content="<1>", reasoning="so", tool_calls=[call])
    assert fake.calls[1].request.request.messages[:] == [expected, expected]


def test_settings_come_from_the_environment_unless_given(connect, fake, monkeypatch):
    monkeypatch.setenv("CROSSFEED_ADDRESS", fake.address)
    monkeypatch.setenv("CROSSFEED_API_KEY", "set\n")
    connect().generate("x", request_id="mine", traceparent="00-1")
    connect(api_key="given", admin_key="admin").generate("x")
    first, second = (call.metadata for call in fake.calls)
    assert (first["authorization"], first["x-request-id"], first["traceparent"]) == (
        "Bearer set",
        "mine",
        "00-1",
    )
    assert second["authorization"] == "Bearer given"


@pytest.mark.parametrize(
    "settings", [{"address": []}, {"address": "a:1,"}, {"api_key": "sé"}, {"retries": -1}, {"tls": "ca.pem"}]
)
def test_a_bad_setting_is_refused_at_once(connect, settings):
    with pytest.raises(crossfeed.InvalidRequestError) as caught:
        connect(**settings)
    assert "sé" not in str(caught.value)


def test_loopback_bypasses_a_proxy(connect, fake, closed_address, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("grpc_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://{closed_address}")
    assert connect(fake.address).generate("x").text == "<1>"


def test_the_types_have_every_field_of_the_protocol():
    messages = vars(pb) | vars(admin_pb2) | {"Status": admin_pb2.GetStatusResponse, "Chunk": pb.Choice}
    names = messages.keys() & set(crossfeed.__all__) - {"Choice"}
    assert len(names) > 15
    for name in names:
        fields = set(messages[name].DESCRIPTOR.fields_by_name) - {"position"}
        assert set(getattr(crossfeed, name).__annotations__) == fields, name


def test_the_clients_have_the_same_methods():
    def methods(kind):
        public = (name for name in vars(kind) if name == "__init__" or not name.startswith("_"))
        return {
            name: inspect.signature(getattr(kind, name)).parameters for name in public if "close" not in name
        }

    assert methods(crossfeed.Client) == methods(crossfeed.AsyncClient)


def test_imports_are_lazy_and_light():
    code = """
import sys, crossfeed.core.protocol.sampling
assert "grpc" not in sys.modules
from crossfeed import *
assert not {"pydantic", "aiohttp", "numpy", "crossfeed.cluster"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
