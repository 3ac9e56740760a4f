"""What the control loop does with the group manager's launched and failed groups. No rank runs here."""

import asyncio
from itertools import count
from unittest.mock import AsyncMock, Mock

import pytest

from crossfeed.cluster.autoscaler.spill import NO_SPILL
from crossfeed.cluster.controller import control_loop
from crossfeed.cluster.controller.control_loop import Controller
from crossfeed.cluster.controller.groups import placement, startup
from crossfeed.cluster.controller.groups.group import Group, GroupRecord, RankRecord
from crossfeed.cluster.controller.groups.startup import GroupStartup
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.failures import GroupFailure, Outlook
from crossfeed.cluster.controller.store import PersistedState
from crossfeed.cluster.router.dispatch.view import read_groups, read_settings
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.heartbeat import Heartbeat, StepCost
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.models.checkpoint.download import HubUnavailableError
from crossfeed.workers.rank import RANK_PROTOCOL
from crossfeed.workers.worker import StartProgress
from tests.cluster.controller.test_supervision import release


def starting(desired, store):
    controller = Controller(
        "test", Mock(files_of=lambda releases: {}), store, PersistedState(desired=desired, started_with="")
    )
    record = GroupRecord(name="decode-0", release=desired.release, built_for="decode", role="decode")
    group = Group(record, "test")
    group.destroy, controller.manager.start = Mock(), Mock()
    controller.manager.groups[group.name], controller.manager._tasks[group.name] = group, Mock()
    return controller, group


@pytest.mark.parametrize(("fails", "state"), [(False, GroupState.READY), (True, GroupState.FAILED)])
def test_a_launched_group_is_ready_only_once_it_is_persisted(fails, state):
    async def run():
        saving, saved = asyncio.Event(), asyncio.Event()

        async def save(state):
            saving.set()
            await saved.wait()

        controller, group = starting(DesiredState.first(release()), Mock(save=save))
        admitting = asyncio.create_task(controller._admit_launched_groups())
        controller.manager.launched.put_nowait(group)
        await saving.wait()
        assert group.record.state is GroupState.STARTING
        if fails:
            controller.manager._fail(group, GroupFailure("broken"))
        saved.set()
        await asyncio.sleep(0)
        assert group.record.state is state and not admitting.done()

    asyncio.run(run())


def test_a_rollouts_failed_group_rolls_it_back_at_the_next_step():
    async def run():
        old = DesiredState.first(release())
        rollout = old.applied(release(commit="b", rollout={"max_failures": 1}))
        controller, group = starting(rollout, AsyncMock())
        controller.manager._fail(group, GroupFailure("broken"))
        assert controller.manager.changed.is_set()
        controller.step()
        assert (controller.desired.release, controller.desired.reverted) == (old.release, "broken")
        assert controller.manager.deployment == old.release.deployment
        rollback = controller.publisher.view.status.controller.rollback
        assert (rollback.first_change, rollback.last_change, rollback.cause) == (2, 2, "broken")

    asyncio.run(run())


@pytest.mark.parametrize(("backlog", "published"), [(None, NO_SPILL), (500, 500)])
def test_routers_learn_the_slo_policys_prefill_backlog_and_of_ring_buffers(backlog, published):
    async def run():
        policy = {"policy": "slo", "targets": {"itl_p95": "50ms"}}
        plain = release(autoscaling=policy, router={"max_prefill_backlog": backlog})
        ringed = plain.model_copy(update={"facts": plain.facts.model_copy(update={"has_ring_buffers": True})})
        controller, _ = starting(DesiredState.first(ringed), AsyncMock())
        controller.step()
        assert read_settings(controller.publisher.view).spill_tokens == published
        assert read_groups(controller.publisher.view)[0].has_ring_buffers

    asyncio.run(run())


def test_groups_of_an_older_release_are_replaced_and_not_counted_as_failed(monkeypatch):
    monkeypatch.setattr(placement, "reserved_names", lambda prefix: ["test/old", "test/new"])
    monkeypatch.setattr(placement, "release", Mock())
    serving = {
        "release": release(),
        "built_for": "decode",
        "role": "decode",
        "state": "ready",
        "launched": True,
    }

    async def run():
        state = PersistedState(desired=DesiredState.first(release()), started_with="")
        manager = Controller("test", Mock(), Mock(), state).manager
        manager._add = lambda group, startup: (manager.groups.update({group.name: group}), startup.close())
        await manager.adopt(
            [
                GroupRecord(name="old", **serving),
                GroupRecord(name="new", rank_protocol=RANK_PROTOCOL, **serving),
            ]
        )
        assert (list(manager.groups), manager.failures.count) == (["new"], 0)
        placement.release.assert_called_once_with("test/old")

    asyncio.run(run())


@pytest.mark.parametrize(
    ("each_poll", "advances"),
    [((1, 0, 0), True), ((0, 2**20, 0), True), ((0, 0, 0.1), True), ((0, 4096, 0), False), (None, True)],
    ids=["weights", "download", "compiler", "hung", "waits-for-another-group"],
)
def test_a_start_times_out_only_without_progress(each_poll, advances, monkeypatch):
    monkeypatch.setattr(startup, "_PROGRESS_SECONDS", 0.01)

    async def run():
        desired, polls = DesiredState.first(release(failures={"start_timeout": "500ms"})), count(1)
        _, group = starting(desired, Mock())

        async def progress():
            poll = next(polls)
            return StartProgress(*(poll * amount for amount in each_poll))

        group.actors, group.rpc = [Mock()], lambda *_, **__: asyncio.ensure_future(progress())
        deployment = desired.release.deployment
        start = GroupStartup(group, Mock(), deployment, Mock(), AsyncMock(), [], [], Mock(), AsyncMock())

        async def load(sharers, new_ranks):
            await (start._watched(asyncio.sleep(1), str) if each_poll else start._untimed(asyncio.sleep(1)))
            raise SetupError("loaded")

        start._place, start._create_ranks, start._load = AsyncMock(), AsyncMock(return_value=[]), load
        await start.run()

    with pytest.raises((SetupError, GroupFailure), match="loaded" if advances else "start_timeout"):
        asyncio.run(run())


def test_a_start_fails_if_the_files_change_while_its_ranks_read_them():
    async def run():
        desired, check_files = DesiredState.first(release()), AsyncMock()
        _, group = starting(desired, Mock())

        async def load():
            check_files.side_effect = GroupFailure("the files have changed")

        group.record.ranks, group.rpc = [RankRecord(node="a")], lambda *_: asyncio.ensure_future(load())
        deployment = desired.release.deployment
        start = GroupStartup(group, Mock(), deployment, Mock(), Mock(), [group], [], Mock(), check_files)
        async with start._timed():
            await start._load([1], [0])

    with pytest.raises(GroupFailure, match="have changed"):
        asyncio.run(run())


async def refusing(desired, error, monkeypatch):
    """A controller whose checkpoint raises `error`, after twenty rounds."""
    monkeypatch.setattr(placement, "release", Mock())
    resolver = Mock(engine_spec=AsyncMock(side_effect=error))
    controller = Controller("test", resolver, Mock(), PersistedState(desired=desired, started_with=""))
    for _ in range(20):
        controller.step()
        await asyncio.sleep(0)
    return controller, resolver


@pytest.mark.parametrize("error", [SetupError("a shard is missing"), HubUnavailableError("no answer")])
def test_a_permanent_error_stops_a_replacement_until_the_checkpoint_is_repaired(error, monkeypatch):
    monkeypatch.setattr(control_loop, "_CHECKPOINT_SECONDS", 0)

    async def run():
        desired = DesiredState.first(release(prefill={"groups": 0}, failures={"max_backoff": "0s"}))
        controller, resolver = await refusing(desired, error, monkeypatch)
        status = controller.publisher.view.status.controller
        if error.is_transient:
            assert status.failed_groups > 8 and not status.blocked
            return
        assert (status.failed_groups, status.blocked) == (1, "decode-0 could not start: a shard is missing")
        checking = asyncio.create_task(controller._unblock_when_repaired())
        await asyncio.sleep(0.01)
        assert controller.blocked
        resolver.engine_spec.side_effect = None
        await asyncio.sleep(0.01)
        controller.step()
        assert [group.name for group in controller.manager.live] == ["decode-1"] and not checking.done()

    asyncio.run(run())


def test_a_permanent_error_stops_a_scale_with_its_cause(monkeypatch):
    async def run():
        desired = DesiredState.first(release()).model_copy(update={"groups": dict.fromkeys(Role, 0)})
        controller, _ = await refusing(desired.scaled({Role.DECODE: 3}), SetupError("no shard"), monkeypatch)
        status = controller.publisher.view.status.controller
        assert (status.failed_groups, status.decode_groups, status.settled, status.blocked) == (
            3,
            0,
            True,
            "",
        )
        assert "no shard" in status.reverted

    asyncio.run(run())


def test_a_scale_stops_at_the_groups_that_fit_when_machines_have_refused_two():
    def after(*outlooks, staying=3):
        desired = DesiredState.first(release(decode={"groups": 2})).scaled({Role.DECODE: 5})
        for outlook in outlooks:
            desired = desired.after_refusal(Role.DECODE, staying, "too little memory", outlook)
        return desired.groups[Role.DECODE], desired.reverted

    assert after(Outlook.LIKELY, *[Outlook.UNKNOWN] * 8) == (5, "")
    assert after(Outlook.LIKELY, Outlook.LIKELY) == (3, "too little memory")
    assert after(Outlook.LIKELY, Outlook.LIKELY, staying=0) == (2, "too little memory")


@pytest.mark.parametrize("slowed_by", [{}, {"stragglers": [Mock()]}, {"tracing": True}])
def test_the_autoscaler_gets_a_slowed_groups_load_but_not_its_step_costs(slowed_by):
    controller, group = starting(
        DesiredState(release=release(), groups={Role.PREFILL: 0, Role.DECODE: 1}), Mock()
    )
    vars(group).update(slowed_by)
    observe = controller.scaler.autoscaler.observe_heartbeat = Mock()
    heartbeat = Heartbeat(waiting_tokens=7, step_costs=[StepCost(0.5, 0, 4, 400)])
    controller.manager._on_heartbeat(group, 0, heartbeat)
    observed = observe.call_args.args[-1]
    assert (observed.waiting_tokens, len(observed.step_costs)) == (7, 0 if slowed_by else 1)
