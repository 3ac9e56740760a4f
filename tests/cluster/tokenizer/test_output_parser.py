# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
"""Each family's reasoning parser and tool parser, on any split of the stream, and the grammars that match them."""

import json
import random
from collections import Counter

import jsonschema
import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crossfeed.cluster.router.frontend.input_processor import InputProcessor
from crossfeed.cluster.router.frontend.output_processor import OutputProcessor, join_chunks
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.policy.request import TokenDelta
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat, OutputParser
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.request import FinishReason
from crossfeed.proto import inference_pb2 as pb
from tests.support.families import (
    CALLS,
    CITY,
    END_ID,
    FAMILIES,
    FORECAST,
    TOOLS,
    byte_tokenizer,
    write_family,
)

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=40)
THOUGHT = "सोच 思考 < a"
REQUIRED = {"tools": TOOLS, "tool_mode": pb.TOOL_MODE_REQUIRED}


def tool_parser(output_format: OutputFormat):
    return output_format.tool_parser


class ChatModel:
    def __init__(self, folder, name, tags="added"):
        self.family = FAMILIES[name]
        self.thought = self.family.thought.format(THOUGHT)
        self.reasoning = THOUGHT if self.thought else ""
        self._served, self._library = write_family(folder, name, tags)
        self._input_processor = InputProcessor(self._served)
        self._guide = llguidance.LLTokenizer(self._library.to_str(), n_vocab=288, eos_token=END_ID, slices=[])

    def request(self, **fields):
        fields = {"reasoning_effort": "high" if self.thought else "", **fields}
        request = pb.ChatRequest(messages=[{"role": "user", "content": "?"}], **fields)
        self._input_processor.process(parent := ParentRequest("id"), [request], self._served)
        return parent

    def tokens(self, text):
        return [*self._library.encode(text).ids, END_ID]

    def matcher(self, parent):
        matcher = llguidance.LLMatcher(self._guide, parent.children[0].sampling.grammar, log_level=0)
        assert not matcher.get_error()
        return matcher

    def allows(self, parent, text):
        tokens = self.tokens(text)
        matcher = self.matcher(parent)
        return matcher.try_consume_tokens(tokens[:-1]) == len(tokens) - 1 and matcher.is_accepting()

    def random_walk(self, parent, seed):
        """Any path through the grammar. It leans to what ends a text, and gives up on long ones."""
        matcher, rng, tokens = self.matcher(parent), random.Random(seed), []
        tags = [self.tokens(tag)[:-1] for tag in (*self.family.tokens, *self.end_tags(parent), '"', "]", "}")]
        while END_ID not in tokens[-1:] and len(tokens) < 900:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.get_error()
            step = rng.choice(tags)
            if matcher.validate_tokens(step) < len(step):
                step = [rng.choice(allowed)]
            assert step == [END_ID] or matcher.consume_tokens(step), matcher.get_error()
            tokens += step
        return tokens

    def end_tags(self, parent):
        return [
            *(parser.tags if (parser := tool_parser(parent.output_format)) else ()),
            "</｜DSML｜parameter>",
        ]


VARIANTS = [
    *((name, "added") for name in FAMILIES),
    *((name, "special") for name in ("granite", "deepseek_v4", "minimax_m3")),
    *((name, "spelt") for name in ("deepseek_r1", "sarvam")),
]


@pytest.fixture(scope="module", params=VARIANTS, ids="-".join)
def model(request, tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("family"), *request.param)


def read(parent, *deltas, finish=FinishReason.STOP):
    processor, chunks = OutputProcessor(parent, parent.children[0]), []
    for delta in [*(TokenDelta(tokens, [], None) for tokens in deltas), TokenDelta([], [], finish)]:
        if not processor.finish_reason:
            chunks.append(processor.process(delta))
    return join_chunks(chunks), processor


def parts(chunk):
    return chunk.reasoning, chunk.text, [(call.name, json.loads(call.arguments)) for call in chunk.calls]


def test_reasoning_text_and_calls_are_told_apart(model):
    whole, processor = read(
        model.request(tools=TOOLS), model.tokens(f"{model.thought}Let me look.\n\n{model.family.calls}")
    )
    assert parts(whole) == (model.reasoning, "Let me look.", CALLS)
    assert processor.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert len({call.id for call in whole.calls}) == 2
    assert (
        len(model.reasoning.encode())
        <= processor.num_reasoning_tokens
        <= len(model.tokens(model.thought)) - 1
    )


def test_every_two_way_split_of_the_text_gives_the_whole_parse(model):
    form = model.request(tools=TOOLS).output_format
    text = form.special_tokens.spell(f"{model.thought}A <b.\n{model.family.calls}")
    for cut in range(len(text)):
        parser = OutputParser(form)
        shown = parser.push(text[:cut]) + parser.push(text[cut:]) + parser.flush()
        arguments = ["".join(p.arguments for p in parser.pieces if p.number == number) for number in range(2)]
        assert (parser.reasoning, shown) == (model.reasoning, "A <b.")
        assert list(map(json.loads, arguments)) == [arguments for _, arguments in CALLS]


def test_strings_are_streamed_and_no_markup_leaks_wherever_the_output_is_cut_off(model):
    parent, tokens = model.request(tools=TOOLS), model.tokens(model.thought + model.family.calls)
    whole, seen = read(parent, tokens)[0].calls[0].arguments, set()
    for cut in range(0, len(tokens), 5):
        chunk, processor = read(parent, tokens[:cut], finish=FinishReason.LENGTH)
        assert processor.finish_reason == pb.FINISH_REASON_LENGTH
        if chunk.calls:
            seen.add(arguments := chunk.calls[0].arguments.removesuffix("\ufffd"))
            assert whole.startswith(arguments)
            assert tool_parser(parent.output_format).start_tags[0].startswith(chunk.text)
    assert any("पु" in arguments and "🙂" not in arguments for arguments in seen)


@SEEDED
@given(data=st.data())
def test_pieces_join_and_streams_resume_whatever_the_model_writes(model, data):
    """Well-formed outputs, with runs of tokens dropped or repeated, and stray bytes and tags put in."""
    tokens = model.tokens(f"{model.thought}{CITY}{model.family.calls} END")[:-1]
    places, strays = st.integers(0, len(tokens)), st.lists(st.sampled_from(sorted({*tokens})), max_size=3)
    for start, stray, end in data.draw(st.lists(st.tuples(places, strays, places), max_size=3)):
        tokens = tokens[:start] + stray + tokens[end:]
    tokens.append(END_ID)
    parent = model.request(
        tools=TOOLS,
        sampling={"stop": data.draw(st.lists(st.sampled_from(["北京!", "🙂", "ND"]), unique=True))},
    )
    whole, _ = read(parent, tokens)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole.token_ids) - 1), min_size=1, max_size=9)))
    assert read(parent, *(tokens[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)))[0] == whole

    before, resumed = (
        OutputProcessor(parent, parent.children[0]).process(TokenDelta(tokens[: cuts[0]], [], None)),
        OutputProcessor(parent, parent.children[0]),
    )
    resumed.replay(pb.Progress(token_ids=before.token_ids, position=before.position))
    assert (
        join_chunks([before, resumed.process(TokenDelta(tokens[cuts[0] :], [], FinishReason.STOP))]) == whole
    )


def test_a_grammar_allows_what_the_family_writes_and_little_else(model):
    required, calls = model.request(**REQUIRED), model.thought + model.family.calls
    assert model.allows(required, calls)
    assert parts(read(required, model.tokens(calls))[0]) == (model.reasoning, "", CALLS)
    assert not model.allows(required, model.thought + "Hello")
    assert not model.allows(model.request(tools=TOOLS, tool_name="clock"), calls)

    strict = model.request(tools=[{**tool, "strict": True} for tool in TOOLS])
    assert model.allows(strict, model.thought + "Hello")
    assert model.allows(strict, f"{model.thought}Hello\n{model.family.calls}")
    for parent in (required, strict):
        assert not model.allows(parent, calls.replace("clock", "watch"))
        assert not model.allows(parent, calls.replace(">3", ">0").replace(": 3", ": 0").replace("\n3", "\n0"))


def test_whatever_a_grammar_allows_is_read_as_valid(model):
    outputs = Counter()
    schema = {"properties": {"a": {"type": "string"}}, "required": ["a"], "type": "object"}
    for fields in (
        REQUIRED,
        {"tools": TOOLS, "tool_name": "forecast"},
        {"constraint": {"json_schema": json.dumps(schema)}},
    ):
        parent = model.request(**fields)
        for seed in range(4):
            chunk, _ = read(parent, tokens := model.random_walk(parent, seed))
            if tokens[-1] == END_ID:
                _, text, calls = parts(chunk)
                assert bool(calls) == ("tools" in fields) == (not text)
                for name, value in calls or [("text", json.loads(text))]:
                    outputs[name] += 1
                    jsonschema.validate(value, {"forecast": FORECAST, "clock": {}, "text": schema}[name])
    assert outputs["forecast"] and outputs["text"]


def test_a_constraint_leaves_reasoning_free_and_calls_possible(model):
    parent = model.request(tools=TOOLS, constraint={"json_schema": '{"type": "string"}'})
    quoted = json.dumps(model.family.calls[:30], ensure_ascii=False)  # a tag in a string opens no call
    tokens = model.tokens(model.thought)[:-1] + byte_tokenizer().encode(quoted).ids
    assert model.matcher(parent).consume_tokens([*tokens, END_ID])
    assert parts(read(parent, tokens)[0]) == (model.reasoning, quoted, [])
    assert model.allows(parent, model.thought + model.family.calls)
    assert parts(read(parent, model.tokens(model.thought + model.family.calls))[0])[2] == CALLS
    assert not model.allows(parent, model.thought + "Hello")


def test_line_breaks_may_come_before_calls_also_without_reasoning(model):
    """Or a model that may also output JSON could not begin a call in its usual way."""
    parent = model.request(tools=TOOLS, constraint={"json_schema": "{}"}, reasoning_effort="none")
    assert model.allows(parent, calls := f"\n\n{model.family.calls}")
    assert parts(read(parent, model.tokens(calls))[0]) == ("", "", CALLS)


def test_without_parallel_calls_the_output_ends_with_the_first(model):
    tokens = model.tokens(model.thought + model.family.calls)
    chunk, processor = read(model.request(tools=TOOLS, parallel_tool_calls=False), tokens)
    assert (parts(chunk)[1:], processor.finish_reason) == (("", CALLS[:1]), pb.FINISH_REASON_TOOL_CALLS)
    assert len(chunk.token_ids) < len(tokens) - 5


@pytest.mark.parametrize(
    ("name", "fields", "written", "expected"),
    [
        (
            "granite",
            {},
            '<tool_call>[{"arguments": {"a": 1}, "name": "clock"}]',
            ("", "", [("clock", {"a": 1})]),
        ),
        (
            "granite",
            {},
            '<|tool_call|>{"name": "f", "arguments": "{\\"a\\": 1}"} Ok',
            ("", "Ok", [("f", {"a": 1})]),
        ),
        (
            "hermes",
            {},
            '<tool_call>{"name": "f", "arguments": {"a": 1}, "arguments": {}, "parameters": {}}</tool_call>'
            '<tool_call>{"name": "g", "arguments": null}</tool_call>',
            ("", "", [("f", {"a": 1}), ("g", {})]),
        ),
        ("deepseek_v4", {}, "a</think>Use <tool_calls>\n<b>.", ("a", "Use <tool_calls>\n<b>.", [])),
        (
            "deepseek_v4",
            {},
            "a</think><｜DSML｜ is a token, as in a=b\n",
            ("a", "<｜DSML｜ is a token, as in a=b\n", []),
        ),
        ("granite", {}, "<|tool_call|>I cannot.", ("", "I cannot.", [])),
        ("granite", {}, '<|tool_call|>[{"a": 1}]', ("", '{"a": 1}', [])),
        ("granite", {}, " a <tool_ \n", ("", " a <tool_ \n", [])),
        ("granite", {"tool_mode": pb.TOOL_MODE_NONE}, "<tool_call>[]", ("", "<tool_call>[]", [])),
        (
            "llama",
            {},
            '{"type": "function", "name": "f", "parameters": {"a": 1}}',
            ("", "", [("f", {"a": 1})]),
        ),
        ("llama", {}, ' {"name": "Asha", "age": 3} ', ("", ' {"name": "Asha", "age": 3} ', [])),
        ("llama", {}, 'Use {"name": "f", "parameters": {}}', ("", 'Use {"name": "f", "parameters": {}}', [])),
        (
            "qwen3_coder",
            {},
            "<tool_call><function=forecast><parameter=days>3</parameter><parameter=city>\n</parameter></function>",
            ("", "", [("forecast", {"days": 3, "city": ""})]),
        ),
        ("kimi_k2", {}, "<|tool_call_begin|> functions.a.b:12 <|tool_call_end|>", ("", "", [("a.b", {})])),
        ("sarvam", {}, "No need.", ("", "No need.", [])),
        ("sarvam", {}, "<think>a<tool_call>clock</tool_call>", ("a", "", [("clock", {})])),
        ("sarvam", {}, "<think>never closed", ("never closed", "", [])),
        ("sarvam", {"sampling": {"stop": ["."]}}, "<think>a. b</think>c. d", ("a. b", "c", [])),
        (
            "sarvam",
            {},
            "<tool_call>forecast<arg_key>zip</arg_key><arg_value>null</arg_value><arg_key>days</arg_key>"
            "<arg_value>many</arg_value><arg_key>other</arg_key><arg_value>[1]</arg_value></tool_call>",
            ("", "", [("forecast", {"zip": None, "days": "many", "other": [1]})]),
        ),
        ("minimax_m3", {"reasoning_effort": ""}, "</mm:think>Direct", ("", "Direct", [])),
        ("minimax_m3", {"reasoning_effort": ""}, "<mm:think>a</mm:think>b", ("a", "b", [])),
        (
            "minimax_m3",
            {"reasoning_effort": "none"},
            '§<tool_call>§<invoke name="forecast">§<stops>§</stops>§<x>§<item>1§</item>§<item>a§</item>§</x>'
            "§</invoke>§</tool_call>".replace("§", "]<]minimax[>["),
            ("", "", [("forecast", {"stops": [], "x": [1, "a"]})]),
        ),
        ("deepseek_v31", {"reasoning_effort": ""}, " a</think>", ("", " a</think>", [])),
        ("deepseek_v4", {"constraint": {"regex": " +a"}}, "b</think>  a", ("b", "  a", [])),
    ],
)
def test_unusual_outputs_are_parsed(tmp_path, name, fields, written, expected):
    model = ChatModel(tmp_path, name)
    assert parts(read(model.request(tools=TOOLS, **fields), model.tokens(written))[0]) == expected


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
@pytest.mark.parametrize("tags", ["added", "spelt"])
def test_a_dsml_call_is_read_though_its_outer_tag_is_missing_or_misspelt(tmp_path, name, tags):
    model = ChatModel(tmp_path, name, tags)
    parent, (right, *lines, _) = model.request(tools=TOOLS), model.family.calls.split("\n")
    names = ("｜DSML｜tool_calls", "｜DSML｜function_calls", "｜DSML｜toolcalls", "｜DSML｜", "tool_calls")
    for start in ("", right[:-1] + "\n", *(f"<{name}>\n" for name in names)):
        for end in ("", *(f"\n</{name}>" for name in names)):
            written = f"{model.thought}Let me look.\n\n{start}" + "\n".join(lines) + end
            assert parts(read(parent, model.tokens(written))[0]) == (THOUGHT, "Let me look.", CALLS), written


@pytest.mark.parametrize("name", ["deepseek_r1", "deepseek_v31", "minimax_m3", "qwen3_coder"])
def test_a_call_that_starts_with_its_own_tag_needs_no_outer_tag(tmp_path, name):
    model = ChatModel(tmp_path, name)
    parent = model.request(tools=TOOLS)
    written = model.family.calls.removeprefix(tool_parser(parent.output_format).start_tags[0])
    assert parts(read(parent, model.tokens(model.thought + written.lstrip()))[0]) == (
        model.reasoning,
        "",
        CALLS,
    )


@pytest.mark.parametrize(
    ("rule", "written", "expected"),
    [
        ({"type": ["integer", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["boolean", "integer"]}, "True", True),
        ({}, "False", False),
        ({"type": "array"}, "['a', {'b': None}]", ["a", {"b": None}]),
        ({"type": "array"}, '["\\/"]', ["/"]),
        ({"type": "array"}, "[{1}]", "[{1}]"),
        ({"type": "string"}, "None", "None"),
        ({"type": ["string", "null"]}, "['a']", "['a']"),
        ({}, "1_000", "1_000"),
    ],
)
def test_qwen3_coder_writes_values_as_python_literals(tmp_path, rule, written, expected):
    model = ChatModel(tmp_path, "qwen3_coder")
    parent = model.request(tools=[{"name": "f", "parameters": json.dumps({"properties": {"a": rule}})}])
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parts(read(parent, model.tokens(call))[0]) == ("", "", [("f", {"a": expected})])


@pytest.mark.parametrize("name", ["sarvam", "minimax_m2", "minimax_m3"])
def test_a_string_stays_a_string_behind_any_combination_of_schemas(tmp_path, name):
    model, text, number = ChatModel(tmp_path, name), {"$ref": "#/$defs/a~1text"}, {"type": "integer"}
    definitions = {
        "a/text": {"type": "string"},
        "code": {"enum": ["411"]},
        "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, text]},
    }
    for rule, expected in [
        ({"allOf": [text], "description": "Where"}, "411"),
        ({"allOf": [{"minLength": 1}, {"type": ["string", "integer"]}, text]}, "411"),
        ({"anyOf": [text, {"$ref": "#/$defs/code"}, {"type": "null"}]}, "411"),
        ({"oneOf": [{"const": "411"}, {"allOf": [text]}]}, "411"),
        ({**text, "maxLength": 3}, "411"),
        ({"$ref": "#/$defs/loop"}, "411"),
        ({"$ref": "#/$defs/loop/anyOf/1"}, "411"),
        ({"allOf": [number]}, 411),
        ({"anyOf": [text, number]}, 411),
    ]:
        members = {"properties": {"zip": rule}}
        for schema in (members, {"allOf": [{"properties": {"days": number}}, members]}):
            tool = {"name": "forecast", "parameters": json.dumps(schema | {"$defs": definitions})}
            chunk, _ = read(model.request(tools=[tool]), model.tokens(model.thought + model.family.calls))
            assert parts(chunk)[2][0][1]["zip"] == expected, schema


@pytest.mark.parametrize("tags", ["added", "spelt"])
def test_a_line_break_may_come_before_the_reasoning(tmp_path, tags):
    model = ChatModel(tmp_path, "sarvam", tags)
    parent = model.request(constraint={"json_schema": "{}"})
    assert model.allows(parent, "\n{}") and model.allows(parent, written := f"\n{model.thought}{{}}")
    assert parts(read(parent, model.tokens(written))[0]) == (THOUGHT, "{}", [])


def test_llamas_untagged_call_obeys_a_strict_schema(tmp_path):
    model = ChatModel(tmp_path, "llama")
    parent = model.request(tools=[{**tool, "strict": True} for tool in TOOLS])
    calls = model.family.calls.removeprefix("<|python_tag|>")
    assert model.allows(parent, calls) and not model.allows(parent, calls.replace(": 3", ": 0"))
    assert parts(read(parent, *([token] for token in model.tokens(calls)))[0]) == ("", "", CALLS)


def test_a_tag_that_is_a_token_cannot_be_spelt_out(tmp_path):
    model = ChatModel(tmp_path, "deepseek_v4")
    tokens = byte_tokenizer().encode("a</think>b").ids + model.tokens("</think>c")
    assert parts(read(model.request(), tokens)[0]) == ("a</think>b", "c", [])


@pytest.mark.parametrize("name", ["deepseek_v4", "sarvam", "minimax_m3"])
def test_xml_arguments_obey_rules_that_only_json_can_state(tmp_path, name):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
    properties = {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "either": {"type": ["integer", "string"], "maxLength": 2},
        "level": {"type": ["string", "null"], "enum": ["low", "lower"]},
        "chain": {"$ref": "#/$defs/node"},
        "pair": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
    }
    schema = {"properties": properties, "required": list(properties), "$defs": {"node": node}}
    model = ChatModel(tmp_path, name)
    parent = model.request(tools=[{"name": "f", "parameters": json.dumps(schema)}], tool_name="f")
    outputs = [
        read(parent, tokens)[0]
        for seed in range(10)
        if (tokens := model.random_walk(parent, seed))[-1] == END_ID
    ]
    assert len(outputs) > 5
    for chunk in outputs:
        jsonschema.validate(parts(chunk)[2][0][1], schema)
    with pytest.raises(RequestError, match="cannot be constrained to the schema of tool f"):
        model.request(tools=[{"name": "f", "parameters": '{"minProperties": 1}'}], tool_name="f")
