import pydantic
import pytest

from crossfeed.cluster.deployment import Deployment, GroupLayout, load_deployment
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
        ("engine: vllm", "line 2: engine: vllm is not supported by this release"),
        ("dtype: float16", "dtype: should be 'auto', 'float32' or 'bfloat16', not 'float16'"),
        ("decode: {tensor_parallel: 2}", "decode.ranks: must be a multiple of tensor_parallel"),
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
        ({"assignments": ["speculation.method=mtp"]}, "speculation: this section is not supported"),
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
