import pytest

import crossfeed
from crossfeed.proto import admin_pb2 as pb
from tests.sdk.controller import busy_status, status

PLAN = crossfeed.Plan(["start decode-1", "stop decode-0"], 3)


def test_each_change_is_sent_and_gives_its_plan(connect, admin, tmp_path):
    client, file = connect(admin.address), tmp_path / "new.yaml"
    file.write_text("model: é", encoding="utf-8")
    plans = [
        client.scale(prefill=0),
        client.drain("g", shrink=True),
        client.switch("g", "decode"),
        client.apply(file),
    ]
    assert plans == [PLAN] * 4
    assert client.apply("model: m", dry_run=True).change == 0
    assert admin.changes == [
        pb.ScaleRequest(prefill_groups=0),
        pb.DrainRequest(group="g", shrink=True),
        pb.SwitchRequest(group="g", role="decode"),
        pb.ApplyRequest(deployment="model: é", file_name=str(file)),
        pb.ApplyRequest(deployment="model: m", file_name="the deployment", dry_run=True),
    ]
    assert client.profile() == "{}"


def test_a_plan_is_settled_only_by_a_current_status(connect, admin):
    stale = [status(change=2, reverted="an older change"), status(starting=True), status(connected=False)]
    admin.statuses = [*stale, status(decode_groups=7)]
    assert connect(admin.address).wait_until_settled(PLAN, 60).controller.decode_groups == 7


@pytest.mark.parametrize("newest", [4, 5])
def test_a_plan_that_was_rolled_back_with_a_later_change_does_not_settle(connect, admin, newest):
    client = connect(admin.address)
    admin.statuses = [
        status(change=newest, rollback={"first_change": 3, "last_change": 4, "cause": "no shard"})
    ]
    with pytest.raises(crossfeed.ChangeRevertedError, match="no shard"):
        client.wait_until_settled(PLAN)
    assert client.wait_until_settled(crossfeed.Plan(PLAN.steps, 2)).controller.settled


def test_waiting_says_why_it_ended_badly(connect, admin, closed_address):
    client = connect(admin.address)
    admin.statuses = [status(starting=True), status(reverted="decode-1 failed")]
    with pytest.raises(crossfeed.ChangeRevertedError, match="decode-1 failed"):
        client.wait_until_settled(PLAN)
    with pytest.raises(crossfeed.InvalidRequestError, match="dry run"):
        client.wait_until_settled(client.scale(decode=1, dry_run=True))
    admin.statuses = [status(starting=True)]
    with pytest.raises(crossfeed.DeadlineExceededError, match=r"decode-1 is starting \(loading\)"):
        client.wait_until_settled(PLAN, 0.5)
    with pytest.raises(crossfeed.DeadlineExceededError, match="nothing answers"):
        connect(closed_address).wait_until_ready(0.05)


def test_the_status_is_plain_data(connect, admin):
    admin.statuses = [pb.GetStatusResponse(), pb.GetStatusResponse(), busy_status()]
    client = connect(admin.address)
    assert client.status().autoscaling is None
    ready = client.wait_until_ready()
    assert ready.links == [crossfeed.LinkStatus("prefill-0", "decode-0", 2.5e8, True)]
    assert ready.groups[0].expert_load[0] == crossfeed.ExpertLoad([1, 9])
    assert (ready.autoscaling.decisions[0].action, ready.autoscaling.decision_counts) == ("grow", {"grow": 5})
