# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
"""DeepSeek's wording comes from the checkpoint's encoder. These encoders have its constants, with made-up text."""

import json

import pytest

from crossfeed.cluster.controller.view import _file_pieces
from crossfeed.cluster.router.dispatch.controller_client import _append
from crossfeed.core.errors import RequestError
from tests.cluster.tokenizer.test_chat_templates import QUESTION, render
from tests.support.families import write_family

BEGIN, TURN = "<｜begin▁of▁sentence｜>", "<｜User｜>Q<｜Assistant｜>"
COMMON = """
raise SystemExit("it was run")
dsml_token: str = "｜DSML｜"
thinking_start_token, unused = 1, 2
thinking_start_token: str = "<think>"
thinking_end_token = "</think>"
computed = dsml_token + "!"
response_format_template: str = ("Shape: " "{schema}.")
"""
TOOLS = '"Kit {{a}} <{dsml_token}x> {thinking_end_token}: {tool_schemas} Done."\n'
V32 = COMMON + 'tool_output_template = "\\n<result>{content}</result>"\nTOOLS_SYSTEM_TEMPLATE = ' + TOOLS
V4 = COMMON + 'tool_output_template = "<tool_result>{content}</tool_result>"\nTOOLS_TEMPLATE = ' + TOOLS
PREVIEW = V4 + 'REASONING_EFFORT_MAX = "Most. "'
JULY = V4 + 'REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": "More. ", "max": "Most. "}'


@pytest.fixture
def checkpoint(tmp_path):
    def write(source, version="v4"):
        """Returns the folder as a router gets it from the controller."""
        folder = write_family(tmp_path / "model", f"deepseek_{version}")[0].folder
        if source:
            (folder / "encoding").mkdir()
            (folder / f"encoding/encoding_ds{version}.py").write_text(source)
        for piece in _file_pieces(folder):
            _append(tmp_path / "fetched", piece)
        return tmp_path / "fetched"

    return write


@pytest.mark.parametrize(("source", "version"), [(V32, "v32"), (JULY, "v4")], ids=["v32", "v4"])
def test_tools_and_the_answers_schema_follow_the_system_message(checkpoint, source, version):
    prompt = render(
        checkpoint(source, version),
        [{"role": "system", "content": "S"}, QUESTION],
        tools=[{"name": "f", "description": "{schema}", "parameters": "{}"}],
        constraint={"json_schema": '{"const":"é"}'},
    )
    tools = 'Kit {a} <｜DSML｜x> </think>: {"name": "f", "description": "{schema}", "parameters": {}} Done.'
    assert prompt == f'{BEGIN}S\n\n{tools}\n\nShape: {{"const": "é"}}.{TURN}</think>'


@pytest.mark.parametrize(("source", "high"), [(PREVIEW, ""), (JULY, "More. ")], ids=["preview", "0731"])
def test_each_effort_gets_its_revisions_text(checkpoint, source, high):
    folder = checkpoint(source)
    texts = {"minimal": "", "low": "", "medium": "", "high": high, "xhigh": high, "max": "Most. "}
    for effort, text in texts.items():
        assert render(folder, reasoning_effort=effort) == f"{BEGIN}{text}{TURN}<think>"
    assert render(folder, template_arguments='{"reasoning_effort": "max"}') == f"{BEGIN}{TURN}</think>"
    with pytest.raises(RequestError, match="low, high or max, not 'most'"):
        render(folder, template_arguments='{"thinking": true, "reasoning_effort": "most"}')


@pytest.mark.parametrize(("drops", "turn"), [(True, "</think>A"), (False, "<think>R</think>A")])
def test_drop_thinking_decides_whether_v4_keeps_earlier_reasoning(checkpoint, drops, turn):
    messages = [QUESTION, {"role": "assistant", "content": "A", "reasoning": "R"}, QUESTION]
    arguments = json.dumps({"thinking": True, "drop_thinking": drops})
    assert render(checkpoint(JULY), messages, template_arguments=arguments).startswith(BEGIN + TURN + turn)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "is missing"),
        ("def (", "not a known revision"),
        (V4, "efforts are not low, high and max"),
        (JULY.replace("<tool_result>", "<result>"), "its tool_output_template is not"),
        (JULY.replace("{dsml_token}", "{dsml_token.__class__}"), "has the field 'dsml_token.__class__'"),
    ],
    ids=range(5),
)
def test_another_revision_is_named_in_a_warning(checkpoint, monkeypatch, source, cause):
    warnings = []
    logger = "crossfeed.cluster.tokenizer.chat.deepseek_encoder.log.warning"
    monkeypatch.setattr(logger, lambda text, *values: warnings.append(text % values))
    prompt = render(checkpoint(source), tools=[{"name": "f"}], reasoning_effort="max")
    assert prompt.startswith(f"{BEGIN}\n\n## Tools") and cause in warnings[0]
