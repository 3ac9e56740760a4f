"""The Responses, Messages and tokenizing routes have the protections of the completions routes."""

import asyncio
import json
import logging

import pytest

from crossfeed.cluster.router.api import event_stream
from crossfeed.cluster.router.frontend import budgets
from crossfeed.cluster.router.metrics import REGISTRY
from crossfeed.core.errors import ContextLengthError, ErrorCode, RequestError
from tests.cluster.router.api.test_isolation import ask
from tests.cluster.router.api.test_openai import send
from tests.cluster.router.api.test_security import API, fetch, keys  # noqa: F401
from tests.support.events import MESSAGES_EVENT, RESPONSES_EVENT, valid_events
from tests.support.families import END, END_ID
from tests.support.scripted import HANG, ScriptedBackend, api_server, ids, wait_for

MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
BODIES = {
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
STREAMS = {"/v1/responses": RESPONSES_EVENT, "/v1/messages": MESSAGES_EVENT}


@pytest.mark.parametrize("path", BODIES)
def test_a_body_needs_budget_and_a_refusal_is_counted(front, backend, monkeypatch, path):
    def post(**fields):
        return fetch(front, path, body=json.dumps(BODIES[path] | fields).encode())

    def invalid():
        return REGISTRY.get_sample_value("crossfeed_requests_total", {"outcome": "invalid"})

    before = invalid()
    assert post(service_tier="flex")[0] == 200
    status, text = post(first=1, second=2)
    assert status == 400 and "first is not supported; second is not supported" in text
    assert invalid() == before + 1
    monkeypatch.setattr(budgets.REQUESTS, "limit", 0)
    assert post()[0] == 429


@pytest.mark.parametrize("path", STREAMS)
def test_a_waiting_stream_gets_comments_and_then_its_error(front, backend, monkeypatch, path):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.02)
    gate = asyncio.Event()
    backend.script = [gate, RequestError("late", ErrorCode.UNAVAILABLE)]
    with send(front, path, BODIES[path] | {"stream": True}) as connection:
        response = connection.getresponse()
        assert response.readline() + response.readline() == b": keep-alive\n\n"
        front.loop.call_soon_threadsafe(gate.set)
        (event,) = valid_events(response.read().decode(), STREAMS[path])
    assert (event["type"], event["error"]["message"]) == ("error", "late")


@pytest.mark.parametrize("path", STREAMS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_request(front, backend, path, stream):
    backend.script = [ids(" one"), HANG]
    with send(front, path, BODIES[path] | {"stream": stream}):
        wait_for(lambda: backend.active == 1)
    wait_for(lambda: backend.active == 0)


LONG = [{"role": "user", "content": "word " * 300}]
UNENFORCEABLE = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 5}}
CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        ("/v1/responses", {"input": LONG}, "input", "context_length_exceeded"),
        ("/v1/responses", {"max_output_tokens": 999}, "input", "max_output_tokens may be at most"),
        ("/v1/responses", {"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens must be"),
        ("/v1/responses", {"reasoning": {"effort": "low"}}, "reasoning.effort", "but reasoning.effort asks"),
        ("/v1/responses", {"text": {"format": UNENFORCEABLE}}, "text.format", "uniqueItems"),
        (
            "/v1/responses",
            {"max_tokens": 5},
            "max_tokens",
            "max_tokens is not supported: use max_output_tokens",
        ),
        ("/v1/responses", {"response_format": {}}, "response_format", "use text.format"),
        ("/v1/responses", {"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ("/v1/messages", THINKING, "thinking", "but thinking asks"),
        ("/v1/messages/count_tokens", THINKING, "thinking", "but thinking asks"),
        ("/v1/messages", {"stop_sequences": [""]}, "stop_sequences", "a stop string must have"),
        ("/v1/messages", {"max_output_tokens": 5}, "max_output_tokens", "use max_tokens"),
        ("/tokenize", {"model": "other"}, "model", "'other'"),
        ("/detokenize", {"model": "other"}, "model", "'other'"),
        ("/detokenize", {"tokens": [99_999]}, "tokens", "outside the vocabulary"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens", "max_completion_tokens must be"),
        (CHAT, {"guided_regex": ""}, "guided_regex", "the regex is empty"),
        (CHAT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "must be -1"),
        (CHAT, {"thinking_token_budget": -2}, "thinking_token_budget", "must be -1"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_does(front, backend, caplog, path, fields, param, words):
    caplog.set_level(logging.INFO, "crossfeed.requests")
    status, text = fetch(front, path, body=json.dumps(BODIES.get(path, MESSAGES) | fields).encode())
    assert status in (400, 404) and words in text
    assert caplog.records[-1].fields["param"] == json.loads(text)["error"].get("param", param) == param


def test_an_overflow_keeps_its_code_after_a_keep_alive_comment(front, backend, monkeypatch):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.02)
    backend.script = [gate := asyncio.Event(), ContextLengthError(256, "the prompt has more")]
    with send(front, "/v1/responses", {"input": "Hi", "stream": True}) as connection:
        response = connection.getresponse()
        front.loop.call_soon_threadsafe(gate.set)
        (event,) = valid_events(response.read().decode(), RESPONSES_EVENT)
    assert event["code"] == event["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/tokenize", "/detokenize"])
def test_the_log_has_the_model_of_a_call_that_only_tokenizes(front, backend, caplog, path):
    caplog.set_level(logging.INFO, "crossfeed.requests")
    assert fetch(front, path, body=json.dumps(BODIES[path] | {"model": "alias"}).encode())[0] == 200
    assert caplog.records[-1].fields["model"] == "smol"


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("headers", [{"Origin": "https://a.example"}, {"Host": "a.example"}])
def test_a_foreign_origin_or_host_is_refused(front, backend, path, headers):
    assert ask(front, "POST", path, json.dumps(BODIES[path]), **headers).status == 403


def test_each_key_has_one_cache_on_every_route(keys):  # noqa: F811
    backend = ScriptedBackend()
    with api_server(backend, **keys) as front:
        for key in (API, "api-key-1"):
            for path in (CHAT, *STREAMS):
                ask(front, "POST", path, json.dumps(BODIES.get(path, MESSAGES)), x_api_key=key)
    salts = [child.cache_salt for child in backend.opened]
    assert salts == [salts[0]] * 3 + [salts[3]] * 3 and salts[0] != salts[3]


def test_no_text_of_a_responses_or_messages_request_ends_a_turn(front, model):
    def bodies(text):
        schema = {"type": "object", "description": text}
        tool = {"name": "clock", "description": text}
        items = [
            {"role": "user", "content": text},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]},
            {"type": "function_call", "call_id": text, "name": "clock", "arguments": text},
            {"type": "function_call_output", "call_id": text, "output": text},
        ]
        call = {"type": "tool_use", "id": text, "name": "clock", "input": {text: text}}
        turns = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": text}, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": text, "content": text}]},
            {"role": "assistant", "content": text},
        ]
        function, custom = {"type": "function", "parameters": schema}, {"input_schema": schema}
        custom["input_examples"] = [{text: text}]
        yield "/v1/responses", {"instructions": text, "input": items, "tools": [tool | function]}
        yield "/v1/messages", {"system": text, "messages": turns, "tools": [tool | custom], "max_tokens": 9}

    # Like Llama 3's <|end_of_text|>, END is an EOS that neither the template nor the tokenizer names.
    for path, body in bodies(END):
        assert fetch(front, path, body=json.dumps(body).encode())[0] == 200
        assert model.prompt.count(END) >= 6 and END_ID not in front.backend.opened[-1].prompt


@pytest.mark.parametrize(("path", "field"), [("/v1/responses", "input"), ("/v1/messages", "messages")])
def test_a_key_that_changes_a_messages_meaning_is_refused(front, backend, path, field):
    def post(**extra):
        history = [{"role": "assistant", "content": "So", **extra}, *MESSAGES["messages"]]
        return fetch(front, path, body=json.dumps(BODIES[path] | {field: history}).encode())

    assert post(sender="Painter", images=[], tool_calls=None)[0] == 200
    for key in ("images", "tool_calls", "function_call", "tools"):
        status, text = post(**{key: [{"id": "1"}]})
        assert status == 400 and key in text
