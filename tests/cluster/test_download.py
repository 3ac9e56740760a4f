import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.native_spec import resolve_spec
from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint import Location, fetch_weights, snapshot
from tests.support.drafts import write_eagle3
from tests.support.hub import MODEL, FakeHub

FIRST, SECOND = "model-1.safetensors", "model-2.safetensors"


@pytest.fixture(scope="module")
def published(tiny):
    folder = tiny("llama")
    tensors = load_file(folder / "model.safetensors")
    shard_of = {name: (FIRST, SECOND)[index % 2] for index, name in enumerate(tensors)}
    files = {name: (folder / name).read_bytes() for name in ("config.json", "tokenizer.json")}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shard_of}).encode()
    for shard in (FIRST, SECOND):
        files[shard] = save({name: tensors[name] for name in tensors if shard_of[name] == shard})
    return files


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    hub = FakeHub(published | {"modeling.py": b"", "pytorch_model.bin": b"not wanted"})
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(snapshot, "_RETRY_SECONDS", (0, 0))
    yield hub
    hub.stop()


@pytest.fixture
def download(cli, hub, published):
    """Expects success, and the published files in the folder that is printed."""

    def download(*arguments):
        code, out, err = cli("download", *arguments or [MODEL])
        assert code == 0, err
        folder = Path(out.removesuffix("\n"))
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == published
        return folder, err

    return download


def failure(cli, *arguments):
    code, out, err = cli("download", *arguments or [MODEL])
    assert (code, out) == (1, "")
    return err.splitlines()[-1]


def leave_free(monkeypatch, byte_count):
    usage = shutil.disk_usage("/")._replace(free=byte_count)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def test_check_needs_only_a_hub_models_config(cli, hub):
    hub.files = {name: hub.files[name] for name in ("config.json", FIRST, SECOND)}
    code, out, err = cli("check", MODEL, "--gpu=mi325x")
    assert code == 0 and "It fits" in out, err
    assert hub.fetches == [("config.json", 0)]


def test_a_model_that_only_vllm_serves_is_checked_and_fetched(cli, hub):
    hub.files["config.json"] = b'{"model_type": "olmo2", "vocab_size": 389, "dtype": "bfloat16"}'
    assert "use --engine vllm" in failure(cli)
    code, out, _ = cli("check", MODEL, "--engine=vllm")
    assert (code, hub.starts(FIRST)) == (0, []) and "in bfloat16, on vLLM" in out
    assert "--gpu works only for engine: native" in cli("check", MODEL, "--engine=vllm", "--gpu=h200")[2]
    code, out, _ = cli("download", MODEL, "--engine=vllm")
    assert code == 0 and (Path(out.strip()) / FIRST).read_bytes() == hub.files[FIRST]


def test_a_draft_model_is_fetched_with_its_model(cli, hub, tiny, tmp_path):
    hub.files = {
        path.name: path.read_bytes() for path in write_eagle3(tiny("granite"), tmp_path / "draft").iterdir()
    }
    settings = ["--set=speculation.method=eagle3", f"--set=speculation.model={MODEL}"]
    code, _, err = cli("download", str(tiny("granite")), *settings)
    assert code == 0, err
    (weights,) = (tmp_path / "hub").glob("*/snapshots/*/model.safetensors")
    assert weights.read_bytes() == hub.files["model.safetensors"]


def test_a_download_fills_the_shared_cache_once(download, hub, tmp_path):
    folder, err = download()
    assert "100% of" in err
    assert huggingface_hub.try_to_load_from_cache(MODEL, FIRST) == str(folder / FIRST)
    hub.fetches.clear()
    (tmp_path / "deployment.yaml").write_text(f"model: {MODEL}")
    assert download("-f", tmp_path / "deployment.yaml", "--revision", hub.commit)[0] == folder
    assert hub.fetches == []


@pytest.mark.parametrize("then", [503, "whole"])
def test_a_cut_connection_is_resumed(download, hub, then):
    hub.faults[FIRST] = ["cut", then]
    download()
    assert set(hub.starts(FIRST)[1:]) == {len(hub.files[FIRST]) // 2}


def test_a_killed_download_is_resumed(download, hub, tmp_path):
    hub.faults[FIRST] = hub.faults[SECOND] = ["stall", "stall"]
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, "-m", "crossfeed.cluster.cli", "download", MODEL]
    with subprocess.Popen(command, env=os.environ | settings | {"HF_HUB_OFFLINE": "0"}) as process:
        while (
            sum(path.stat().st_size > 0 for path in tmp_path.glob(f"hub/*/blobs/{'?' * 64}.incomplete")) < 2
        ):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    download()
    assert hub.starts(FIRST)[1] > 0 and hub.starts(SECOND)[1] > 0


def test_a_file_that_arrives_damaged_is_fetched_again_once(cli, download, hub):
    hub.faults["tokenizer.json"] = ["corrupt"]
    hub.faults[FIRST] = ["corrupt", "corrupt"]
    assert f"{FIRST} does not match the hub's size and hash" in failure(cli)
    download()
    assert (hub.starts("tokenizer.json"), hub.starts(FIRST)) == ([0, 0], [0, 0, 0])


def test_files_damaged_in_the_cache_are_replaced(download, hub):
    folder, _ = download()
    (folder / FIRST).write_bytes(hub.files[FIRST][:-4] + b"oops")
    (folder / "config.json").write_bytes(b"{")
    hub.fetches.clear()
    assert f"{FIRST} is damaged" in download()[1]
    assert hub.fetches == [("config.json", 0), (FIRST, 0)]


def test_the_disk_must_hold_only_what_is_missing(cli, download, hub, monkeypatch):
    size = len(hub.files[FIRST])
    folder, _ = download()
    blob = (folder / FIRST).resolve()
    blob.with_suffix(".incomplete").write_bytes(hub.files[FIRST][:1000])
    blob.unlink()
    hub.fetches.clear()

    leave_free(monkeypatch, size - 1001)
    assert "too little disk space" in failure(cli)
    with pytest.raises(SetupError, match="too little disk space"):
        resolve_spec(Deployment(model=MODEL)).fetch()
    assert hub.fetches == []
    leave_free(monkeypatch, size - 1000)
    download()


def test_a_disk_that_fills_up_meanwhile_is_named(cli, download):
    blob = (download()[0] / FIRST).resolve()
    blob.unlink()
    blob.with_suffix(".incomplete").symlink_to("/dev/full")
    assert f"cannot store {FIRST}" in (message := failure(cli)) and "No space left" in message


@pytest.mark.parametrize(
    ("arguments", "faults", "expected"),
    [
        (["someone/else"], [], "unknown model: someone/else"),
        ([MODEL, "--revision", "v9"], [], "no revision 'v9'"),
        ([MODEL], [404], f"the hub lists {FIRST}, but does not have it"),
        ([MODEL], [403], "it is gated"),
        ([MODEL], [503] * 3, "kept for the next attempt"),
    ],
)
def test_what_the_hub_refuses_is_explained(cli, hub, arguments, faults, expected):
    hub.faults[FIRST] = list(faults)
    assert expected in failure(cli, *arguments)


def test_a_checkpoint_that_cannot_be_served_fails(cli, hub):
    config = json.loads(hub.files["config.json"])
    hub.files["config.json"] = json.dumps({"model_type": "bert"}).encode()
    assert "unsupported model" in failure(cli) and not hub.starts(FIRST)
    hub.files["config.json"] = json.dumps(config | {"num_hidden_layers": 9}).encode()
    assert "missing tensors" in failure(cli)
    del hub.files[SECOND]
    assert f"has no {SECOND}" in failure(cli)


def test_ranks_that_share_a_disk_fetch_each_file_once(hub):
    with ThreadPoolExecutor(3) as ranks:
        assert len(set(ranks.map(fetch_weights, [Location(MODEL, hub.commit)] * 3))) == 1
    assert len(hub.fetches) == len(set(hub.fetches)) == 5


@pytest.mark.parametrize("absence", ["offline", "unreachable"])
def test_serve_needs_no_hub_afterwards(cli, download, hub, monkeypatch, capsys, absence):
    folder, _ = download()
    if absence == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.stop()
    hub.requests = 0
    blueprint = resolve_spec(Deployment(model=MODEL))
    blueprint.fetch()
    (line,) = capsys.readouterr().err.splitlines()
    assert "Using the cached commit" in line
    assert (fetch_weights(blueprint.location), capsys.readouterr().err, hub.requests) == (folder, "", 0)
    assert "cannot fetch model" in failure(cli)  # without the hub, nothing can be verified


def test_a_moved_branch_is_followed_offline_only_once_it_is_whole(cli, download, hub):
    def offline_commit():
        return Path(huggingface_hub.try_to_load_from_cache(MODEL, "config.json")).parent.name

    download()
    hub.commit, hub.faults[FIRST] = "b" * 40, [404]
    hub.files[FIRST] = hub.files[FIRST][:-4] + bytes(4)
    failure(cli)
    assert offline_commit() == "a" * 40
    resolve_spec(Deployment(model=MODEL)).fetch()
    assert offline_commit() == "b" * 40
