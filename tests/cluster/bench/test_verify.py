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


@pytest.fixture
def verify_self(cli, front, backend, tmp_path):
    """The output is a function of the position. `change` alters the script of the request with a number."""
    (prompts := tmp_path / "prompts").write_text("Count:\n")
    script = [[token] for token in ids(" one two three four")]

    def verify_self(*flags, change=lambda number, script: script):
        backend.script = lambda request: change(
            len(backend.opened), script[len(request.prompt) - len(ids("Count:")) :]
        )
        return cli(
            "verify", "--self", f"--address={front.address}", f"--prompts={prompts}", "--max-tokens=4", *flags
        )

    return verify_self


def test_self_runs_a_prompt_alone_then_anew_from_the_cache_and_resumed(verify_self, backend):
    code, out, _ = verify_self()
    assert code == 0 and "All 10 tokens" in out
    assert sorted(list(each.prompt) for each in backend.opened) == [ids("Count:")] * 3 + [
        ids("Count: one two")
    ]
    salts = [each.cache_salt for each in backend.opened]
    assert len(set(salts)) == 3 and salts.count(salts[0]) == 1
    assert len({each.sampling.seed for each in backend.opened}) == 1


@pytest.mark.parametrize("differing", [2, 3, 4])
def test_self_fails_if_any_run_has_another_token(verify_self, differing):
    code, out, err = verify_self(
        "--json",
        change=lambda number, script: [*script[:-1], ids(" five")] if number == differing else script,
    )
    document = json.loads(out)
    assert (code, document["agree"]) == (1, False) and "deterministic: true" in err
    assert "token 4 is ' four' at -0.5 alone, and ' five' at -0.5 " in document["prompts"][0]["mismatch"]


@pytest.mark.parametrize(
    ("chosen", "top", "what"), [(2**-24, 0, "token 1 is"), (0, 2**-24, "top logprob 1 of token 1")]
)
def test_self_fails_on_a_logprobs_last_bit(verify_self, backend, monkeypatch, chosen, top, what):
    def drifting(burst, count, logprob):
        is_later = len(backend.opened) > 1
        return [Logprobs(-0.5 - chosen * is_later, [(token, -0.5 - top * is_later)]) for token in burst]

    monkeypatch.setattr("tests.support.scripted._logprobs", drifting)
    code, out, _ = verify_self()
    assert code == 1 and f"differs: {what}" in out.replace("token 3", "token 1") and "-0.50000006" in out


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ([], "either --against URL or --self"),
        (["--self", "--against=http://127.0.0.1:1"], "either --against URL or --self"),
        (["--self", "--tolerance=0.1"], "--tolerance needs --against"),
        (["--self", "--against-model=m"], "--against-model needs --against"),
    ],
)
def test_flags_that_do_not_go_together(cli, front, flags, error):
    code, _, err = cli("verify", f"--address={front.address}", *flags)
    assert code == 1 and error in err
