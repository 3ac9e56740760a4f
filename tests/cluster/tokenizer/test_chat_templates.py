# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
"""Chat templates. DeepSeek's expected prompts are its own encoders' output, except for the tools' preamble."""

import json

import pytest

from crossfeed.cluster.controller.view import _file_pieces
from crossfeed.cluster.router.dispatch.controller_client import _append
from crossfeed.cluster.router.frontend.input_processor import InputProcessor
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.tokenizer.chat.conversation import (
    AssistantToolCall,
    ChatMessage,
    Conversation,
    read_conversation,
)
from crossfeed.cluster.tokenizer.chat.deepseek_template import deepseek_v4, deepseek_v32
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb
from tests.support.families import CALLS, FAMILIES, TOOLS, write_family
from tests.support.scripted import GRANITE, tokenizer_folder

QUESTION = {"role": "user", "content": "Q"}
ROUND = [
    QUESTION,
    {
        "role": "assistant",
        "reasoning": "R",
        "tool_calls": [{"id": name, "name": name, "arguments": json.dumps(given)} for name, given in CALLS],
    },
    {"role": "tool", "tool_call_id": "clock", "content": "noon"},
    {"role": "tool", "tool_call_id": "forecast", "content": "rain"},
]


def conversation(*lines, **variables):
    return Conversation([ChatMessage(*line.split(": ", 1)) for line in lines], variables=variables)


def render(folder, messages=(QUESTION,), now=0, **fields):
    return Tokenizer(folder).chat.render(read_conversation(pb.ChatRequest(messages=messages, **fields)), now)


@pytest.fixture
def family(tmp_path):
    return lambda name: write_family(tmp_path, name)[0].folder


@pytest.mark.parametrize("chat_format", [deepseek_v32, deepseek_v4])
def test_turns_that_alternate(chat_format):
    assert (
        chat_format(conversation("user: {0}"), 0)
        == "<｜begin▁of▁sentence｜><｜User｜>{0}<｜Assistant｜></think>"
    )
    lines = ("system: Be brief.", "user: hello", "assistant: Hi!\n", "user: 1+1=?")
    expected = (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>hello<｜Assistant｜></think>Hi!\n<｜end▁of▁sentence｜>"
        "<｜User｜>1+1=?<｜Assistant｜>"
    )
    assert chat_format(conversation(*lines), 0) == expected + "</think>"
    assert chat_format(conversation(*lines, thinking=True), 0) == expected + "<think>"


def test_the_families_differ_where_turns_do_not_alternate():
    messages = conversation("system: S", "assistant: A", "user: B", "user: C", "system: T", "user: D")
    assert deepseek_v32(messages, 0) == (
        "<｜begin▁of▁sentence｜>SA<｜end▁of▁sentence｜><｜User｜>B<｜Assistant｜></think>"
        "<｜User｜>C\n\nT<｜User｜>D<｜Assistant｜></think>"
    )
    assert deepseek_v4(messages, 0) == (
        "<｜begin▁of▁sentence｜>S<｜Assistant｜></think>A<｜end▁of▁sentence｜><｜User｜>B\n\nCT"
        "<｜User｜>D<｜Assistant｜></think>"
    )
    assert deepseek_v4(conversation("assistant: A", "user: B"), 0) == (
        "<｜begin▁of▁sentence｜>A<｜end▁of▁sentence｜><｜User｜>B<｜Assistant｜></think>"
    )


@pytest.mark.parametrize(("chat_format", "gap"), [(deepseek_v32, "\n\n"), (deepseek_v4, "")])
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["system: S"], "S[A]"),
        (["user: Q", "system: S"], "[U]Q_S[A]"),
        (["user: Q", "system: S", "system: T", "assistant: R", "user: P"], "[U]Q_ST[A]R[E][U]P[A]"),
        (["user: Q", "assistant: R"], "[U]Q[A]R[E][A]"),
        (["user: Q", "assistant: R", "system: S"], "[U]Q[A]R[E]S[A]"),
    ],
)
def test_any_role_may_come_last_and_the_system_never_speaks_as_the_assistant(
    chat_format, gap, lines, expected
):
    marks = {"_": gap, "[U]": "<｜User｜>", "[A]": "<｜Assistant｜></think>", "[E]": "<｜end▁of▁sentence｜>"}
    for short, mark in marks.items():
        expected = expected.replace(short, mark)
    assert chat_format(conversation(*lines), 0) == "<｜begin▁of▁sentence｜>" + expected
    assert chat_format(conversation(*lines, thinking=True), 0).endswith("<｜Assistant｜><think>")


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_a_system_message_after_tool_results_is_in_a_user_turn(family, name):
    prompt = render(family(name), [*ROUND, {"role": "system", "content": "Hurry."}], reasoning_effort="low")
    assert prompt.endswith("Hurry.<｜Assistant｜><think>")
    assert "<｜Assistant｜>" not in prompt[prompt.rindex("<｜User｜>") : prompt.index("Hurry.")]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "written", ['{"city": "Pun', "{'city': 'Pune'}", '["Pune"]', '{"Pune": NaN}', "[" * 999]
)
def test_a_call_that_was_cut_off_or_malformed_may_be_sent_back(family, name, written):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "name": "forecast", "arguments": written}]}
    history = [QUESTION, call, {"role": "tool", "tool_call_id": "1", "content": "Try again."}]
    (read,) = read_conversation(pb.ChatRequest(messages=history)).messages[1].calls
    assert read.arguments == {"invalid_json": written}
    assert "Try again." in render(family(name), history, tools=TOOLS)


@pytest.mark.parametrize("saved_as", ["list", "mapping", "files"])
def test_tools_and_calls_take_the_template_named_tool_use(family, saved_as):
    folder = family("hermes")
    named = {"default": "plain", "tool_use": "TOOLBOX" + FAMILIES["hermes"].template}
    if saved_as == "files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
        (folder / "chat_template.jinja").write_text(named["default"])
    else:
        listed = [{"name": name, "template": template} for name, template in named.items()]
        settings = {"chat_template": listed if saved_as == "list" else named}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "chat_template.jinja").unlink()
    for piece in list(_file_pieces(folder)):  # as a router gets them from the controller
        _append(folder / "fetched", piece)
    folder /= "fetched"
    assert render(folder) == render(folder, tools=TOOLS, tool_mode=pb.TOOL_MODE_NONE) == "plain"
    for prompt in (render(folder, tools=TOOLS), render(folder, ROUND)):
        assert prompt.startswith("TOOLBOX") and "forecast" in prompt


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("loop.first or m.role == 'user'", "[system]A\n\nB\n\nC[user]Q"),
        ("loop.first or m.role not in ('system', 'developer')", "[system]A\n\nB\n\nC[user]Q"),
        ("true", "[system]A[system]B[user]Q[system]C"),
    ],
    ids=["minimax_m2", "minimax_m3", "others"],
)
def test_system_messages_are_joined_if_the_template_shows_only_the_first(family, shown, expected):
    folder = family("hermes")
    turn = "{% if " + shown + " %}[{{ m.role }}]{{ m.content }}{% endif %}"
    (folder / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
    lines = [("system", "A"), ("developer", "B"), ("user", "Q"), ("system", "C")]
    assert render(folder, [{"role": role, "content": text} for role, text in lines]) == expected


def test_a_template_that_cannot_render_without_tools_shows_calls(family):
    """Hermes 3's `tool_use` loops over the tools unconditionally."""
    folder = family("hermes")
    (folder / "chat_template.jinja").write_text(
        "{% for _ in tools %}{% endfor %}" + FAMILIES["hermes"].template
    )
    assert "<tool_call>forecast" in render(folder, ROUND, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "results"),
    [
        (
            "deepseek_v32",
            "\n\n<function_results>\n<result>rain</result>\n<result>noon</result>\n</function_results>\n\n",
        ),
        (
            "deepseek_v4",
            "<｜User｜><tool_result>rain</tool_result>\n\n<tool_result>noon</tool_result><｜Assistant｜>",
        ),
    ],
)
def test_a_round_of_calls_keeps_its_reasoning_and_orders_its_results(family, name, results):
    system, turns = render(family(name), ROUND, tools=TOOLS, reasoning_effort="low").split("<｜User｜>", 1)
    calls = FAMILIES[name].calls
    assert turns == f"Q<｜Assistant｜><think>R</think>\n\n{calls}<｜end▁of▁sentence｜>{results}<think>"
    assert '{"name": "forecast", "description": "The weather", "parameters": {"type": "object"' in system


@pytest.mark.parametrize("chat_format", [deepseek_v32, deepseek_v4])
@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (conversation("critic: No"), "role 'critic' is not supported"),
        (conversation("user: 2+2?", "tool: 4"), "must follow an assistant's message that has tool calls"),
        (conversation("user: 2+2?", documents=[]), "no argument 'documents'"),
    ],
)
def test_what_a_format_cannot_say_is_refused(chat_format, asked, expected):
    with pytest.raises(RequestError, match=expected):
        chat_format(asked, 0)


@pytest.mark.parametrize("name", FAMILIES)
def test_tools_and_calls_reach_the_prompt_also_where_the_template_drops_them(family, name):
    folder = family(name)
    assert render(folder, tools=TOOLS).count("The weather") == 1
    assert "forecast" not in render(folder, tools=TOOLS, tool_mode=pb.TOOL_MODE_NONE)
    prompt = render(folder, ROUND)
    assert prompt.count("forecast") == prompt.count("clock") == 1
    assert prompt.index("rain") < prompt.index("noon"), "results are in the order of their calls"
    if name in ("granite", "deepseek_r1"):
        assert FAMILIES[name].calls in prompt


def test_kimis_calls_and_results_get_the_ids_that_it_writes(family):
    template = family("kimi_k2") / "chat_template.jinja"
    template.write_text(
        template.read_text().replace("{{ m.content }}", "{{ m.tool_call_id }} {{ m.content }}")
    )
    prompt = render(template.parent, ROUND * 2)
    assert prompt.count("functions.forecast:0") == prompt.count("functions.clock:3") == 2
    assert "functions.forecast:2 rain" in prompt


def test_llamas_calls_each_come_just_before_their_result(family):
    prompt = render(family("llama"), ROUND)
    assert prompt.index("forecast") < prompt.index("rain") < prompt.index("clock") < prompt.index("noon")


def test_granites_own_template_gets_tools_arguments_and_the_requests_date():
    arguments = json.dumps({"documents": [{"text": "A fact"}]})
    prompt = render(
        tokenizer_folder(GRANITE), ROUND, now=86400 * 45.5, tools=TOOLS, template_arguments=arguments
    )
    for expected in (
        "Date: February 1",
        '"name": "forecast"',
        "Document 0\nA fact",
        FAMILIES["granite"].calls,
    ):
        assert expected in prompt


def test_a_template_may_take_arguments_as_text_or_as_a_mapping(family):
    folder = family("hermes")
    (folder / "chat_template.jinja").write_text(
        "{% for c in messages[1].tool_calls %}{% set a = c.function.arguments %}"
        "{{ c.function.name }} {{ a }} {{ '<' + a + '>' }} {{ a | tojson }} {{ a.items() | list }}{% endfor %}"
    )
    asked = Conversation(
        [
            ChatMessage("user", ""),
            ChatMessage("assistant", "", calls=[AssistantToolCall("", "f", {"é": True})]),
        ]
    )
    assert (
        Tokenizer(folder).chat.render(asked, 0) == """f {"é": true} <{"é": true}> {"é": true} [('é', True)]"""
    )


@pytest.mark.parametrize(
    ("name", "default", "on", "off"),
    [
        ("deepseek_r1", "<think>\n", "<think>\n", "<think>\n</think>\n\n"),
        ("deepseek_v31", "</think>", "<think>", "</think>"),
        ("sarvam", "", "", "<think></think>\n"),
        ("minimax_m3", "", "<mm:think>", "</mm:think>"),
    ],
)
def test_one_switch_turns_each_familys_reasoning_on_and_off(family, name, default, on, off):
    endings = [
        render(family(name), reasoning_effort=effort).split("[assistant]")[-1]
        for effort in ("", "high", "none")
    ]
    assert endings == [default, on, off]


def test_reasoning_that_the_model_would_open_itself_is_turned_off_too(family):
    folder = family("deepseek_r1")
    (folder / "chat_template.jinja").write_text("{# </think> #}[assistant]")
    assert render(folder) == "[assistant]"
    assert render(folder, reasoning_effort="none") == "[assistant]<think>\n</think>\n\n"


@pytest.mark.parametrize(
    ("config", "chat_format"),
    [
        ({"model_type": "deepseek_v32"}, deepseek_v32),
        ({"model_type": "deepseek_ref", "architectures": ["DeepseekV4ForCausalLM"]}, deepseek_v4),
    ],
)
def test_the_config_picks_the_format_unless_there_is_a_template(family, config, chat_format):
    folder, messages = family("deepseek_v4"), conversation("user: A", "user: B")
    (folder / "config.json").write_text(json.dumps(config))
    assert Tokenizer(folder).chat.render(messages, 0) == chat_format(messages, 0)
    (folder / "chat_template.jinja").write_text("its own")
    assert render(folder) == "its own"


def test_a_developer_is_the_system_unless_the_template_knows_better(family):
    assert "[system]Be brief" in render(family("hermes"), [{"role": "developer", "content": "Be brief"}])


def test_a_vision_placeholder_is_refused_however_it_arrives(tmp_path):
    model, library = write_family(tmp_path, "sarvam")
    image, video = map(library.token_to_id, ("<arg_key>", "<arg_value>"))
    (tmp_path / "config.json").write_text(json.dumps({"image_token_index": image, "video_token_id": video}))

    def prompt_of(request):
        InputProcessor(model).process(parent := ParentRequest(), [request], model)
        return list(parent.children[0].prompt)

    assert prompt_of(pb.GenerateRequest(tokens={"ids": [2, 5]})) == [2, 5]
    for request, expected in [
        (pb.GenerateRequest(text="See <arg_key>"), rf"image placeholder '<arg_key>' \(token {image}\)"),
        (pb.ChatRequest(messages=[{"role": "user", "content": "See <arg_key>"}]), "image placeholder"),
        (pb.GenerateRequest(tokens={"ids": [9, video]}), "video placeholder"),
    ]:
        with pytest.raises(RequestError, match=f"only text is served.*{expected}"):
            prompt_of(request)
