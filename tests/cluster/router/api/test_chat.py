"""Chat, structured output and resumed streams, as clients of both servers see them."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import openai
import psutil
import pydantic
import pytest

from crossfeed.cluster.tokenizer.generation_config import generation_defaults
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import ErrorCode, RequestError, SetupError
from crossfeed.proto import inference_pb2 as pb
from tests.support.families import CALLS, CITY, END_ID, FAMILIES, FORECAST, TOOLS, write_family
from tests.support.scripted import HANG, wait_for

FAMILY = FAMILIES["deepseek_v4"]
QUESTION = [{"role": "user", "content": "Weather?"}]
OPENAI_TOOLS = [
    {"type": "function", "function": {"name": "forecast", "parameters": FORECAST}},
    {"type": "function", "function": {"name": "clock"}},
]
WITH_TOOLS = {"messages": QUESTION, "tools": TOOLS, "reasoning_effort": "high"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "deepseek_v4")


@pytest.fixture(autouse=True)
def say(checkpoint, backend):
    backend.model, tokenizer = checkpoint

    def say(text):
        backend.script = [[token] for token in [*tokenizer.encode(text).ids, END_ID]]

    say(FAMILY.thought.format("सोच") + "Let me look.\n\n" + FAMILY.calls)
    return say


def refusal(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(*arguments))
    return caught.value.code().name, caught.value.details()


def joined(responses, count):
    choices = [pb.Choice(index=index) for index in range(count)]
    for delta in (response.delta for response in responses):
        choice = choices[delta.index]
        assert not choice.HasField("summary")
        choice.text += delta.text
        choice.reasoning += delta.reasoning
        for piece in delta.tool_calls:
            if piece.id:
                choice.tool_calls.append(piece)
            else:
                choice.tool_calls[piece.index].arguments += piece.arguments
        choice.MergeFrom(
            pb.Choice(token_ids=delta.token_ids, logprobs=delta.logprobs, position=delta.position)
        )
        if delta.HasField("summary"):
            choice.summary.CopyFrom(delta.summary)
            choice.summary.first_token_seconds = choice.summary.total_seconds = 0
    return choices


def resume_after(responses, count):
    progress = [
        pb.Progress(token_ids=choice.token_ids, position=choice.position, finished=choice.HasField("summary"))
        for choice in joined(responses, count)
    ]
    return pb.Resume(origin=responses[0].origin, choices=progress)


def test_the_openai_package_gets_the_same_calls_whole_and_streamed_as_grpc_does(client, stub):
    request = {"model": "", "messages": QUESTION, "tools": OPENAI_TOOLS, "reasoning_effort": "high", "n": 2}
    whole = client.chat.completions.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    streamed = state.get_final_completion()
    for choice in (*whole.choices, *streamed.choices):
        message = choice.message
        assert (message.role, message.reasoning_content, message.content) == (
            "assistant",
            "सोच",
            "Let me look.",
        )
        assert [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls] == CALLS
        assert choice.finish_reason == "tool_calls"
    assert len({call.id for choice in whole.choices for call in choice.message.tool_calls}) == 4
    assert whole.usage == streamed.usage
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * 10

    (choice,) = stub.Chat(pb.ChatRequest(**WITH_TOOLS)).choices
    assert (choice.reasoning, choice.text) == ("सोच", "Let me look.")
    assert [(call.name, json.loads(call.arguments)) for call in choice.tool_calls] == CALLS
    assert choice.summary.finish_reason == pb.FINISH_REASON_TOOL_CALLS


def test_a_reply_can_be_sent_back_as_it_came(client, backend, checkpoint):
    request = {"model": "", "tools": OPENAI_TOOLS, "extra_body": {"chat_template_kwargs": {"thinking": True}}}
    message = client.chat.completions.create(messages=QUESTION, **request).choices[0].message
    parts = [{"type": "text", "text": "wet"}, {"type": "text", "text": "warm"}]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": parts}
    for sent in (message, message.model_dump()):
        client.chat.completions.create(messages=[*QUESTION, sent, result], **request)
        prompt = checkpoint[1].decode(backend.opened[-1].prompt)
        assert all(part in prompt for part in ("सोच</think>Let me look.", CITY, ">wet\nwarm</tool_result>"))


def test_chat_logprobs_have_each_tokens_bytes_and_usage_can_be_continuous(client, say):
    say("த!")
    options = {"include_usage": True, "continuous_usage_stats": True}
    request = {
        "model": "",
        "messages": QUESTION,
        "logprobs": True,
        "top_logprobs": 2,
        "max_completion_tokens": 4,
    }
    with client.chat.completions.stream(**{**request, "max_completion_tokens": 9}, n=3) as helper:
        assert [len(choice.logprobs.content) for choice in helper.get_final_completion().choices] == [5] * 3
    _, *chunks, last = client.chat.completions.create(**request, stream=True, stream_options=options)
    entries = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert entries == client.chat.completions.create(**request).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "த!"
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -9999]
    assert [chunk.usage.completion_tokens for chunk in (*chunks, last)] == [1, 2, 3, 4, 4, 4]


def test_a_stream_resumes_from_any_message_with_nothing_lost_or_repeated(stub, backend, say):
    say(
        '字</think>a த ST\n<\uff5cDSML\uff5ctool_calls><\uff5cDSML\uff5cinvoke name="f"></\uff5cDSML\uff5cinvoke>'
    )
    request = pb.ChatRequest(
        **WITH_TOOLS, sampling={"n": 2, "stop": ["STOP"], "logprobs": 1, "prompt_logprobs": 0}
    )
    responses = list(stub.ChatStream(pb.ChatStreamRequest(request=request)))
    whole = joined(responses, 2)
    assert [(c.reasoning, c.text, c.tool_calls[0].name) for c in whole] == [("字", "a த ST", "f")] * 2
    assert [bool(r.HasField("origin") and r.prompt_logprobs) for r in responses].index(False) == 1
    for cut in [*range(1, 36, 3), *range(36, len(responses), 23), len(responses) - 2, len(responses) - 1]:
        rest = list(
            stub.ChatStream(pb.ChatStreamRequest(request=request, resume=resume_after(responses[:cut], 2)))
        )
        assert joined(responses[:cut] + rest, 2) == whole
        assert not any(response.HasField("origin") or response.prompt_logprobs for response in rest)
    assert {child.sampling.seed - responses[0].origin.seed for child in backend.opened} == {0, 1}


def test_a_resumed_stream_keeps_its_model_and_its_cold_cache(stub, backend, tmp_path):
    request = pb.GenerateRequest(text="Hello", sampling={"max_tokens": 3})
    first, *_ = stub.GenerateStream(pb.GenerateStreamRequest(request=request))
    resume = resume_after([first], 1)
    resume.origin.cached_tokens = 0
    backend.model, backend.older_models = write_family(tmp_path, "granite")[0], [backend.model]
    *_, last = stub.GenerateStream(pb.GenerateStreamRequest(request=request, resume=resume))
    assert (last.delta.summary.usage.cached_tokens, last.delta.summary.usage.completion_tokens) == (0, 3)
    assert backend.opened[-1].model_id == first.origin.model_id != stub.Generate(request).origin.model_id
    assert [model.name for model in stub.ListModels(pb.ListModelsRequest()).models] == [
        "granite",
        "deepseek_v4",
    ]

    for wrong, code in [
        ({"origin": resume.origin, "choices": [{"token_ids": [70], "position": 5}]}, "FAILED_PRECONDITION"),
        ({"origin": resume.origin, "choices": [{"token_ids": [288]}]}, "INVALID_ARGUMENT"),
        ({"origin": resume.origin, "choices": [{"token_ids": [70] * 4}]}, "INVALID_ARGUMENT"),
        ({"origin": resume.origin}, "INVALID_ARGUMENT"),
        ({"choices": resume.choices}, "INVALID_ARGUMENT"),
    ]:
        assert (
            refusal(stub.GenerateStream, pb.GenerateStreamRequest(request=request, resume=wrong))[0] == code
        )
    backend.older_models = []
    gone = refusal(stub.GenerateStream, pb.GenerateStreamRequest(request=request, resume=resume))
    assert gone[0] == "FAILED_PRECONDITION"


def test_one_failing_choice_ends_the_others_with_a_retry_hint(stub, client, backend):
    full = RequestError("full", ErrorCode.RESOURCE_EXHAUSTED, retry_seconds=1.25)
    backend.script = lambda child: [[70], full] if child.sampling.seed else [[70], [71], HANG]
    request = pb.ChatRequest(messages=QUESTION, sampling={"n": 2, "seed": 0})
    with pytest.raises(grpc.RpcError) as caught:
        list(stub.ChatStream(pb.ChatStreamRequest(request=request), metadata=[("x-request-id", "mine")]))
    assert dict(caught.value.trailing_metadata()) == {"x-request-id": "mine", "retry-after-ms": "1250"}
    with pytest.raises(openai.RateLimitError) as caught:
        client.chat.completions.create(model="", messages=QUESTION, n=2, seed=0)
    assert [caught.value.response.headers[name] for name in ("retry-after", "retry-after-ms")] == [
        "2",
        "1250",
    ]


def test_priority_salt_deadline_and_id_reach_the_backend(stub, client, backend):
    request = pb.ChatRequest(messages=QUESTION, priority=3, cache_salt="tenant", sampling={"seed": 1})
    stub.Chat(request, timeout=100, metadata=[("x-request-id", "a-1")])
    reply = client.chat.completions.create(
        model="", messages=QUESTION, extra_body={"priority": -1, "cache_salt": "b"}
    )
    stub.Chat(pb.ChatRequest(messages=QUESTION), metadata=[("x-request-id", "not an id")])
    first, second, third = backend.opened
    assert [(o.priority, o.seeded, bool(o.deadline)) for o in (first, second)] == [
        (3, True, True),
        (-1, False, False),
    ]
    assert first.cache_salt != second.cache_salt != third.cache_salt == b""
    assert (first.request_id, second.request_id, len(third.request_id)) == ("a-1", reply._request_id, 32)
    assert reply.id == f"chatcmpl-{reply._request_id}"
    assert stub.Tokenize(pb.TokenizeRequest(chat=request)).token_ids == first.prompt


def test_the_checkpoints_defaults_apply_unless_the_request_differs(stub, backend, tmp_path):
    backend.model, _ = write_family(tmp_path, "granite")
    config = tmp_path / "generation_config.json"
    config.write_text(
        '{"temperature": 0.6, "top_p": 0.95, "top_k": null, "max_new_tokens": 5, "eos_token_id": 1}'
    )
    for sampling in ({}, {"temperature": 0, "max_tokens": 7}):
        stub.Generate(pb.GenerateRequest(text="x", sampling=sampling))
    used = [(o.sampling.temperature, o.sampling.top_p, o.sampling.max_tokens) for o in backend.opened]
    assert used == [(0.6, 0.95, 5), (0, 0.95, 7)]
    config.write_text('{"do_sample": false, "temperature": 0.6}')
    assert generation_defaults(tmp_path) == {"temperature": 0}
    for text in ('{"top_p": 7}', '{"top_k": "many"}'):
        config.write_text(text)
        with pytest.raises(SetupError, match=r"generation_config\.json.*top_"):
            generation_defaults(tmp_path)


def test_every_way_to_ask_for_structure_gives_a_grammar(client, backend, say):
    class City(pydantic.BaseModel):
        name: str

    say('{"name": "北京"}')
    parsed = client.chat.completions.parse(model="", messages=QUESTION, response_format=City)
    assert parsed.choices[0].message.parsed == City(name="北京")
    for fields in (
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"json": '{"type": "integer"}'}},
        {"structured_outputs": {"regex": "a/b"}},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"tools": OPENAI_TOOLS, "tool_choice": {"type": "function", "function": {"name": "clock"}}},
        {"tools": OPENAI_TOOLS, "tool_choice": "required"},
        {"tools": OPENAI_TOOLS},
    ):
        client.chat.completions.create(model="", messages=QUESTION, extra_body=fields)
    *grammars, free = (child.sampling.grammar for child in backend.opened)
    signs = ('"title": "City"', '"object"', '"integer"', r"/a\/b/", '"yes" | "no"', "clock", "forecast")
    assert all(sign in grammar for sign, grammar in zip(signs, grammars, strict=True))
    assert not free and "forecast" not in grammars[5]


def nested(depth):
    return '{"items": ' * depth + "{}" + "}" * depth


def chain(length):
    links = {f"{n}": {"$ref": f"#/$defs/{n + 1}", "type": "object"} for n in range(length)}
    return json.dumps({"$ref": "#/$defs/0", "$defs": {**links, f"{length}": {}}}, separators=(",", ":"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": []}, "the prompt is empty"),
        ({"messages": [{"content": "x"}]}, "needs a role"),
        ({"messages": QUESTION * 4097}, "messages: 4097 exceed the limit of 4096"),
        ({"tools": [{"name": f"t{n}"} for n in range(129)]}, "tools: 129 exceed the limit of 128"),
        ({"tools": [{"name": 'a"b'}]}, "a tool's name must be"),
        ({"tools": TOOLS * 2}, "the same name"),
        ({"tools": TOOLS, "tool_name": "other"}, "'other' is not among the tools"),
        ({"tool_mode": pb.TOOL_MODE_REQUIRED}, "there are no tools"),
        ({"reasoning_effort": "much"}, "reasoning_effort must be one of"),
        ({"template_arguments": '{"messages": []}'}, "may not set messages"),
        ({"constraint": {"json_schema": "{"}}, "the JSON schema is not valid JSON"),
        ({"constraint": {"json_schema": json.dumps({"title": "x" * 2**17})}}, "exceed the limit of 131072"),
        ({"constraint": {"json_schema": nested(64)}}, "deeper than the limit of 64"),
        ({"constraint": {"json_schema": nested(5000)}}, "deeper than the limit of 64"),
        ({"constraint": {"json_schema": '{"$ref": "other.json"}'}}, "only to its own parts"),
        (
            {"constraint": {"json_schema": '{"uniqueItems": true, "x-guidance": {"lenient": true}}'}},
            "uniqueItems",
        ),
        ({"constraint": {"json_schema": chain(2400)}}, "too complex"),
        ({"constraint": {"json_schema": '{"$ref": "#"}'}}, "no text fits it"),
        ({"constraint": {"regex": "(a"}}, "unclosed group"),
        ({"constraint": {"choice": {}}}, "at least one text"),
        ({"constraint": {"regex": "a"}, "sampling": {"ignore_eos": True}}, "ignore_eos cannot be combined"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_with_its_cause(stub, backend, fields, expected):
    code, message = refusal(stub.Chat, pb.ChatRequest(**{"messages": QUESTION, **fields}))
    assert (code, backend.opened) == ("INVALID_ARGUMENT", [])
    assert expected in message


def test_a_model_refuses_the_tools_and_reasoning_that_it_has_no_format_for(stub, backend):
    backend.reset()
    assert "no format for tool calls" in refusal(stub.Chat, pb.ChatRequest(messages=QUESTION, tools=TOOLS))[1]
    assert (
        "does not reason" in refusal(stub.Chat, pb.ChatRequest(messages=QUESTION, reasoning_effort="low"))[1]
    )


def checkers():
    everyone = (
        process for process in psutil.process_iter(["ppid", "cmdline"]) if process.info["ppid"] == os.getpid()
    )
    return [child for child in everyone if "grammar_worker" in " ".join(child.info["cmdline"] or ())]


def kill_checkers():
    for checker in checkers():
        checker.kill()
    wait_for(lambda: not checkers())


@pytest.fixture
def short_compile_limit(tmp_path, monkeypatch):
    """A fast machine compiles any schema of the allowed size in about the real limit."""
    patch = "from crossfeed.cluster.tokenizer import limits; limits.GRAMMAR_CPU_SECONDS = 0.5"
    (tmp_path / "sitecustomize.py").write_text(patch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    kill_checkers()
    yield
    kill_checkers()


def test_a_hard_schema_is_refused_while_others_are_served_and_the_checker_is_replaced(
    stub, short_compile_limit
):
    def ask(regex):
        return stub.Chat.future(pb.ChatRequest(messages=QUESTION, constraint={"regex": regex}))

    assert not ask("warm").exception() or ask("warm").result().choices
    parts = {f"p{part}": {"properties": {f"{n:x}": {} for n in range(3000)}} for part in range(4)}
    schema = json.dumps({"properties": parts}, separators=(",", ":"))
    hard = stub.Chat.future(pb.ChatRequest(messages=QUESTION, constraint={"json_schema": schema}))
    wait_for(lambda: hard.done() or any(checker.children() for checker in checkers()))
    assert ask("easy").result().choices and not hard.done()
    assert "longer than the limit of 0.5 s" in hard.exception().details()

    kill_checkers()
    assert not ask("again").exception() or ask("again").result().choices


def test_a_huge_prompt_holds_up_no_other_request(stub, backend, monkeypatch):
    entered, released, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow_if_huge(self, text, *options):
        if len(text) > 2**20:
            entered.set()
            released.wait(60)
        return encode(self, text, *options)

    monkeypatch.setattr(Tokenizer, "encode", slow_if_huge)
    backend.model = replace(backend.model, max_context=2**14)
    with ThreadPoolExecutor() as pool:
        huge = [pool.submit(refusal, stub.Generate, pb.GenerateRequest(text="a " * 2**20)) for _ in range(3)]
        assert entered.wait(60)
        try:
            for text in ("short", "medium " * 1000):
                assert stub.Generate(
                    pb.GenerateRequest(text=text, sampling={"max_tokens": 1}), timeout=30
                ).choices
        finally:
            released.set()
    assert all("maximum context length" in future.result()[1] for future in huge)
