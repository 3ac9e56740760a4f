"""The Responses API, through the openai package."""

import json
from itertools import groupby

import openai
import pydantic
import pytest
from openai.types.responses import Response

from crossfeed.core.errors import ErrorCode, RequestError
from tests.cluster.router.api.test_security import fetch
from tests.support.events import RESPONSES_EVENT, valid_events
from tests.support.families import CALLS, FAMILIES, FORECAST

FAMILY = FAMILIES["deepseek_v4"]
WITH_CALLS = FAMILY.thought.format("सोच") + "Let me look.\n\n" + FAMILY.calls
TOOLS = [
    {"type": "function", "name": "forecast", "parameters": FORECAST},
    {"type": "function", "name": "clock"},
]
REQUEST = {"input": "Weather?", "instructions": "Be brief.", "tools": TOOLS, "reasoning": {"effort": "high"}}


def events_of(front, **request):
    status, text = fetch(front, "/v1/responses", body=json.dumps({**request, "stream": True}).encode())
    assert status == 200, text
    events = valid_events(text, RESPONSES_EVENT)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def check_output(response):
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("सोच", "Let me look.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 10)
    assert len({item.id for item in response.output}) == 4 and calls[0].call_id != calls[1].call_id


@pytest.mark.parametrize("step", [1, 70, 1000])
def test_every_event_is_valid_and_the_deltas_join_to_the_items(front, model, step):
    model.say(WITH_CALLS, step=step)
    events = events_of(front, **REQUEST)
    text = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done "
    call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done "
    order = (
        f"created in_progress {text.format('reasoning_text')}{text.format('output_text')}{call * 2}completed"
    )
    assert [kind.removeprefix("response.") for kind, _ in groupby(e["type"] for e in events)] == order.split()
    check_output(Response.model_validate(events[-1]["response"]))
    for index, item in enumerate(events[-1]["response"]["output"]):
        own = [event for event in events if event.get("item_id") == item["id"]]
        assert {event["output_index"] for event in own} == {index}
        assert "".join(e.get("delta", "") for e in own) == (
            item.get("arguments") or item["content"][0]["text"]
        )


def test_a_tool_loop_gives_the_prompt_that_chat_completions_gives(client, model):
    model.say(WITH_CALLS)
    whole = client.responses.with_raw_response.create(**REQUEST)
    check_output(Response.model_validate(json.loads(whole.text)))
    with client.responses.stream(model="", **REQUEST) as stream:
        response = stream.get_final_response()
    check_output(response)
    assert response.usage.input_tokens_details.cached_tokens == 1

    calls = response.output[2:]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": call.name} for call in calls
    ]
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}, *response.output]
    client.responses.create(**REQUEST | {"input": [*history, *reversed(results)]})
    prompt = model.prompt
    tool_calls = [{"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Let me look.", "reasoning": "सोच", "tool_calls": tool_calls},
        *({"role": "tool", "tool_call_id": call.call_id, "content": call.name} for call in calls),
    ]
    tools = [{"function": {name: value for name, value in t.items() if name != "type"}} for t in TOOLS]
    client.chat.completions.create(model="", messages=messages, tools=tools, reasoning_effort="high")
    assert prompt == model.prompt and "सोच" in prompt


def test_text_format_constrains_the_output(client, model, backend):
    class City(pydantic.BaseModel):
        name: str

    model.say('{"name": "Pune"}')
    assert client.responses.parse(input="?", text_format=City).output_parsed == City(name="Pune")
    assert '"required": ["name"]' in backend.opened[0].sampling.grammar


def test_settings_reach_the_engine_and_are_repeated(front, model, backend):
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]}
    settings = {"max_output_tokens": 2, "temperature": 0.5, "tool_choice": allowed, "metadata": {"a": "b"}}
    text = {"format": {"type": "json_schema", "name": "any", "schema": {}}, "verbosity": "low"}
    last = events_of(front, input="?", tools=TOOLS, store=True, top_k=3, text=text, **settings)[-1]
    assert last["type"] == "response.incomplete" and settings.items() <= last["response"].items()
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert last["response"]["output"][0]["status"] == "incomplete" and last["response"]["store"] is False
    sampling = backend.opened[0].sampling
    assert sampling.top_k == 3 and "clock" in sampling.grammar and "forecast" not in sampling.grammar


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"tools": [*TOOLS, {"type": "web_search"}]}, "web_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": [{"text": "?", "image_url": "data:,"}]}]}, "image_url"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"n": 2}, "n "),
        ({"tools": [{"type": "function", "name": "a", "input_schema": FORECAST}]}, "input_schema"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "content": "Rain"}]}, "output: Field"),
    ],
)
def test_what_is_not_served_is_refused_by_name(client, model, fields, name):
    with pytest.raises(openai.BadRequestError, match=name):
        client.responses.create(input="?", extra_body=fields)


def test_a_tool_may_have_every_key_that_the_openai_package_knows(client, model):
    hints = {"async": False, "allowed_callers": ["direct"], "defer_loading": True, "output_schema": {}}
    assert client.responses.create(input="?", tools=[TOOLS[0] | hints]).tools[0].name == "forecast"


def test_an_error_in_a_stream_fails_the_response(front, client, model):
    model.say("Half", RequestError("gone", ErrorCode.UNAVAILABLE))
    failed, error = events_of(front, input="?")[-2:]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert (error["type"], error["message"]) == ("error", "gone")
    with pytest.raises(openai.APIError, match="gone"):
        list(client.responses.create(input="?", stream=True))


def test_a_strict_tool_may_have_the_annotations_that_frameworks_write(client, model, backend):
    """The Agents SDK's tools are strict by default, and a tag-based format builds its grammar by hand."""
    annotations = {
        "title": "forecast_args",
        "description": "Where",
        "$schema": "https://json-schema.org/draft/2020-12/schema",
    }
    client.responses.create(
        input="?", tools=[TOOLS[0] | {"parameters": FORECAST | annotations, "strict": True}]
    )
    assert "forecast" in backend.opened[0].sampling.grammar


def test_a_call_ends_the_match_of_a_stop_string(front, model):
    model.say(WITH_CALLS + "Done")
    output = events_of(front, **REQUEST, stop=[".Done"])[-1]["response"]["output"]
    assert [item["content"][0]["text"] for item in output if item["type"] == "message"] == [
        "Let me look.",
        "Done",
    ]


def test_a_call_that_is_cut_off_is_incomplete_also_after_text_between_calls(front, model):
    model.say(WITH_CALLS + "And:" + FAMILY.calls.partition("411")[0])
    tokens = sum(map(len, front.backend.script[:-1]))
    output = events_of(front, **REQUEST, max_output_tokens=tokens)[-1]["response"]["output"]
    calls = [item["status"] for item in output if item["type"] == "function_call"]
    assert calls == ["completed", "completed", "incomplete"]
