"""The Messages API, through the anthropic package."""

import json
from itertools import groupby

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message

from crossfeed.core.errors import ErrorCode, RequestError
from tests.cluster.router.api.test_security import fetch
from tests.support.events import MESSAGES_EVENT, valid_events
from tests.support.families import CALLS, FAMILIES, FORECAST
from tests.support.scripted import ScriptedBackend, serving

FAMILY = FAMILIES["deepseek_v4"]
WITH_CALLS = FAMILY.thought.format("सोच") + "Let me look.\n\n" + FAMILY.calls
TOOLS = [
    {"name": "forecast", "input_schema": FORECAST},
    {"name": "clock", "input_schema": {"type": "object"}},
]
PLAIN = {"model": "", "max_tokens": 2000, "messages": [{"role": "user", "content": "Weather?"}]}
SYSTEM = [
    {"type": "text", "text": "Be"},
    {"type": "text", "text": "brief.", "cache_control": {"type": "ephemeral"}},
]
REQUEST = PLAIN | {"system": SYSTEM, "tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}


def client_of(url, key="none"):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=direct)


@pytest.fixture
def messages(front, model):
    with client_of(front.url) as client:
        yield client.messages


def events_of(front, request):
    status, text = fetch(front, "/v1/messages", body=json.dumps({**request, "stream": True}).encode())
    assert status == 200, text
    return valid_events(text, MESSAGES_EVENT)


def check_content(message):
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("सोच", "Let me look.", "tool_use")
    assert thinking.signature and [(call.name, call.input) for call in calls] == CALLS


@pytest.mark.parametrize("step", [1, 70, 1000])
def test_every_event_is_valid_and_they_join_to_the_whole_message(front, messages, model, backend, step):
    model.say(WITH_CALLS, step=step)
    order = [key for key, _ in groupby((e["type"], e.get("index")) for e in events_of(front, REQUEST))]
    blocks = [(f"content_block_{part}", index) for index in range(4) for part in ("start", "delta", "stop")]
    assert order == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]

    whole = Message.model_validate(messages.with_raw_response.create(**REQUEST).json())
    with messages.stream(**REQUEST) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        check_content(message)
        usage = message.usage
        assert (usage.cache_read_input_tokens, usage.input_tokens) == (1, len(backend.opened[0].prompt) - 1)
    assert whole.usage.output_tokens == streamed.usage.output_tokens > 100


def test_a_tool_loop_gives_the_prompt_that_chat_completions_gives(messages, client, model, backend):
    model.say(WITH_CALLS)
    reply = messages.create(**REQUEST)
    first, second = reply.content[2:]
    results = [
        {"type": "tool_result", "tool_use_id": second.id, "content": "No clock", "is_error": True},
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "Rain"}]},
        {"type": "text", "text": "So?"},
    ]
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    request = REQUEST | {"messages": PLAIN["messages"] + turns}
    messages.create(**request)
    prompt = model.prompt
    del request["max_tokens"]
    assert messages.count_tokens(**request).input_tokens == len(backend.opened[-1].prompt)

    calls = [
        {"id": c.id, "function": {"name": c.name, "arguments": json.dumps(c.input)}} for c in (first, second)
    ]
    history = [
        {"role": "system", "content": "Be\nbrief."},
        *PLAIN["messages"],
        {"role": "assistant", "content": "Let me look.", "reasoning": "सोच", "tool_calls": calls},
        {"role": "tool", "tool_call_id": first.id, "content": "Rain"},
        {"role": "tool", "tool_call_id": second.id, "content": "Error: No clock"},
        {"role": "user", "content": "So?"},
    ]
    tools = [{"function": {"name": tool["name"], "parameters": tool["input_schema"]}} for tool in TOOLS]
    client.chat.completions.create(model="", messages=history, tools=tools, reasoning_effort="high")
    assert prompt == model.prompt and "सोच" in prompt


def test_a_last_assistant_message_is_continued(messages, model):
    def reply_after(prefill):
        return messages.create(
            **PLAIN | {"messages": [*PLAIN["messages"], {"role": "assistant", "content": prefill}]}
        )

    model.say(" rain.")
    messages.create(**PLAIN)
    opening = model.prompt
    assert reply_after("It will").content[0].text == " rain." and model.prompt == opening + "It will"
    reply_after("")
    assert model.prompt == opening


def test_a_history_that_ends_with_a_call_can_be_counted(messages, model):
    def count(*content):
        history = [*PLAIN["messages"], {"role": "assistant", "content": list(content)}]
        return messages.count_tokens(model="", messages=history).input_tokens

    text, call = {"type": "text", "text": "So"}, {"type": "tool_use", "id": "1", "name": "clock", "input": {}}
    assert count(text, call) > count(text)


def test_thinking_is_off_unless_asked_for_and_has_its_budget(messages, model, backend):
    for thinking, ending, budget in [
        (anthropic.omit, "</think>", False),
        ({"type": "adaptive"}, "<think>", False),
        ({"type": "enabled", "budget_tokens": 77}, "<think>", True),
    ]:
        messages.create(**PLAIN, thinking=thinking)
        assert model.prompt.endswith(ending) and ("{0,77}" in backend.opened[-1].sampling.grammar) == budget
    messages.create(**PLAIN, extra_body={"chat_template_kwargs": {"thinking": True}})
    assert model.prompt.endswith("<think>")


def test_tool_choice_and_output_format_constrain_the_output(messages, model, backend):
    class City(pydantic.BaseModel):
        name: str

    model.say('{"name": "Pune"}')
    assert messages.parse(**PLAIN, output_format=City).parsed_output == City(name="Pune")
    messages.create(**PLAIN, tools=TOOLS, tool_choice={"type": "any"})
    messages.create(**PLAIN, tools=TOOLS, tool_choice={"type": "tool", "name": "clock"})
    schema, any_tool, clock = (request.sampling.grammar for request in backend.opened)
    assert (
        '"required": ["name"]' in schema
        and "forecast" in any_tool
        and "forecast" not in clock
        and "clock" in clock
    )
    model.say(FAMILY.calls)
    one = messages.create(
        **PLAIN, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True}
    )
    assert [block.name for block in one.content] == ["forecast"]


def test_stop_reasons(messages, model):
    def stop(**fields):
        message = messages.create(**PLAIN | fields)
        return message.content[0].text[:4], message.stop_reason, message.stop_sequence

    assert stop() == ("Fine", "end_turn", None)
    assert stop(stop_sequences=["x", "ne"]) == ("Fi", "stop_sequence", "ne")
    assert stop(stop_sequences=["F"]) == ("", "stop_sequence", "F")
    assert stop(max_tokens=3) == ("Fin", "max_tokens", None)
    model.say("a" * 9000, step=1000)
    assert stop(max_tokens=9000) == ("aaaa", "model_context_window_exceeded", None)


def test_a_call_that_was_cut_off_can_be_sent_back(messages, model):
    model.say(FAMILY.calls)
    reply = messages.create(**PLAIN | {"max_tokens": 110}, tools=TOOLS)
    assert reply.stop_reason == "max_tokens" and reply.content[0].input["invalid_json"].startswith('{"city"')
    result = {"type": "tool_result", "tool_use_id": reply.content[0].id}
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    messages.create(**PLAIN | {"messages": PLAIN["messages"] + turns}, tools=TOOLS)


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "other"}, 404, "not_found_error", "'other'"),
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        ({"tools": [{"type": "web_search_20250305"}]}, 400, "invalid_request_error", "web_search_20250305"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            400,
            "invalid_request_error",
            "image",
        ),
        (
            {"messages": [{"role": "user", "content": "x" * 9000}]},
            400,
            "invalid_request_error",
            "prompt is too long",
        ),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": "?", "image_url": "data:,"}]}
                ]
            },
            400,
            "invalid_request_error",
            "image_url",
        ),
        ({"mcp_servers": [{}]}, 400, "invalid_request_error", "mcp_servers"),
        ({}, 429, "rate_limit_error", "full"),
    ],
)
def test_errors_are_anthropics(messages, backend, fields, status, kind, words):
    backend.script = [RequestError("full", ErrorCode.RESOURCE_EXHAUSTED)]
    with pytest.raises(anthropic.APIStatusError) as caught:
        messages.create(**PLAIN, stream=True, extra_body=fields)
    body = ErrorResponse.model_validate(caught.value.body)
    assert (caught.value.status_code, body.error.type) == (status, kind) and words in body.error.message
    assert body.request_id and caught.value.request_id == body.request_id


def test_an_error_in_a_stream_is_its_last_event(front, messages, model):
    model.say("Half", RequestError("gone", ErrorCode.UNAVAILABLE))
    assert events_of(front, PLAIN)[-1]["error"] == {"type": "overloaded_error", "message": "gone"}
    with pytest.raises(anthropic.APIStatusError, match="gone"):
        list(messages.create(**PLAIN, stream=True))


def test_the_key_comes_as_x_api_key(tmp_path):
    (tmp_path / "keys").write_text("secret")
    with serving(ScriptedBackend(), api_key_file=tmp_path / "keys") as (_, url):
        with client_of(url, "secret") as client:  # adaptive thinking suits a model that never reasons
            reply = client.messages.create(**PLAIN, thinking={"type": "adaptive"})
            assert reply.content[0].text == " one two three"
        with client_of(url, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as caught:
            client.messages.count_tokens(model="", messages=PLAIN["messages"])
    assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"
