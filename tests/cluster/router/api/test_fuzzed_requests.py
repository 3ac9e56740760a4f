"""Requests drawn from the APIs' own schemas, with hostile values, are served or refused, and never a fault."""

import copy
import json
from contextlib import suppress

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from crossfeed.cluster.router.api import tokenize
from crossfeed.cluster.router.api.anthropic import messages
from crossfeed.cluster.router.api.openai import chat, completions, responses
from crossfeed.proto import inference_pb2 as pb
from tests.cluster.router.api.test_security import channel_to, fetch
from tests.support.families import END_ID, FAMILIES, FORECAST, TOOLS, write_family

SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"}
TEXTS = ["", "5", "user", "tool", "assistant", "clock", "none", "#", "{}", "[", "\\", "\0", "த🙂", "x" * 200]
TEXTS += [
    '{"a": "\\ud800"}',
    '{"a": NaN}',
    '{"$ref": "#"}',
    '{"properties": 5}',
    '{"required": [[]]}',
    "null",
]
NUMBERS = [0, 1, -1, 2, 256, 2**31 - 1, -(2**31), 2**63 - 1]
FLOATS = [0.0, 0.5, -1e300, float("inf"), float("nan")]
JSON = st.recursive(
    st.sampled_from([None, True, False, *NUMBERS, 10**400, *FLOATS, *TEXTS, "\ud800", "object", "array"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["5", "\ud800", "type"]), inner)
    ),
    max_leaves=3,
)
SCALARS = {
    FieldDescriptor.CPPTYPE_STRING: TEXTS,
    FieldDescriptor.CPPTYPE_INT32: NUMBERS[:-1],
    FieldDescriptor.CPPTYPE_INT64: NUMBERS,
    FieldDescriptor.CPPTYPE_ENUM: [0, 2, 3, 99],
    FieldDescriptor.CPPTYPE_DOUBLE: FLOATS,
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
}

CALL = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
BODIES = {
    "/v1/completions": (
        completions.CompletionBody,
        {"prompt": "x", "echo": True, "logprobs": 1, "logit_bias": {"5": 1}},
    ),
    "/v1/chat/completions": (
        chat.ChatBody,
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "x"}]},
                {"role": "assistant", "tool_calls": [CALL]},
                {"role": "tool", "content": "x", "tool_call_id": "1"},
            ],
            "tools": [{"type": "function", "function": {"name": "forecast", "parameters": FORECAST}}],
            "chat_template_kwargs": {"thinking": True},
        },
    ),
}
TEXT = {"type": "text", "text": "x"}
TURNS = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "x"},
                {"type": "tool_use", "id": "1", "name": "clock", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
    ],
    "tools": [{"name": "forecast", "input_schema": FORECAST}],
    "thinking": {"type": "enabled", "budget_tokens": 5},
}
BODIES |= {
    "/v1/responses": (
        responses.ResponsesBody,
        {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "x"}]},
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "x"}]},
                {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "x"},
            ],
            "tools": [{"type": "function", "name": "forecast", "parameters": FORECAST}],
            "reasoning": {"effort": "low"},
        },
    ),
    "/v1/messages": (messages.MessagesBody, {**TURNS, "max_tokens": 999}),
    "/v1/messages/count_tokens": (messages.MessagesBody, TURNS),
    "/tokenize": (tokenize._TokenizeBody, {"prompt": "x", "return_token_strs": True}),
    "/detokenize": (tokenize._DetokenizeBody, {"tokens": [5, 287]}),
}
COMPLETION_VARIATIONS = [
    {},
    {"stream": True, "stream_options": {"include_usage": True}},
    {"structured_outputs": {"regex": "a"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}},
    {"guided_grammar": 'root ::= "a"', "prompt_logprobs": 1, "bad_words": ["a"], "truncate_prompt_tokens": 1},
]
SCHEMA_FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
ALLOWED = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "forecast"}}]}
VARIATIONS = {
    "/v1/completions": COMPLETION_VARIATIONS,
    "/v1/chat/completions": [
        *COMPLETION_VARIATIONS,
        {"tool_choice": "required"},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": ALLOWED}, "continue_final_message": True},
    ],
    "/v1/responses": [
        {"stream": True, "metadata": {"a": "b"}},
        {"text": {"format": SCHEMA_FORMAT}},
        {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "forecast"}]}},
    ],
    "/v1/messages": [
        {"stream": True, "stop_sequences": ["a"]},
        {"output_config": {"format": SCHEMA_FORMAT}, "tool_choice": {"type": "tool", "name": "forecast"}},
    ],
}
CHAT = {"messages": [{"role": "user", "content": "x"}], "tools": TOOLS}
RESUME = {"origin": {"request_id": "a", "created": 1}, "choices": [{}]}
MESSAGES = {
    "Generate": [{"text": "x"}],
    "Chat": [CHAT, {**CHAT, "tool_mode": pb.TOOL_MODE_REQUIRED}],
    "GenerateStream": [{"request": {"text": "x"}}, {"request": {"text": "x"}, "resume": RESUME}],
    "ChatStream": [{"request": CHAT, "resume": RESUME}],
    "Tokenize": [{"chat": CHAT}, {}],
    "ListModels": [{}],
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "minimax_m3")


@pytest.fixture(autouse=True)
def calling(backend, checkpoint):
    """So that the parser, too, meets whatever a tool's schema has become."""
    backend.model, tokenizer = checkpoint
    backend.script = [tokenizer.encode(FAMILIES["minimax_m3"].calls).ids, [END_ID], [5] * 8192]


def field_names(body):
    schema = body.model_json_schema()
    return sorted(
        {name for part in (schema, *schema.get("$defs", {}).values()) for name in part["properties"]}
    )


def places(value):
    """Every container, with each key that it has."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner)


@pytest.mark.parametrize("path", BODIES)
def test_no_body_is_a_server_error(front, path):
    kind, valid = BODIES[path]
    names, statuses = [*field_names(kind), *kind.NEUTRAL, "$ref", "enum", "anyOf", "\ud800"], set()

    @settings(SEEDED, max_examples=150 if path in VARIATIONS else 50)
    @given(data=st.data())
    def attempt(data):
        body = copy.deepcopy({**valid, **data.draw(st.sampled_from(VARIATIONS.get(path, [{}])))})
        container, key = data.draw(st.sampled_from(list(places(body))))
        if isinstance(container, dict):
            key = data.draw(st.just(key) | st.sampled_from(names))
        container[key] = data.draw(JSON)
        status, text = fetch(front, path, body=json.dumps(body).encode())
        assert status in (200, 400, 404) and '"server_error"' not in text and '"api_error"' not in text, text
        statuses.add(status)

    attempt()
    assert {200, 400} <= statuses


def spoil(message, data):
    """Sets one field, at any depth."""
    field = data.draw(st.sampled_from(list(message.DESCRIPTOR.fields)))
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        value[data.draw(st.sampled_from(NUMBERS))] = data.draw(st.sampled_from(FLOATS))
    elif field.message_type:
        spoil((value[-1] if value else value.add()) if field.is_repeated else value, data)
    elif field.is_repeated:
        value.append(data.draw(st.sampled_from(SCALARS[field.cpp_type])))
    else:
        setattr(message, field.name, data.draw(st.sampled_from(SCALARS[field.cpp_type])))


@pytest.mark.parametrize(
    "method", list(pb.DESCRIPTOR.services_by_name["InferenceService"].methods), ids=lambda m: m.name
)
def test_no_message_is_unknown_or_internal(front, method):
    def status_of(raw):
        call = channel.unary_stream(f"/crossfeed.v1.InferenceService/{method.name}")(raw)
        with suppress(grpc.RpcError):
            list(call)
        return call.code().name

    @settings(SEEDED, max_examples=50)
    @given(data=st.data())
    def attempt(data):
        message = GetMessageClass(method.input_type)(**data.draw(st.sampled_from(MESSAGES[method.name])))
        for _ in range(data.draw(st.integers(1, 3)) if method.input_type.fields else 0):
            spoil(message, data)
        statuses.add(status_of(message.SerializeToString()))
        assert statuses <= {"OK", *REFUSALS}

    statuses = set()
    with channel_to(front) as channel:
        attempt()
        assert "OK" in statuses
        assert status_of(b"\xff\xff") == "INVALID_ARGUMENT"
