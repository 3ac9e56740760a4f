"""Other people's clients, unmodified, against a real cluster with real weights and a key."""

import json
import os
import subprocess
from pathlib import Path

import openai
import pydantic
import pytest

from tests.support.scripted import SMOLLM, tokenizer_folder
from tests.support.serving import Server

ROOT = Path(__file__).parents[2]
KEY = "key-of-the-tests"
FACTS = [
    {"start": "The capital of France is", "endings": [" Paris", " banana"], "right": 0},
    {"start": "One, two, three, four,", "endings": [" carpet cleaner", " five"], "right": 1},
]
# Nothing may leave the machine.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="module")
def tool():
    subprocess.run([ROOT / "scripts/setup-clients"], check=True)

    def tool(name, *arguments, cwd=ROOT, **environment):
        (path,) = ROOT.glob(f"build/clients/*/bin/{name}")
        environment = {**os.environ, **OFFLINE, "no_proxy": "127.0.0.1", **environment}
        ended = subprocess.run(
            [path, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stdout[-3000:] + ended.stderr[-3000:]
        return ended.stdout

    return tool


@pytest.fixture(scope="module")
def server(tool, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "api"
    keys.write_text(KEY)
    flags = (
        "--device",
        "cpu",
        "--dtype",
        "float32",
        "--prefill",
        "1x1",
        "--decode",
        "1x1",
        "--api-key-file",
        keys,
    )
    with Server(SMOLLM, *flags, cache__max_tokens=4096, limits__max_context=1024) as server:
        server.wait_until_ready()
        yield server


@pytest.mark.timeout(900)  # it installs the tools
def test_the_public_protocol_passes_buf_lint(tool):
    tool("buf", "lint", "proto")
    assert sorted(tool("buf", "ls-files", "proto").split()) == sorted(
        str(path.relative_to(ROOT)) for path in ROOT.glob("proto/crossfeed/**/*.proto")
    )


def test_grpcurl_needs_only_reflection(tool, server):
    def grpcurl(*arguments, body=None):
        data = ["-d", json.dumps(body)] if body else []
        return tool(
            "grpcurl", "-plaintext", "-H", f"authorization: Bearer {KEY}", *data, server.address, *arguments
        )

    assert {"crossfeed.v1.InferenceService", "crossfeed.v1.AdminService"} < set(grpcurl("list").split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = {"text": FACTS[0]["start"], "sampling": {"max_tokens": 1, "temperature": 0}}
    assert (
        json.loads(grpcurl("crossfeed.v1.InferenceService/Generate", body=request))["choices"][0]["text"]
        == " Paris"
    )
    chat = {"request": {"messages": [{"role": "user", "content": "Hi"}], "sampling": {"max_tokens": 2}}}
    assert "FINISH_REASON_LENGTH" in grpcurl("crossfeed.v1.InferenceService/ChatStream", body=chat)


def test_the_openai_package_streams_and_parses(server):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)

    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, http_client=direct)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {
        "model": client.models.list().data[0].id,
        "messages": messages,
        "temperature": 0,
        "max_tokens": 24,
    }
    whole = client.chat.completions.create(**request).choices[0].message.content
    *pieces, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "Paris" in whole and "".join(piece.choices[0].delta.content or "" for piece in pieces) == whole
    assert 0 < last.usage.prompt_tokens_details.cached_tokens < last.usage.prompt_tokens
    assert client.chat.completions.parse(**request, response_format=Capital).choices[0].message.parsed.city


def test_lm_eval_scores_a_local_task(tool, server, tmp_path):
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, FACTS)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "facts.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": "right",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    model = f"model={SMOLLM},base_url={server.url}/v1/completions,tokenizer={tokenizer_folder(SMOLLM)},max_length=1024"
    tool(
        *("lm_eval", "--model", "local-completions", "--model_args", model, "--batch_size", 2),
        *("--tasks", tmp_path / "facts.yaml", "--output_path", tmp_path / "results"),
        cwd=tmp_path,
        OPENAI_API_KEY=KEY,
        HF_DATASETS_CACHE=str(tmp_path / "datasets"),
    )
    (results,) = tmp_path.glob("results/*/results_*.json")
    assert json.loads(results.read_text())["results"]["facts"]["acc,none"] == 1


def test_aiperf_measures_streamed_chat(tool, server, tmp_path):
    # Offline, it takes a tokenizer only from a cache that holds nothing but whole snapshots.
    source, cached = tokenizer_folder(SMOLLM), tmp_path / "hub" / f"models--{SMOLLM.replace('/', '--')}"
    for folder in ("refs", "snapshots"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text(source.name)
    (cached / "snapshots" / source.name).symlink_to(source)
    tool(
        *("aiperf", "profile", "--model", SMOLLM, "--url", server.url, "--api-key", KEY),
        *(
            "--endpoint-type",
            "chat",
            "--streaming",
            "--isl",
            16,
            "--osl",
            4,
            "--extra-inputs",
            "ignore_eos:true",
        ),
        *("--request-count", 4, "--concurrency", 2, "--workers-max", 1, "--use-server-token-count"),
        *(
            "--ui-type",
            "none",
            "--no-gpu-telemetry",
            "--no-server-metrics",
            "--artifact-dir",
            tmp_path / "out",
        ),
        cwd=tmp_path,
        HF_HUB_CACHE=str(tmp_path / "hub"),
    )
    report = json.loads((tmp_path / "out/profile_export_aiperf.json").read_text())
    assert (report["request_count"]["avg"], report["output_sequence_length"]["avg"]) == (4, 4)
    assert report["time_to_first_token"]["avg"] > 0
