import json

import pytest

from crossfeed.proto import admin_pb2 as pb
from tests.sdk.controller import admin, busy_status, status  # noqa: F401

STEPS = "1. start decode-1\n2. stop decode-0\n"


@pytest.fixture
def run(cli, admin, monkeypatch):  # noqa: F811
    monkeypatch.setattr("crossfeed.cluster.cli.admin._PROGRESS_SECONDS", 0.001)
    monkeypatch.setenv("CROSSFEED_ADDRESS", admin.address)
    cli.admin = admin
    return cli


@pytest.mark.parametrize(
    ("arguments", "sent"),
    [
        ("scale --prefill 0", pb.ScaleRequest(prefill_groups=0)),
        ("scale --decode 2 --prefill 1", pb.ScaleRequest(prefill_groups=1, decode_groups=2)),
        ("drain decode-0 --shrink", pb.DrainRequest(group="decode-0", shrink=True)),
        ("switch decode-0 prefill", pb.SwitchRequest(group="decode-0", role="prefill")),
        ("apply -f new.yaml", pb.ApplyRequest(deployment="model: m\n", file_name="new.yaml")),
        (
            "apply -f new.yaml --in-place",
            pb.ApplyRequest(deployment="model: m\n", file_name="new.yaml", in_place=True),
        ),
    ],
)
def test_a_change_prints_its_plan_and_follows_it(run, arguments, sent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.yaml").write_text("model: m\n")
    run.admin.statuses = [status(starting=True), status(starting=True), status()]
    code, out, err = run(*arguments.split())
    assert (code, run.admin.changes) == (0, [sent])
    assert out.startswith(STEPS + "Done in ") and "0 prefill and 2 decode" in out
    assert err.count("decode-1 is starting (loading)") == 1

    assert run(*arguments.split(), "--dry-run")[1] == STEPS + "This was a dry run: nothing has changed.\n"
    assert run.admin.changes[1].dry_run


def test_a_change_that_does_not_end_well(run):
    run.admin.statuses = [status(starting=True)]
    assert run("drain", "g", "--no-wait")[:2] == (
        0,
        STEPS + "Change 3 is under way. `crossfeed status` shows how far it is.\n",
    )
    code, _, err = run("drain", "g", "--timeout=200ms")
    assert code == 1 and "still going on: decode-1 is starting" in err
    run.admin.statuses = [status(reverted="no such weights")]
    assert run("drain", "g") == (1, STEPS, "error: the change was reverted: no such weights\n")
    run.admin.statuses = [status(settled=False, blocked="no shard")]
    assert run("drain", "g") == (1, STEPS, "error: no group is being started: no shard\n")
    run.admin.plan = pb.Plan()
    assert run("drain", "g") == (0, "Nothing to do.\n", "")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("scale", "--prefill, --decode or both"),
        ("scale --decode 99999999999", "a number of groups"),
        ("trace g -o .", "is a directory"),
        ("drain g --timeout 5", "needs a unit"),
        ("apply -f absent.yaml", "cannot read absent.yaml"),
        ("drain g --admin-key-file absent", "cannot read absent"),
        ("drain g --admin-key-file /dev/null", "has no key"),
        ("drain g --tls-ca /dev/null", "not a PEM file"),
        ("drain g --tls-cert client.pem", "both the client's certificate and its key"),
        ("drain g --address http://127.0.0.1:8000", "HOST:PORT"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(run, arguments, expected):
    code, out, err = run(*arguments.split())
    assert (bool(code), out, err.count("\n"), run.admin.changes) == (True, "", 1, [])
    assert expected in err


def test_status_shows_every_part(run):
    run.admin.statuses = [busy_status()]
    out = run("status")[1]
    for expected in (
        "Working towards 1 prefill and 3 decode",
        "prefill-1 (prefill): starting: [loading]",
        "tensor parallel 2; all-to-all: torch; CUDA graphs up to 144 tokens, so prompts that do not fit go to",
        "the busiest rank has 1.40x",
        "decode-0 (decode): ready, with a straggler",
        "250ms",
        "prefill-0 -> decode-0: 250.0 MB/s (slow)",
        "slo policy wants 2 prefill and 3 decode group(s): the queue grows",
        "grow, to 3 decode group(s): pages ran out",
        "Failures (4 in all)\n prefill-0: rank 1 died",
        "Warnings\n a link is slow\n the target cannot be met",
    ):
        assert expected in out
    whole = json.loads(run("status", "--json")[1])
    assert whole["groups"][0]["expert_load"] == [{"tokens": [1, 9]}, {"tokens": [5, 5]}]
    assert whole["autoscaling"]["decision_counts"] == {"grow": 5}


def test_a_model_that_the_only_deployment_does_not_serve_changes_nothing(run):
    code, _, err = run("scale", "--decode=1", "--model=other")
    assert (code, run.admin.changes) == (1, []) and "does not serve 'other'" in err
