import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter
from safetensors.torch import load, load_file, save

from crossfeed.cluster.deployment import Deployment, load_deployment
from crossfeed.cluster.planning.native_spec import resolve_spec
from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint import Location, fetch_weights
from crossfeed.models.checkpoint import download as downloader
from tests.support.drafts import with_prediction_layer, write_eagle3
from tests.support.hub import MODEL, FakeHub

FIRST, SECOND = "model-1.safetensors", "model-2.safetensors"
CHUNK = 1024  # the client writes whole chunks, of 10 MiB by default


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
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", CHUNK)
    for module in (_http, file_download, downloader):
        monkeypatch.setattr(module, "time", Mock(wraps=time, sleep=hub.sleep))
    earlier = set(threading.enumerate())
    yield hub
    hub.stop()
    for thread in (
        set(threading.enumerate()) - earlier
    ):  # they outlive a failure, and must not outlive the patches
        if thread.name.endswith("(worker)"):
            thread.join()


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


def test_check_fetches_a_hub_models_headers_but_no_weights(cli, hub):
    del hub.files["tokenizer.json"]
    code, out, err = cli("check", MODEL, "--gpu=mi325x")
    assert code == 0 and "It fits" in out, err
    assert hub.fetches == [("model.safetensors.index.json", 0), ("config.json", 0)]
    assert hub.range_bytes == sum(8 + int.from_bytes(hub.files[n][:8], "little") for n in (FIRST, SECOND))
    hub.stop()
    code, _, err = cli("check", MODEL)
    assert code == 0 and "The tensors were not checked" in err


def refusals(cli, hub, *settings, model=MODEL):
    """What `check`, `download` and the start of `serve` say. None of them may fetch a shard."""
    messages = []
    for command in ("check", "download"):
        code, _, err = cli(command, model, *(f"--set={setting}" for setting in settings))
        assert code == 1
        messages.append(err)
    with pytest.raises(SetupError) as refusal:
        resolve_spec(load_deployment(None, settings, model=model)).fetch()
    assert not [name for name, _ in hub.fetches if name.endswith(".safetensors")]
    return [*messages, str(refusal.value)]


@pytest.mark.parametrize(
    ("file", "stated", "cause"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo = 'W4A8_AWQ'"),
        ("quantize_config.json", {"bits": 3}, "bits = 3"),
        ("config.json", {"compression_config": {"format": "marlin-24"}}, "format = 'marlin-24'"),
        ("config.json", {"quantization_config": {"quant_algo": "NVFP4_AWQ"}}, "quant_algo = 'NVFP4_AWQ'"),
        ("config.json", {"quantization": {"bits": 4}}, "quant_method = 'mlx'"),
    ],
)
def test_another_quantization_is_refused_before_its_weights_are_fetched(cli, hub, file, stated, cause):
    hub.files[file] = json.dumps(json.loads(hub.files.get(file, "{}")) | stated).encode()
    assert all(cause in message and "--engine vllm" in message for message in refusals(cli, hub))


def test_a_quantization_that_only_the_headers_show_is_refused_as_early(cli, hub):
    hub.files[SECOND] = save({name: tensor.byte() for name, tensor in load(hub.files[SECOND]).items()})
    assert all("stored as U8" in message and "--engine vllm" in message for message in refusals(cli, hub))


def test_mtp_without_its_layer_is_refused_as_early(cli, hub, tiny):
    hub.files = {path.name: path.read_bytes() for path in tiny("deepseek_v3").iterdir()}
    config = json.loads(hub.files["config.json"]) | {"num_nextn_predict_layers": 1}
    hub.files["config.json"] = json.dumps(config).encode()
    assert all("were left out" in message for message in refusals(cli, hub, "speculation.method=mtp"))


def test_auto_reads_a_single_shards_header_to_find_the_drafter(hub, tiny, tmp_path):
    folder = with_prediction_layer(tiny("deepseek_v3"), tmp_path / "mtp")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    spec = resolve_spec(Deployment(model=MODEL, speculation={"method": "auto"}))
    assert spec.checkpoint.speculation.method == "mtp"
    assert not [name for name, _ in hub.fetches if name.endswith(".safetensors")]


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


def test_a_draft_model_that_lacks_a_tensor_is_refused_before_its_weights_are_fetched(
    cli, hub, tiny, tmp_path
):
    draft = write_eagle3(tiny("granite"), tmp_path / "draft")
    hub.files = {path.name: path.read_bytes() for path in draft.iterdir()}
    tensors = load(hub.files["model.safetensors"])
    del tensors["fc.weight"]
    hub.files["model.safetensors"] = save(tensors)
    settings = "speculation.method=eagle3", f"speculation.model={MODEL}"
    for message in refusals(cli, hub, *settings, model=str(tiny("granite"))):
        assert "speculation.model: the checkpoint is missing" in message and "fc.weight" in message


def test_a_model_is_refused_before_its_draft_model_is_fetched(cli, hub, tiny, tmp_path):
    model = shutil.copytree(tiny("granite"), tmp_path / "model")
    hub.files = {path.name: path.read_bytes() for path in write_eagle3(model, tmp_path / "draft").iterdir()}
    (model / "model.safetensors").write_bytes(
        save(dict([*load_file(model / "model.safetensors").items()][1:]))
    )
    settings = "speculation.method=eagle3", f"speculation.model={MODEL}"
    assert all("is missing" in message for message in refusals(cli, hub, *settings, model=str(model)))


def test_a_download_fills_the_shared_cache_once(download, hub, tmp_path):
    folder, err = download()
    assert "100% of" in err and err.count("% of") > 2  # within the files too
    assert huggingface_hub.try_to_load_from_cache(MODEL, FIRST) == str(folder / FIRST)
    hub.fetches.clear()
    (tmp_path / "deployment.yaml").write_text(f"model: {MODEL}")
    assert download("-f", tmp_path / "deployment.yaml", "--revision", hub.commit)[0] == folder
    assert hub.fetches == []


def test_a_cache_that_is_already_filled_is_used(download, hub, published, tmp_path):
    """In the layout that release 0.1.0 wrote, with a file that it had not finished."""
    root = tmp_path / "hub" / "models--someone--tiny"
    for folder in ("blobs", f"snapshots/{hub.commit}", "refs"):
        (root / folder).mkdir(parents=True)
    (root / "refs/main").write_text(hub.commit)
    for name, content in published.items():
        git_blob = b"blob %d\0" % len(content) + content
        digest = (hashlib.sha256(content) if name in (FIRST, SECOND) else hashlib.sha1(git_blob)).hexdigest()
        if name == SECOND:
            (root / "blobs" / f"{digest}.incomplete").write_bytes(content[:1000])
        else:
            (root / "blobs" / digest).write_bytes(content)
            (root / "snapshots" / hub.commit / name).symlink_to(f"../../blobs/{digest}")
    download()
    assert hub.fetches == [(SECOND, 0)]
    assert not list(root.rglob("*.incomplete"))


@pytest.mark.parametrize("kind", ["revision", "tree", "HEAD", "GET"])
def test_a_rate_limit_is_waited_out(download, hub, kind):
    hub.rate_limits[kind] = 300
    assert "Rate limited. Waiting 301.0s" in download()[1]


def test_a_rate_limit_that_never_ends_is_named(cli, hub, monkeypatch):
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    for kind in ("GET", "HEAD", "tree", "revision"):
        hub.rate_limits[kind] = 300
        assert "429 Too Many Requests" in failure(cli)


def test_xet_reports_each_byte_of_a_file_once():
    reported = []
    hook = downloader._tqdm_class(reported.append)
    with XetDownloadProgressReporter(reconstruction_desc="", total=100, log_level=0, tqdm_class=hook) as xet:
        for written, transferred in ((40, 30), (100, 70)):
            counts = {"total_bytes_completed": written, "total_transfer_bytes_completed": transferred}
            rates = {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1}
            xet.update_progress(SimpleNamespace(total_bytes=100, **counts, **rates))
    assert reported == [40, 100]


@pytest.mark.parametrize("then", [429, "whole"])
def test_a_cut_connection_is_resumed(download, hub, then):
    hub.faults[FIRST] = ["cut", then]
    download()
    assert set(hub.starts(FIRST)[1:]) == {len(hub.files[FIRST]) // 2 // CHUNK * CHUNK}


def test_a_server_error_is_retried(download, hub):
    hub.faults[FIRST] = ["cut", 503, 500]
    download()
    assert len(hub.starts(FIRST)) == 4


def test_a_killed_download_keeps_its_whole_files_and_leaks_no_partial_one(download, hub, tmp_path):
    hub.faults[FIRST] = ["stall"]
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, "-m", "crossfeed.cluster.cli", "download", MODEL]
    with subprocess.Popen(command, env=os.environ | settings | {"HF_HUB_OFFLINE": "0"}) as process:
        while not (hub.starts(FIRST) and any(tmp_path.glob(f"hub/*/snapshots/*/{SECOND}"))):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert any(tmp_path.rglob("*.incomplete"))
    download()
    assert (hub.starts(FIRST), hub.starts(SECOND)) == ([0, 0], [0])
    assert not any(tmp_path.rglob("*.incomplete"))


def test_a_file_that_arrives_damaged_is_fetched_again_once(cli, download, hub):
    hub.faults["tokenizer.json"] = ["corrupt"]
    hub.faults[FIRST] = ["corrupt", "corrupt"]
    assert f"{FIRST} does not match the hub's size and hash" in failure(cli)
    assert huggingface_hub.try_to_load_from_cache(MODEL, FIRST) is None  # where a rank would load it
    download()
    assert (hub.starts("tokenizer.json"), hub.starts(FIRST)) == ([0, 0], [0, 0, 0])


def test_files_damaged_in_the_cache_are_replaced(download, hub):
    folder, _ = download()
    (folder / FIRST).write_bytes(hub.files[FIRST][:-4] + b"oops")
    (folder / "config.json").write_bytes(b"{")
    hub.fetches.clear()
    assert f"{FIRST} is damaged" in download()[1]
    assert hub.fetches == [("config.json", 0), (FIRST, 0)]


@pytest.mark.filterwarnings(
    "ignore:Not enough free disk space"
)  # `leave_free` stays fixed as files are removed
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


def test_a_disk_that_fills_up_meanwhile_is_named(cli, download, monkeypatch):
    (download()[0] / FIRST).resolve().unlink()
    http_get = file_download.http_get
    with Path("/dev/full").open("wb", buffering=0) as full:
        monkeypatch.setattr(
            file_download, "http_get", lambda url, _, **options: http_get(url, full, **options)
        )
        assert f"cannot store {FIRST}" in (message := failure(cli)) and "No space left" in message


@pytest.mark.parametrize(
    ("arguments", "faults", "expected"),
    [
        (["someone/else"], [], "unknown model: someone/else"),
        ([MODEL, "--revision", "v9"], [], "no revision 'v9'"),
        ([MODEL], [404], f"the hub lists {FIRST}, but does not have it"),
        ([MODEL], [403], "it is gated"),
        ([MODEL], [503] * 5, f"the hub did not supply {FIRST} (Server error '503"),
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


@pytest.mark.parametrize("absence", ["offline", "unreachable", "rate-limited"])
def test_serve_needs_no_hub_afterwards(cli, download, hub, monkeypatch, capsys, absence):
    folder, _ = download()
    if absence == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif absence == "unreachable":
        hub.stop()
    else:
        hub.rate_limits["revision"] = 300
    hub.requests = 0
    spec = resolve_spec(Deployment(model=MODEL))
    spec.fetch()
    (line,) = capsys.readouterr().err.splitlines()
    assert "Using the cached commit" in line
    assert (fetch_weights(spec.location), capsys.readouterr().err) == (folder, "")
    if absence == "rate-limited":
        assert (hub.requests, hub.rate_limits) == (1, {"revision": 300})  # it did not wait
    else:
        assert hub.requests == 0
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


def test_a_quantization_config_beside_the_models_is_fetched(hub, cli):
    hub.files["hf_quant_config.json"] = b"{}"
    code, out, err = cli("download", MODEL)
    assert code == 0, err
    assert Path(out.strip(), "hf_quant_config.json").read_text() == "{}"


def test_a_model_without_a_config_is_named(cli, hub):
    del hub.files["config.json"]
    assert f"{MODEL} has no config.json on the hub" in failure(cli)
