import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from crossfeed.cluster.cli import check_installation
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.errors import ErrorCode, RequestError, SetupError
from tests.support.scripted import ids, reference_tokenizer


@pytest.fixture
def at(front, backend):
    return f"--address={front.address}"


@pytest.fixture
def controller(monkeypatch):
    """Takes the place of the module that would start a cluster."""
    calls = []
    module = SimpleNamespace(calls=calls, serve=lambda *arguments: calls.append(arguments))
    monkeypatch.setitem(sys.modules, "crossfeed.cluster.launch.serve", module)
    return module


def test_generate_continues_the_prompt(cli, at, backend):
    flags = ["--max-tokens=9", "--temperature=0", "--top-k=3", "--seed=4", "--stop= three", "--stop=x"]
    assert cli("generate", "Count:", *flags, at) == (0, " one two\n", "")
    (order,) = backend.opened
    prompt, sampling = list(order.prompt), order.sampling
    assert (prompt, sampling.max_tokens, sampling.temperature, sampling.top_k, sampling.seed) == (
        ids("Count:"),
        9,
        0,
        3,
        4,
    )


def test_generate_can_chat_and_report(cli, at, backend):
    code, out, err = cli("generate", "Hi", "--chat", "--stats", at)
    assert (code, out) == (0, " one two three\n")
    assert reference_tokenizer().decode(backend.opened[0].prompt).endswith("user\nHi\nassistant\n")
    for expected in (
        "prefill-0/0 -> decode-0/1",
        "2.5 MB",
        "time to first token",
        "in the queue",
        "tokens/s",
    ):
        assert expected in err


def test_chat_keeps_the_history(cli, at, backend):
    assert cli("chat", "--system=Obey.", "--max-tokens=1", at, stdin="A\r\n\nB") == (0, " one\n one\n", "")
    prompt = reference_tokenizer().decode(backend.opened[1].prompt)
    assert prompt == "system\nObey.\nuser\nA\nassistant\n one\nuser\nB\nassistant\n"


def test_status_as_json_has_numbers_and_zeros(cli, at):
    (group,) = json.loads(cli("status", "--json", at)[1])["groups"]
    assert (group["name"], group["role"], group["state"]) == ("decode-0", "decode", "ready")
    expected = {
        "pid": 41,
        "host": "127.0.0.1",
        "running": 0,
        "pages_held": 0,
        "pages_cached": 0,
        "pages_free": 2**40,
    }
    assert group["ranks"][0].items() >= expected.items()


def test_status_as_tables(cli, at, backend):
    out = cli("status", at)[1]
    assert "decode-0 (decode): ready" in out and str(2**40) in out
    backend.model = None
    assert "starting: [loading]" in cli("status", at)[1]


def test_serve_passes_the_deployment_to_the_launcher(cli, controller):
    flags = [
        "--prefill",
        "0",
        "--decode",
        "1x2",
        "--set",
        "cache.page_size=8",
        "--device",
        "cpu",
        "--port",
        "0",
    ]
    assert cli("serve", "m", *flags) == (0, "", "")
    deployment = Deployment(
        model="m", device="cpu", prefill={"groups": 0}, decode={"ranks": 2}, cache={"page_size": 8}
    )
    ((handed, settings, ray_address, *_),) = controller.calls
    door = settings.door
    assert (handed, door.host, door.port, door.http_port, ray_address) == (
        deployment,
        "127.0.0.1",
        0,
        8000,
        None,
    )


@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [
        (["serve"], 1, "no model"),
        (["serve", "m", "--port", "8000"], 1, "both 8000"),
        (["serve", "m", "--port", "70000"], 2, "--port"),
        (["serve", "m", "--decod", "1x2"], 2, "--decode"),
        (["generate"], 2, "Missing argument"),
    ],
)
def test_a_mistake_is_one_line(cli, controller, arguments, code, expected):
    result, out, err = cli(*arguments)
    assert (result, out, err.count("\n"), controller.calls) == (code, "", 1, [])
    assert expected in err


def test_a_failure_is_one_line(cli, at, backend):
    assert cli("generate", "", at) == (1, "", "error: the prompt is empty\n")
    backend.script = [ids(" one"), RequestError("a worker died", ErrorCode.INTERNAL)]
    assert cli("chat", at, stdin="A\nB\n") == (1, " one\n", "error: a worker died\n")


def test_the_command_in_a_process_of_its_own():
    def run(*arguments):
        code = (
            "import sys; from crossfeed.cluster.cli import main;"
            "assert not {'grpc', 'pydantic'} & set(sys.modules); main()"
        )
        return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)

    assert run("--version").stdout.startswith("crossfeed 0.")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        failed = run("status", "--address", address)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert address in failed.stderr


def test_a_client_of_another_version_beside_the_server_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("crossfeed.__file__", str(tmp_path / "crossfeed/__init__.py"))
    for name in ("crossfeed-0.2.0", "crossfeed_client-0.2.0"):
        (newest := tmp_path / f"{name}.dist-info").mkdir()
        check_installation()
    newest.rename(tmp_path / "crossfeed_client-0.1.0.dist-info")
    with pytest.raises(SetupError, match=r"crossfeed 0\.2\.0 and crossfeed-client 0\.1\.0"):
        check_installation()
