"""What the control loop does with the group manager's launched and failed groups. No rank runs here."""

import asyncio
from itertools import count
from unittest.mock import AsyncMock, Mock

import pytest

from crossfeed.cluster.controller.control_loop import Controller
from crossfeed.cluster.controller.groups import placement
from crossfeed.cluster.controller.groups.group import Group, GroupRecord
from crossfeed.cluster.controller.groups.startup import GroupStartup
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.failures import GroupFailure
from crossfeed.cluster.controller.store import PersistedState
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import GroupState
from crossfeed.workers.rank import RANK_PROTOCOL
from tests.cluster.controller.test_supervision import release


def starting(desired, store):
    controller = Controller("test", Mock(), store, PersistedState(desired=desired, started_with=""))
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


@pytest.mark.parametrize("progress", [1, 0])
def test_a_start_times_out_only_while_no_weights_arrive(progress):
    async def run():
        desired, loaded = (
            DesiredState.first(release(failures={"start_timeout": "1500ms"})),
            count(1, progress),
        )
        _, group = starting(desired, Mock())
        group.actors, group.rpc = (
            [Mock()],
            lambda *_, **__: asyncio.ensure_future(asyncio.sleep(0, next(loaded))),
        )
        startup = GroupStartup(group, Mock(), desired.release.deployment, Mock(), AsyncMock(), [], [], Mock())
        startup._weight_bytes, startup._loaded_bytes = 100, 0

        async def load(sharings):
            for _ in range(20):
                await startup._report_loading()
                await asyncio.sleep(0.1)
            raise SetupError("loaded")

        startup._place, startup._create_ranks, startup._load = AsyncMock(), AsyncMock(), load
        await startup.run()

    with pytest.raises((SetupError, GroupFailure), match="loaded" if progress else "start_timeout"):
        asyncio.run(run())
