import json
from datetime import datetime
from pathlib import Path

import jsonschema
import pydantic
import pytest
import yaml

from crossfeed.cluster.deployment import Deployment, GroupLayout, load_deployment, parse_deployment
from crossfeed.cluster.deployment.fields import parse_bandwidth
from crossfeed.cluster.deployment.json_schema import json_schema
from crossfeed.core.errors import SetupError

SAMPLE = """\
version: 1
model: org/módel   # a comment
revision: 0123
served_names: [short, long]
limits: {max_context: 4096, max_running: null, memory_fraction: 0.5}
cache:
  page_size: 16
  prefix_caching: no
prefill: &layout {groups: 1, ranks: 2}
decode:
  <<: *layout
  groups: 3
router:
"""
SCALING = """\
model: m
autoscaling:
  policy: slo
  targets: {ttft_p95: 2s, itl_p95: 50ms}
  prefill: {min: 1, max: 8}
  decode: {min: 0, max: 8}
  timezone: Europe/Berlin
  schedule:
    - {start: "22:00", end: "06:30", days: [Friday], decode: 3}
"""


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "d.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def refusal(*args, **flags):
    with pytest.raises(SetupError) as caught:
        load_deployment(*args, **flags)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_model_alone_gives_one_rank_per_role():
    deployment = load_deployment(model="m")
    assert deployment == Deployment(model="m")
    assert deployment.prefill == deployment.decode == GroupLayout(groups=1, ranks=1)
    with pytest.raises(pydantic.ValidationError):
        deployment.decode.ranks = 2


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        f"---\n{SAMPLE}---\n",
        SAMPLE.replace("cache:", "Cache:").replace("4096", '"4096"') + "device: AUTO",
    ],
    ids=["plain", "bom-crlf", "utf-16", "markers", "case-and-quotes"],
)
def test_a_file_reads_the_same_however_it_was_saved(write, content):
    assert load_deployment(write(content)) == Deployment(
        model="org/módel",
        revision="0123",
        served_names=("short", "long"),
        limits={"max_context": 4096, "memory_fraction": 0.5},
        cache={"page_size": 16, "prefix_caching": False},
        prefill={"groups": 1, "ranks": 2},
        decode={"groups": 3, "ranks": 2},
    )


def test_flags_beat_set_which_beats_the_file(write):
    assignments = ["cache.page_size=8", "dtype=bfloat16", "limits={max_context: null}", "served_names=[x]"]
    deployment = load_deployment(
        write(SAMPLE), assignments, model="m", dtype="float32", prefill="0", decode="2x4"
    )
    assert (deployment.model, deployment.dtype, deployment.served_names) == ("m", "float32", ("x",))
    assert (deployment.cache.page_size, deployment.cache.prefix_caching) == (8, False)
    assert (deployment.limits.max_context, deployment.limits.memory_fraction) == (None, 0.5)
    assert (deployment.prefill.groups, deployment.decode.groups, deployment.decode.ranks) == (0, 2, 4)


def test_a_deployment_survives_json(write):
    deployment = load_deployment(write(SAMPLE))
    assert Deployment.model_validate_json(deployment.model_dump_json()) == deployment


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("decode:\n  rank: 2", "line 3: decode.rank: unknown key; did you mean decode.ranks?"),
        ("max_context: 9", "line 2: max_context: unknown key; did you mean limits.max_context?"),
        ("cache: {zzz: 1}", "the keys here are page_size, max_tokens, prefix_caching"),
        ("dtype: auto\ndtype: auto", "line 3: dtype: repeated key"),
        ("version: 2", "line 2: version: this release reads version 1, not 2"),
        ("version: 2\nnovelty: 1", "line 2: version: this release reads version 1, not 2"),
        ("engine_args: {seed: 1}", "line 2: engine_args: needs engine: vllm"),
        ("cache: {host_memory: 64}", "cache.host_memory: 64 needs a unit, such as 64 GiB"),
        ("cache: {host_memory: -1GB}", "cache.host_memory: should be a size"),
        ("cache: {host_memory: 1e999GB}", "cache.host_memory: should be a size"),
        ("cache: {host_memory: 1GB}\nengine: vllm", "line 2: cache.host_memory: needs engine: native"),
        ("router: {peer_pull: auto}\nengine: vllm", "line 2: router.peer_pull: needs engine: native"),
        ("cache: {host_memory: 1GB, prefix_caching: false}", "needs cache.prefix_caching: true"),
        ("dtype: float16", "dtype: should be 'auto', 'float32' or 'bfloat16', not 'float16'"),
        ("decode: {tensor_parallel: 2}", "decode.ranks: must be a multiple of tensor_parallel"),
        ("prefill: {ranks: 3, context_parallel: 2}", "pipeline_parallel x context_parallel (2), not 3"),
        ("decode: {ranks: 2, context_parallel: 2}", "line 2: decode.context_parallel: is for prefill only"),
        (
            "engine: vllm\nprefill: {ranks: 2, context_parallel: 2}",
            "line 3: prefill.context_parallel: needs engine: native",
        ),
        (
            "speculation: {method: eagle3, model: d}\nprefill: {ranks: 2, context_parallel: 2}",
            "prefill.context_parallel: cannot be used with speculation.method: eagle3",
        ),
        ("decode:\n  groups: 0", "line 3: decode.groups: must be at least 1"),
        ("decode: {ranks: true}", "decode.ranks: should be a valid integer, not 'true'"),
        ("decode: {ranks: }", "decode.ranks: should be a valid integer, not null"),
        ("decode: 1x2", "line 2: decode must be a mapping of groups, ranks"),
        ("cache: {page_size: 24}", "cache.page_size: must be a power of two"),
        ("cache: {page_size: 512}", "cache.page_size: must be a power of two"),
        ("limits: {memory_fraction: nan}", "limits.memory_fraction: should be a finite number"),
        ("limits: {max_running: 0}", "limits.max_running: should be greater than 0"),
        ("served_names: one", "served_names: should be a list"),
        ("served_names: [a, ~]", "served_names: should be a valid string, not null"),
        ("device: {a: b}", "device: expected a plain value, not a list or mapping"),
        (
            "prefill: {groups: 0}\nrouter: {remote_prefill: always}",
            "line 3: router.remote_prefill: always needs",
        ),
        ("decode:\n\tranks: 2", "line 3: not valid YAML"),
        ("dtype:\xa0auto\ndevice: cpu", "no-break spaces"),
        ("autoscaling:\n  targets: {ttft_p95: 2}", "line 3: autoscaling.targets.ttft_p95: 2 needs a unit"),
        ("autoscaling:\n  targets: {ttft_p95: 2 parsecs}", "should be a duration, such as 50ms"),
        ("autoscaling:\n  targets: {ttft_p95: -2s}", "should be a duration"),
        ("autoscaling:\n  targets: {ttft_p95: 0s}", "should be greater than 0"),
        ("autoscaling:\n  targets: {ttft: 2s}", "did you mean autoscaling.targets.ttft_p95?"),
        (
            "autoscaling:\n  decode:\n    max: 2\n    min: 3",
            "line 5: autoscaling.decode.min: 3 is above max (2)",
        ),
        ("autoscaling: {policy: slo}", "line 2: autoscaling.policy: slo needs targets"),
        ("autoscaling: {policy: target, max_gpus: 1}", "autoscaling.max_gpus: is 1, but the minimums need 2"),
        ("autoscaling: {decode: {max: 0}}", "autoscaling.decode.max: must be at least 1"),
        ("autoscaling: {timezone: Mars/Tharsis}", "no time zone 'Mars/Tharsis'"),
        (
            "autoscaling:\n  schedule:\n  - {start: 8, end: 9pm}",
            "line 4: autoscaling.schedule[0].start: should be a time",
        ),
        ("autoscaling:\n  schedule:\n  - start: 8am", "line 4: autoscaling.schedule[0].end: is required"),
        ("autoscaling:\n  schedule: {start: 8am}", "line 3: autoscaling.schedule must be a list"),
        (
            "decode: {groups: 0}\nautoscaling: {policy: target, dry_run: true}",
            "line 2: decode.groups: must be",
        ),
        ("---\nmodel: n", "line 3: a second document"),
        ("decode: &a {<<: *a}", "includes itself"),
    ],
)
def test_a_mistake_in_a_file_is_located_and_explained(write, rest, expected):
    path = write(f"model: m\n{rest}\n")
    message = refusal(path)
    assert message.startswith(str(path))
    assert expected in message


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"assignments": ["decode.rank=2"]}, "--set decode.rank=2: decode.rank: unknown key; did you mean"),
        ({"assignments": ["decode.ranks"]}, "expected KEY=VALUE"),
        ({"assignments": ["decode.ranks="]}, "the value is missing"),
        ({"assignments": ["served_names=[a"]}, "not valid YAML"),
        (
            {"assignments": ["speculation.tokens=0"]},
            "speculation.tokens: should be greater than or equal to 1",
        ),
        (
            {"assignments": ["speculation.method=ngram", "engine=vllm"]},
            "speculation.method: needs engine: native",
        ),
        ({"assignments": ["speculation.method=eagle3"]}, "eagle3 needs speculation.model"),
        ({"assignments": ["speculation.method=dflash"]}, "dflash needs speculation.model"),
        ({"assignments": ["speculation.model=d"]}, "speculation.model: needs speculation.method: eagle3"),
        (
            {"assignments": ["speculation.method=mtp", "decode.pipeline_parallel=2"], "decode": "1x2"},
            "decode.pipeline_parallel: cannot be used with speculation.method: mtp",
        ),
        ({"prefill": "2"}, "--prefill 2: expected GROUPSxRANKS"),
        ({"decode": "0"}, "--decode 0: decode.groups: must be at least 1"),
        ({"decode": "1x0"}, "--decode 1x0: decode.ranks: should be greater than 0"),
        ({"device": "tpu"}, "--device tpu: device: should be 'auto', 'cpu' or 'cuda'"),
    ],
)
def test_a_mistake_on_the_command_line_names_its_flag(arguments, expected):
    assert expected in refusal(model="m", **arguments)


def test_unusable_files_are_named(write, tmp_path):
    assert "cannot read" in refusal(tmp_path / "absent.yaml")
    assert "line 2: not UTF-8" in refusal(write("model: m\n# café\n".encode("latin-1")))
    assert "no model" in refusal(write("# nothing\n"))


@pytest.mark.parametrize("written", ["2s", "2000ms", "2 s", "2.0S", "2 seconds", "1s 1000ms", "2e3 ms"])
def test_a_duration_may_be_spelt_in_many_ways(written):
    assert parse_deployment(SCALING.replace("2s", written), "d") == parse_deployment(SCALING, "d")
    assert parse_deployment(SCALING, "d").autoscaling.targets.ttft_p95 == 2


@pytest.mark.parametrize("written", ["1.5 GiB", "1.5Gi", "1536mib", "1610.612736 MB", "1610612736 B"])
def test_a_size_may_be_spelt_in_many_ways(written):
    deployment = parse_deployment(f"model: m\ncache: {{host_memory: {written}}}", "d")
    assert deployment.cache.host_memory == 3 * 2**29
    assert parse_deployment(deployment.model_dump_json(), "d") == deployment


def test_a_bandwidth_tells_bits_from_bytes():
    assert [parse_bandwidth(text) for text in ("1 GB/s", "8Gbit/s", "1 MiB/s")] == [1e9, 1e9, 2**20]
    with pytest.raises(ValueError, match="bytes or bits"):
        parse_bandwidth("1 gb/s")


def test_json_may_escape_any_character_and_write_the_version_as_a_float():
    values = {"version": 1.0, "model": "m🙂", "engine": "vllm", "engine_args": {"note": "é🙂"}}
    assert parse_deployment(json.dumps(values), "d") == Deployment(**values)


def test_a_whole_deployment_loads_as_programs_write_it():
    deployment = parse_deployment(SCALING + "decode: {groups: 0}", "d")
    values = deployment.model_dump(mode="json")
    for text in (json.dumps(values, indent="\t"), deployment.model_dump_json(), yaml.safe_dump(values)):
        assert parse_deployment(text, "d") == deployment
    assert Deployment.model_validate_json(deployment.model_dump_json()) == deployment


@pytest.mark.parametrize(
    ("moment", "groups"),
    [("01T20:59", 0), ("01T21:00", 3), ("02T05:29", 3), ("02T05:30", 0), ("02T21:00", 0), ("01T03:00", 0)],
)
def test_a_scheduled_night_belongs_to_the_day_on_which_it_starts(moment, groups):
    seconds = datetime.fromisoformat(f"2027-01-{moment}Z").timestamp()  # the first is a Friday
    assert parse_deployment(SCALING, "d").autoscaling.scheduled_minimum("decode", seconds) == groups


def test_the_published_schema_is_current():
    published = Path(__file__).parents[3] / "docs" / "deployment.schema.json"
    assert json.loads(published.read_text()) == json_schema(), "run scripts/generate-schema"


def test_the_schema_takes_what_the_loader_takes():
    jsonschema.Draft7Validator.check_schema(json_schema())
    validator = jsonschema.Draft7Validator(json_schema())
    validator.validate(yaml.safe_load(SCALING + "router:"))
    validator.validate(parse_deployment(SCALING, "d").model_dump(mode="json"))
    with_cp = {"ranks": 2, "context_parallel": 2}
    assert validator.is_valid({"prefill": with_cp}) and not validator.is_valid({"decode": with_cp})
    for right, wrong in (("2s", "2"), ("policy", "police"), ("slo", "fast"), ("min: 1", "min: -1")):
        assert not validator.is_valid(yaml.safe_load(SCALING.replace(right, wrong)))
