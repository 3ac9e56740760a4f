# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
"""The expected prompts are what DeepSeek's encoders give in their `chat` mode."""

import asyncio
import json
import shutil

import pytest

from crossfeed.cluster.router.admission import admit
from crossfeed.cluster.router.backend import ServedModel
from crossfeed.cluster.router.chat_formats import deepseek_v4, deepseek_v32
from crossfeed.cluster.router.tokenizer import Tokenizer
from crossfeed.core.errors import RequestError
from crossfeed.proto.inference_pb2 import GenerateRequest
from tests.support.scripted import SMOLLM, ids, tokenizer_folder


def conversation(*lines):
    return [dict(zip(("role", "content"), line.split(": ", 1), strict=True)) for line in lines]


def checkpoint(folder, **config):
    shutil.copy(tokenizer_folder(SMOLLM) / "tokenizer.json", folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("chat_format", [deepseek_v32, deepseek_v4])
def test_turns_that_alternate(chat_format):
    assert (
        chat_format(conversation("user: {0}"))
        == "<｜begin▁of▁sentence｜><｜User｜>{0}<｜Assistant｜></think>"
    )
    assert chat_format(
        conversation("system: Be brief.", "user: hello", "assistant: Hi!\n", "user: 1+1=?")
    ) == (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>hello<｜Assistant｜></think>Hi!\n<｜end▁of▁sentence｜>"
        "<｜User｜>1+1=?<｜Assistant｜></think>"
    )


def test_the_families_differ_where_turns_do_not_alternate():
    messages = conversation("system: S", "assistant: A", "user: B", "user: C", "system: T", "user: D")
    assert deepseek_v32(messages) == (
        "<｜begin▁of▁sentence｜>SA<｜end▁of▁sentence｜><｜User｜>B<｜Assistant｜></think>"
        "<｜User｜>C<｜Assistant｜></think>T<｜User｜>D<｜Assistant｜></think>"
    )
    assert deepseek_v4(messages) == (
        "<｜begin▁of▁sentence｜>S<｜Assistant｜></think>A<｜end▁of▁sentence｜><｜User｜>B\n\nCT"
        "<｜User｜>D<｜Assistant｜></think>"
    )
    assert deepseek_v4(conversation("assistant: A", "user: B")) == (
        "<｜begin▁of▁sentence｜>A<｜end▁of▁sentence｜><｜User｜>B<｜Assistant｜></think>"
    )


@pytest.mark.parametrize("chat_format", [deepseek_v32, deepseek_v4])
@pytest.mark.parametrize(
    ("last", "expected"),
    [("tool: 4", "role 'tool' is not supported"), ("assistant: It", "must end with a user")],
)
def test_what_a_format_cannot_say_is_refused(chat_format, last, expected):
    with pytest.raises(RequestError, match=expected):
        chat_format(conversation("user: 2+2?", last))


@pytest.mark.parametrize(
    ("config", "chat_format"),
    [
        ({"model_type": "deepseek_v32"}, deepseek_v32),
        ({"model_type": "deepseek_v4"}, deepseek_v4),
        ({"model_type": "deepseek_ref", "architectures": ["DeepseekV4ForCausalLM"]}, deepseek_v4),
    ],
)
def test_the_config_picks_the_format_unless_there_is_a_template(tmp_path, config, chat_format):
    messages = conversation("user: A", "user: B")
    assert Tokenizer(checkpoint(tmp_path, **config)).encode_chat(messages) == ids(chat_format(messages))
    (tmp_path / "chat_template.jinja").write_text("its own")
    assert Tokenizer(tmp_path).encode_chat(messages) == ids("its own")


def test_other_families_get_no_format(tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        Tokenizer(checkpoint(tmp_path, model_type="deepseek_v3")).encode_chat(conversation("user: A"))


def test_a_vision_placeholder_is_refused_however_it_arrives(tmp_path):
    checkpoint(tmp_path, image_token_index=3, video_token_id=4)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model, tokenizer = ServedModel(("m",), tmp_path, 49152, frozenset(), 64), Tokenizer(tmp_path)

    def prompt_of(**request):
        return asyncio.run(admit(GenerateRequest(**request), model, tokenizer, 0)).prompt

    assert prompt_of(tokens={"ids": [2, 5]}) == [2, 5]
    for request, expected in [
        ({"text": "See <repo_name>"}, r"image placeholder '<repo_name>' \(token 3\)"),
        ({"conversation": {"messages": conversation("user: See <repo_name>")}}, "image placeholder"),
        ({"tokens": {"ids": [9, 4]}}, "video placeholder"),
    ]:
        with pytest.raises(RequestError, match=f"only text is served.*{expected}"):
            prompt_of(**request)
