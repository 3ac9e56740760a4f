"""The Responses and Messages APIs, through unmodified clients, against a real cluster with real weights and a key."""

import json
import os
import re
import subprocess
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import anthropic
import openai
import psutil
import pydantic
import pytest

from crossfeed import Client
from crossfeed.models.checkpoint import fetch_config, fetch_weights
from tests.support.events import MESSAGES_EVENT, RESPONSES_EVENT, valid_events
from tests.support.scripted import SMOLLM
from tests.support.serving import serving

ROOT = Path(__file__).parents[2]
KEY, MODEL, QUESTION = "key-of-the-tests", "smol", "What is the weather in Paris?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# SmolLM2 was not trained to call tools, but it follows examples. A model that was would take minutes on a CPU.
TEMPLATE = r"""
{%- macro turn(role, text) %}{{ '<|im_start|>' + role + '\n' + text + '<|im_end|>\n' }}{% endmacro %}
{%- macro call(name, arguments) -%}
{{ '<tool_call>\n' + {'name': name, 'arguments': arguments} | tojson + '\n</tool_call>' }}
{%- endmacro %}
{%- for city in ['Rome', 'Oslo', 'Lima'] if tools %}
{{- turn('user', 'What is the weather in ' + city + '?') }}
{{- turn('assistant', call(tools[0].function.name, {'city': city})) }}
{{- turn('tool', 'It is cold in ' + city + '.') + turn('assistant', 'It is cold in ' + city + '.') }}
{%- endfor %}
{%- for m in messages %}
{%- set f = m.tool_calls[0].function if m.tool_calls %}
{{- turn(m.role, call(f.name, f.arguments) if f else m.content) }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}"""
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_TELEMETRY": "False",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}


class Capital(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def frameworks():
    """Starts before the cluster, since its imports take as long."""
    subprocess.run([ROOT / "scripts/setup-clients"], check=True)
    keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "HOSTED_VLLM_API_KEY"), KEY)
    with subprocess.Popen(
        [
            ROOT / "build/clients/agents/bin/python",
            Path(__file__).with_name("agent_frameworks.py"),
            MODEL,
            QUESTION,
        ],
        env={**os.environ, **NO_TELEMETRY, **keys, "no_proxy": "*"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module")
def server(frameworks, tmp_path_factory):
    folder, keys = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("keys") / "api"
    for file in fetch_weights(fetch_config(SMOLLM, None)[0]).iterdir():
        if file.name not in ("generation_config.json", "chat_template.jinja"):
            (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 64}')
    keys.write_text(KEY)
    flags = ("--device=cpu", "--dtype=float32", "--prefill=1x1", "--decode=1x1", "--api-key-file", keys)
    with serving(
        folder, *flags, served_names=[MODEL], cache__max_tokens=4096, limits__max_context=1024
    ) as server:
        server.client = Client(server.address, api_key=KEY)
        yield server


@pytest.mark.timeout(900)  # it installs the frameworks
def test_agent_frameworks_run_a_tool_loop_with_their_defaults(frameworks, server):
    output, _ = frameworks.communicate(server.url)
    assert frameworks.returncode == 0
    result = json.loads(output.splitlines()[-1])
    assert result["cities"] == ["Paris"] * 7 and not result["other_hosts"]
    assert result["answers"] == dict.fromkeys(result["answers"], "It is sunny in Paris.")
    assert result["overflows"] == ["ContextWindowExceededError"] * 3


def test_the_openai_package_streams_a_tool_loop_and_parses(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    responses = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, http_client=direct).responses
    request = {"model": MODEL, "tools": [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]}
    history = [{"role": "user", "content": QUESTION}]
    with responses.stream(**request, input=history) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    history += [
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "It is wet in Paris."},
    ]
    reply = responses.create(**request, input=history)
    assert reply.output_text == "It is wet in Paris." and reply.usage.input_tokens_details.cached_tokens
    assert responses.parse(
        model=MODEL, input="Name the capital of France.", text_format=Capital
    ).output_parsed.city


def test_the_anthropic_package_streams_a_tool_loop_and_parses(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    messages = anthropic.Anthropic(base_url=server.url, api_key=KEY, http_client=direct).messages
    request = {"model": MODEL, "max_tokens": 64, "tools": [{"name": "get_weather", "input_schema": SCHEMA}]}
    history = [{"role": "user", "content": QUESTION}]
    with messages.stream(**request, messages=history) as stream:
        (call,) = stream.get_final_message().content
    assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is wet in Paris."}
    history += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    reply = messages.create(**request, messages=history)
    assert reply.content[0].text == "It is wet in Paris." and reply.usage.cache_read_input_tokens
    question = [{"role": "user", "content": "Name the capital of France."}]
    assert messages.parse(
        model=MODEL, max_tokens=64, messages=question, output_format=Capital
    ).parsed_output.city
    prefill = {"role": "assistant", "content": "The capital of France is"}
    assert (
        messages.create(model=MODEL, max_tokens=1, messages=[*question, prefill]).content[0].text == " Paris"
    )


def test_a_responses_stream_and_a_messages_stream_survive_a_killed_rank(server):
    story = [{"role": "user", "content": "Tell me a story."}]
    options = {"model": MODEL, "stream": True, "min_tokens": 48, "bad_words": ["there was"]}
    bodies = {
        "responses": {**options, "input": story, "max_output_tokens": 48},
        "messages": {**options, "messages": story, "max_tokens": 48},
    }

    def texts(kill):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with ExitStack() as stack:
            streams, heads = [], []
            for route, body in bodies.items():
                headers = {"x-api-key": KEY, "x-request-id": f"{route}-{kill}"}
                request = urllib.request.Request(
                    f"{server.url}/v1/{route}", json.dumps(body).encode(), headers
                )
                streams.append(stack.enter_context(opener.open(request)))
                heads.append(b"".join(streams[-1].readline() for _ in range(3 * 6)))  # which has some text
            if kill:
                decode.kill()
            responses, messages = (
                valid_events((head + stream.read()).decode(), event_type)
                for head, stream, event_type in zip(
                    heads, streams, (RESPONSES_EVENT, MESSAGES_EVENT), strict=True
                )
            )
        assert (
            responses[-1]["response"]["usage"]["output_tokens"]
            == messages[-2]["usage"]["output_tokens"]
            == 48
        )
        return (
            "".join(event.get("delta", "") for event in responses),
            "".join(event.get("delta", {}).get("text", "") for event in messages),
        )

    (decode,) = (psutil.Process(rank.pid) for rank in server.ranks("decode"))
    undisturbed = texts(kill=False)
    assert undisturbed[0] == undisturbed[1] and "there was" not in undisturbed[0]
    assert texts(kill=True) == undisturbed
    for route in bodies:
        server.wait_for_line(re.compile(rf"{route}-True.*failovers=[1-9]"), 10)
