import http.client
import json
from contextlib import closing

import openai
import pytest

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.sampling import SamplingParams
from tests.support.scripted import EOS, HANG, ids, wait_for

# The openai package marks /v1/completions itself as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def send(front, path, body=None):
    connection = http.client.HTTPConnection(front.url.removeprefix("http://"))
    if body is None:
        connection.request("GET", path)
    else:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
    return closing(connection)


@pytest.fixture
def fetch(front, backend):
    def fetch(path, body=None):
        with send(front, path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    return fetch


def events(text):
    *frames, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def test_the_openai_package_gets_a_completion(client, backend):
    completion = client.completions.create(model="alias", prompt="Count:", echo=False, best_of=1, user="u")
    (choice,) = completion.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == (" one two three", "stop", None)
    assert (completion.model, completion.object) == ("alias", "text_completion")
    assert completion.usage.to_dict() == {
        "prompt_tokens": 2,
        "completion_tokens": 4,
        "total_tokens": 6,
        "prompt_tokens_details": {"cached_tokens": 1},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    assert backend.opened[0].sampling.max_tokens == 16


def test_a_stream_ends_with_usage_if_asked(client):
    request = {
        "model": "smol",
        "prompt": [5, 6, 7],
        "stream": True,
        "max_tokens": 2,
        "extra_body": {"return_token_ids": True},
    }
    *chunks, last = client.completions.create(**request, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == " one two"
    assert [choice.finish_reason for choice in choices] == [None, None, "length"]
    assert [choice.prompt_token_ids for choice in choices] == [[5, 6, 7], None, None]
    assert [token for choice in choices for token in choice.token_ids] == ids(" one two")
    assert (last.choices, last.usage.total_tokens, last.id) == ([], 5, chunks[0].id)
    assert all(chunk.choices for chunk in client.completions.create(**request))


def test_every_sampling_field_reaches_the_backend(fetch, backend):
    fields = {
        "seed": -3,
        "temperature": 0,
        "top_k": -1,
        "top_p": 0.5,
        "min_p": 0.25,
        "repetition_penalty": 1.5,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "logprobs": 1,
    }
    others = {
        "max_tokens": None,
        "logit_bias": {"7": 3},
        "stop_token_ids": [9],
        "ignore_eos": True,
        "stop": " two",
        "suffix": None,
    }
    _, body = fetch("/v1/completions", {"prompt": [5], **fields, **others})
    assert json.loads(body)["choices"][0]["text"] == " one"
    assert [(child.prompt, child.sampling) for child in backend.opened] == [
        ([5], SamplingParams(255, **fields, logit_bias={7: 3}, stop_token_ids=frozenset({9})))
    ]


def test_logprobs_name_every_token_and_locate_it(client, backend):
    tokens = ids(" one") + ids("த") + ids(" two")
    backend.script = [tokens, [EOS]]
    logprobs = client.completions.create(model="smol", prompt="x", logprobs=2).choices[0].logprobs
    halves = [f"token_id:{token}" for token in ids("த")]
    assert logprobs.tokens == [" one", *halves, " two", "<|im_end|>"]
    assert logprobs.text_offset == [0, 4, 4, 5, 9]
    assert logprobs.token_logprobs == [-0.5] * 5
    assert [list(top.values()) for top in logprobs.top_logprobs] == [[-0.5, -9999]] * 5

    logprobs = client.completions.create(model="smol", prompt="x", logprobs=0, stop="ne").choices[0].logprobs
    assert logprobs.top_logprobs == [{" one": -0.5}]


def test_several_prompts_and_choices_are_numbered_in_order(client, backend):
    request = {
        "model": "smol",
        "prompt": [[5], [6, 7]],
        "n": 2,
        "seed": 2**63 - 1,
        "extra_body": {"return_token_ids": True},
    }
    completion = client.completions.create(**request)
    assert [(c.index, c.prompt_token_ids) for c in completion.choices] == list(
        enumerate([[5], [5], [6, 7], [6, 7]])
    )
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (3, 16)
    assert [child.sampling.seed for child in backend.opened] == [2**63 - 1, -(2**63)] * 2

    texts = [""] * 4
    for chunk in client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in completion.choices] == [" one two three"] * 4


def test_without_a_seed_no_two_choices_share_one(client, backend):
    client.completions.create(model="smol", prompt=["x", "x"], n=2)
    assert len({child.sampling.seed for child in backend.opened}) == 4


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xff\xff", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        ([], "a JSON object"),
        ({}, "prompt: Field required"),
        ({"prompt": 5}, "prompt must be"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": ["fine", ""]}, "the prompt is empty"),
        ({"prompt": [1, True]}, "not an integer"),
        ({"prompt": [2**70]}, "outside the vocabulary"),
        ({"prompt": "ab\ud800"}, "has a lone surrogate"),
        ({"prompt": "x", "stop": "\udc00"}, "has a lone surrogate"),
        ({"prompt": "x", "temperature": float("nan"), "stream": True}, "temperature must be"),
        ({"prompt": "x", "temperature": "hot"}, "temperature: "),
        ({"prompt": "x", "max_tokens": 2**40}, "max_tokens: "),
        ({"prompt": "x", "logit_bias": {"a": 1}}, "logit_bias.a"),
        ({"prompt": "x", "best_of": 2}, "best_of is not supported"),
        ({"prompt": "x", "lora_path": "a"}, "lora_path is not supported"),
        ({"prompt": "x", "stream_options": {"other": 1}}, "stream_options.other is not supported"),
        ({"prompt": "x", "image_data": "data:,"}, "only text is served, but the request has 'image_data'"),
        ({"prompt": [{"type": "text", "text": "x"}, {"type": "image"}]}, "only text is served"),
        ({"prompt": {"prompt": "x", "multi_modal_data": {}}}, "only text is served"),
        ({"prompt": "an image", "stop": ["video"], "n": 0}, "n: "),
        ({"prompt": ["x", "y"], "n": 65}, "exceed 128 choices"),
    ],
)
def test_a_bad_request_is_refused_by_name(fetch, backend, body, expected):
    status, text = fetch("/v1/completions", body)
    error = json.loads(text)["error"]
    assert (status, error["type"], backend.opened) == (400, "invalid_request_error", [])
    assert expected in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_for_every_choice(client, backend, stream, max_tokens):
    request = {"model": "smol", "prompt": "Say hi now", "echo": True, "logprobs": 1, "n": 2}
    reply = client.completions.create(**request, max_tokens=max_tokens, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    choices = [choice for choice in choices if choice.text]
    assert [choice.text for choice in choices] == ["Say hi now" + " one" * max_tokens] * 2
    for logprobs in (choice.logprobs for choice in choices):
        assert logprobs.tokens == ["Say", " hi", " now", " one"][: 3 + max_tokens]
        assert logprobs.token_logprobs == [None, -0.25, -0.25, -0.5][: 3 + max_tokens]
        assert logprobs.top_logprobs[:2] == [None, {" hi": -0.25}]
        assert logprobs.text_offset == [0, 3, 6, 10][: 3 + max_tokens]
    assert [child.sampling.prompt_logprobs for child in backend.opened] == [1, None]


def test_echo_gives_special_tokens_back(client):
    (choice,) = client.completions.create(
        model="", prompt="<|im_start|>hi", echo=True, logprobs=0, max_tokens=1
    ).choices
    assert (choice.text, choice.logprobs.text_offset) == ("<|im_start|>hi one", [0, 12, 14])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text is served"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            "messages.0.content.0.text: Field required",
        ),
        ({"messages": [{}] * 4097}, "messages: 4097 exceed the limit of 4096"),
        ({"stop": ["x"] * 33}, "stop: List should have at most 32 items"),
        ({"metadata": {"a": [0] * 2**21}}, "the body has more values"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format has json_schema if"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "give only one of"),
        ({"functions": []}, "functions is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_by_name(fetch, fields, expected):
    status, text = fetch("/v1/chat/completions", {"messages": [{"role": "user", "content": "x"}], **fields})
    assert status == 400 and expected in json.loads(text)["error"]["message"]


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize(
    ("code", "status"), [(ErrorCode.RESOURCE_EXHAUSTED, 429), (ErrorCode.UNAVAILABLE, 503)]
)
def test_a_stream_that_fails_before_its_first_token_has_a_status(client, backend, code, status, n):
    backend.script = [RequestError("no room", code)]
    with pytest.raises(openai.APIStatusError, match="no room") as caught:
        client.completions.create(model="smol", prompt="x", stream=True, n=n)
    assert caught.value.status_code == status


def test_a_stream_that_fails_later_ends_with_the_error(fetch, backend):
    backend.script = [ids(" one"), RequestError("a worker died", ErrorCode.UNAVAILABLE)]
    status, text = fetch("/v1/completions", {"prompt": "x", "stream": True})
    first, last = events(text)
    assert (status, first["choices"][0]["text"], last["error"]["message"]) == (200, " one", "a worker died")


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[HANG], [[5], HANG]], ids=["before the first token", "after it"])
def test_a_disconnect_cancels_the_work(front, backend, script, stream, n):
    backend.script = script
    with send(front, "/v1/completions", {"prompt": "x", "stream": stream, "n": n}):
        wait_for(lambda: backend.active == n)
    wait_for(lambda: backend.active == 0)


def test_unknown_models_routes_and_huge_bodies_get_openai_errors(client, fetch):
    with pytest.raises(openai.NotFoundError, match="use smol, alias"):
        client.completions.create(model="other", prompt="x")
    for (status, text), expected in (
        (fetch("/v1/nothing"), 404),
        (fetch("/v1/completions", b" " * 2**25 + b"1"), 413),
    ):
        assert status == expected and json.loads(text)["error"]["message"]


def test_probes_models_and_metrics(client, fetch, backend):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("smol", 256),
        ("alias", 256),
    ]
    assert client.models.retrieve("alias").id == "alias" and fetch("/v1/models/a/b")[0] == 404
    assert "crossfeed_generated_tokens_total " in fetch("/metrics")[1]
    assert [fetch(path)[0] for path in ("/healthz", "/readyz")] == [200, 200]
    backend.model = None
    assert [fetch(path)[0] for path in ("/healthz", "/readyz", "/v1/models")] == [200, 503, 503]
