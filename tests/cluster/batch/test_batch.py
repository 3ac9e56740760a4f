"""`crossfeed batch`, against the real HTTP server."""

import asyncio
import errno
import fcntl
import json
import resource
import signal
import socket
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from crossfeed.cluster.batch import runner
from crossfeed.cluster.batch.input_file import read_batch
from crossfeed.cluster.batch.output_file import BatchOutput
from crossfeed.cluster.bench.openai_client import OpenAiClient
from crossfeed.core.errors import ErrorCode, RequestError
from tests.support.scripted import EOS, HANG, ScriptedBackend, ids, reference_tokenizer, serving

SAID = [ids(" one two three"), [EOS]]


def line(name, **changes):
    request = {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": name}}
    return json.dumps(request | changes, ensure_ascii=False)


def prompts(backend):
    return sorted(reference_tokenizer().decode(request.prompt) for request in backend.opened)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(cli, front, backend, tmp_path, out):
    def batch(*lines, flags=(), url=front.url, encoding="utf-8", ending="\n"):
        (tmp_path / "in.jsonl").write_bytes(ending.join(lines).encode(encoding, "surrogateescape"))
        backend.opened.clear()
        code, _, said = cli("batch", tmp_path / "in.jsonl", "-o", out, "--url", url, *flags)
        return code, said

    return batch


def results(out):
    return [json.loads(text) for text in out.read_bytes().splitlines()]


def test_results_are_in_openais_format_and_a_bad_line_stops_nothing(batch, out):
    chat = line("chat", url="/v1/chat/completions", body={"messages": [{"role": "user", "content": "Hi"}]})
    bad = {
        "{oops": "line 2: not valid JSON",
        "[]": "line 3: not a JSON object",
        line("chat"): "line 1 has the same custom_id",
        line("a", url="/v1/embeddings"): "url must be one of",
        line("b", method="GET"): "method must be POST",
        line("c", body={"prompt": "x", "stream": True}): "cannot stream",
        line("d", body={"prompt": "x", "temperature": -1}): "temperature must be between",
        line("e", body={"prompt": "caf\udce9"}): "line 9: not UTF-8",
        line("f", custom_id=7): "custom_id must be a string",
        line("g", model="smol"): "unknown field 'model'",
        "[" * 100_000: "line 12",
    }
    assert batch(chat, *bad, "", line("last"), flags=["--concurrency=1"]) == (1, "2 succeeded, 11 failed\n")
    first, *failed, last = results(out)
    assert (first["custom_id"], first["error"], first["response"]["status_code"]) == ("chat", None, 200)
    completion = ChatCompletion.model_validate(first["response"]["body"])
    assert completion.choices[0].message.content == " one two three"
    assert completion.id.endswith(first["response"]["request_id"])
    for result, message in zip(failed, bad.values(), strict=True):
        assert message in result["error"]["message"]
    assert (failed[6]["custom_id"], failed[6]["response"]["status_code"]) == ("d", 400)
    assert last["response"]["body"]["choices"][0]["text"] == " one two three"


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r"), ("utf-8", "\n \n")]
)
def test_a_file_reads_alike_however_it_was_saved(batch, backend, encoding, ending):
    assert batch(line("a\u2028b"), line("é"), encoding=encoding, ending=ending)[0] == 0
    assert prompts(backend) == ["a\u2028b", "é"]


def test_a_second_run_sends_only_what_has_not_succeeded(batch, backend, out):
    lines = [line("a"), line("b", body={}), line("c"), line("d")]
    assert batch(*lines, flags=["--concurrency=1"])[0] == 1
    before = out.read_bytes()
    out.write_bytes(before[:-20])  # killed while it wrote
    lines[1] = line("b")
    assert batch(*reversed(lines)) == (0, "4 succeeded (2 in earlier runs), 0 failed\n")
    assert prompts(backend) == ["b", "d"]
    assert sorted(result["custom_id"] for result in results(out)) == list("abcd")
    assert out.read_bytes().splitlines()[:2] == before.splitlines()[:3:2]
    assert batch(*lines)[0] == 0 and not backend.opened and len(results(out)) == 4


def test_a_resume_on_a_full_disk_leaves_no_partial_copy(batch, out, monkeypatch):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    batch(line("a"), line("b", body={}))
    content = out.read_bytes()
    monkeypatch.setattr(Path, "replace", no_space)
    assert "No space left" in batch(line("a"), line("b"))[1] and out.read_bytes() == content
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_two_sigints_at_once_stop_a_batch_between_callbacks(batch, backend, out, monkeypatch):
    def interrupted_write(*arguments):
        for _ in range(2):  # `timeout` signals the process, and then its group
            signal.raise_signal(signal.SIGINT)
        write(*arguments)

    write, handler = BatchOutput.write, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(BatchOutput, "write", interrupted_write)
    backend.script = lambda request: SAID if list(request.prompt) == ids("a") else [HANG]
    code, _ = batch(line("a"), line("b"), flags=["--concurrency=1"])
    assert (code, [result["custom_id"] for result in results(out)]) == (130, ["a"])
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_line_whose_schema_is_reordered_is_a_new_line(tmp_path):
    def line_id(*names):
        body = {"prompt": "a", "guided_json": {"properties": {name: {} for name in names}}}
        (path := tmp_path / "in.jsonl").write_text(line("a", body=body))
        (read,) = read_batch(path)
        assert not read.error
        return read.id

    assert line_id("x", "y") == line_id("x", "y") != line_id("y", "x")


def test_no_other_file_or_result_is_overwritten(batch, out):
    for content in (line("a"), "notes"):
        out.write_text(content)
        code, said = batch(line("a"))
        assert code == 1 and "line 1 is not a batch's result" in said and out.read_text() == content
    out.unlink()
    batch(line("a"))
    content = out.read_text()
    assert "the result of a different request" in batch(line("a", body={"prompt": "new"}))[1]
    assert batch(line("b"))[0] == 0 and out.read_text().startswith(content)
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another batch is writing" in batch(line("c"))[1]


def test_overloads_and_outages_are_waited_out(batch, backend):
    errors = [
        RequestError("full", ErrorCode.RESOURCE_EXHAUSTED, 0.01),
        RequestError("", ErrorCode.UNAVAILABLE),
    ]
    backend.script = lambda request: [errors.pop()] if errors else SAID
    assert batch(line("a")) == (0, "1 succeeded, 0 failed\n") and prompts(backend) == ["a"] * 3


def test_a_long_outage_stops_the_run_and_loses_no_line(batch, backend, out, monkeypatch):
    monkeypatch.setattr(runner, "_OUTAGE_SECONDS", 0)
    gone = RequestError("gone", ErrorCode.UNAVAILABLE)
    backend.script = lambda request: SAID if list(request.prompt) == ids("a") else [gone]
    code, said = batch(line("a"), line("b"), line("c"), flags=["--concurrency=1"])
    assert code == 1 and "is unavailable: gone" in said and len(results(out)) == 1
    backend.script = SAID
    assert batch(line("a"), line("b"), line("c"))[0] == 0 and prompts(backend) == ["b", "c"]


def test_what_would_fail_every_line_is_one_error(batch, out, tmp_path):
    assert "has no line that is a JSON object" in batch("[", '  {"custom_id":', '"a"}', "]")[1]
    (tmp_path / "keys").write_text("secret")
    with serving(ScriptedBackend(), api_key_file=tmp_path / "keys") as (_, url):
        assert "answered 401" in batch(line("a"), url=url)[1] and not results(out)
        assert batch(line("a"), url=url, flags=["--api-key-file", tmp_path / "keys"])[0] == 0
    assert "is unavailable" in batch(line("b"), url=url)[1]


def test_a_terminal_shows_a_progress_bar(batch, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "2/2" in batch(line("a"), line("b"))[1]


def test_responses_and_messages_can_be_batched(batch, out):
    question = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2.0}  # as pandas writes it
    lines = line("a", url="/v1/responses", body={"input": "Hi"}), line("b", url="/v1/messages", body=question)
    assert batch(*lines, flags=["--concurrency=1"])[0] == 0
    response, message = (result["response"]["body"] for result in results(out))
    assert (response["output"][0]["content"][0]["text"], message["content"][0]["text"]) == (
        " one two three",
        " one two",
    )


def test_the_limit_on_open_files_is_raised_or_else_named(batch, backend, monkeypatch):
    def set_limits(kind, values):
        limits[:] = values

    limits, lines = [8, 70], [line(str(number)) for number in range(10)]
    monkeypatch.setattr(resource, "getrlimit", lambda kind: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", set_limits)
    code, said = batch(*lines)
    assert code == 1 and "70 open files allows a --concurrency of at most 6" in said and not backend.opened
    assert batch(*lines, flags=["--concurrency=6"])[0] == 0


def test_a_connection_that_waits_for_an_answer_has_tcp_keepalive(front, backend):
    async def options():
        body = {"prompt": "a", "stream": True}
        async with (
            OpenAiClient(front.url, None) as client,
            client._request("POST", "completions", body) as reply,
        ):
            link = reply.connection.transport.get_extra_info("socket")
            return (
                link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE),
                link.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE),
            )

    backend.script = [ids(" one"), HANG]
    assert asyncio.run(options()) == (1, 30)


def test_a_last_result_without_its_line_break_is_kept(batch, backend, out):
    batch(line("a"))
    content = out.read_bytes()
    out.write_bytes(content.rstrip())  # as some editors save it
    assert batch(line("a"), line("b"))[0] == 0 and prompts(backend) == ["b"]
    assert out.read_bytes().startswith(content) and len(results(out)) == 2
