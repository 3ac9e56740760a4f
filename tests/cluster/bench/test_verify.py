import json

import pytest

from crossfeed.core.protocol.request import Logprobs
from tests.cluster.bench.other_server import other  # noqa: F401
from tests.support.scripted import ids


@pytest.fixture
def verify(cli, front, backend, other, tmp_path):  # noqa: F811
    """Compares the scripted output " one two three", whose tokens are all at -0.5, with the given one."""
    (prompts := tmp_path / "prompts").write_text("Count:\n\n")

    def verify(tokens, logprobs, *flags, **choice):
        answer = {"choices": [{"logprobs": {"tokens": tokens, "token_logprobs": logprobs}, **choice}]}
        other.answer = lambda body: 400 if "return_token_ids" in body and not choice else answer
        return cli(
            "verify", f"--address={front.address}", f"--against={other.url}", f"--prompts={prompts}", *flags
        )

    verify.other = other
    return verify


def test_a_cluster_agrees_with_itself(cli, front, backend):
    code, out, _ = cli("verify", f"--address={front.address}", f"--against={front.url}", "--tolerance=0")
    assert code == 0 and "agree on 32 tokens" in out
    assert max(len(order.prompt) for order in backend.opened) == 256 - 32


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_prompts_file_reads_whole_or_with_a_warning(verify, tmp_path, encoding):
    (tmp_path / "prompts").write_bytes("Count:\r\ncafé\r\n".encode(encoding))
    code, out, err = verify([" one"], [-0.5], "--json")
    damaged = encoding == "latin-1"
    prompts = [each["prompt"] for each in json.loads(out)["prompts"]]
    assert (code, prompts) == (0, ["Count:", "caf\ufffd" if damaged else "café"])
    assert ("1 prompt(s) have bytes that are not UTF-8" in err) == damaged


def test_a_server_without_token_ids_is_matched_by_text(verify, monkeypatch):
    monkeypatch.setenv("CROSSFEED_API_KEY", "ours")
    code, out, _ = verify(["▁one", "Ġtwo", f"token_id:{ids(' three')[0]}"], [-0.5, -0.6, -0.5], "--json")
    (result,) = json.loads(out)["prompts"]
    assert (code, result["tokens"], result["largest_difference"]) == (0, 3, pytest.approx(0.1))
    assert [(key, body["prompt"]) for _, key, body in verify.other.seen] == [(None, ids("Count:"))] * 2


@pytest.mark.parametrize(
    ("tokens", "logprobs", "choice", "expected"),
    [
        (
            [" one", " two"],
            [-0.5, -0.9],
            {},
            "token 2 is ' two' at -0.5000 here, and ' two' at -0.9000 there",
        ),
        ([" one", " two"], [-0.5, float("nan")], {}, "at nan there"),
        ([" uno"], [-0.5], {}, "token 1 is ' one' at -0.5000 here, and ' uno'"),
        ([" one"], [-0.5], {"token_ids": [77]}, "token 1"),
        ([], [], {}, "nothing was compared"),
        (None, None, {}, "gives no log-probabilities"),
    ],
)
def test_a_difference_is_named_and_fails(verify, tokens, logprobs, choice, expected):
    code, out, err = verify(tokens, logprobs, **choice)
    assert code == 1 and expected in out + err


def test_after_a_tie_the_rest_is_compared_from_their_token(verify, backend, monkeypatch):
    def close_call(burst, count, logprob):
        return [Logprobs(-0.5, [(token, -0.5), (token + 1, -0.6)]) for token in burst]

    monkeypatch.setattr("tests.support.scripted._logprobs", close_call)
    one, two = ids(" one two")
    theirs = (["a", "b", "c", "d"], [-0.5, -0.55, -0.5, -0.5])
    code, out, _ = verify(*theirs, "--json", token_ids=[one, two + 1, one, two])
    (result,) = json.loads(out)["prompts"]
    assert (code, result["tokens"], result["ties"]) == (0, 4, 1)
    assert list(backend.opened[1].prompt) == [*ids("Count:"), one, two + 1]
    assert verify(*theirs, "--tolerance=0.07", token_ids=[one, two + 1, one, two])[0] == 1
